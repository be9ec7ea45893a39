"""How the figures look."""

import math
from dataclasses import dataclass
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .estimate import number
from .plan import Scope, Variant
from .results import Results

# Okabe and Ito's colours, which colour-blind readers can tell apart.
BLUE, ORANGE, GREEN, PINK, SKY, GREY = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#999999"
COLOURS = {
    "total": BLUE,
    "monitor": BLUE,
    "loader": ORANGE,
    "kernel": GREEN,
    "choose address": PINK,
    "decompress": ORANGE,
    "load ELF": SKY,
    "relocate": GREEN,
}
STYLE = {"font.size": 9, "svg.hashsalt": "jumpjack", "axes.spines.top": False, "axes.spines.right": False}
matplotlib.rcParams.update(STYLE)  # type: ignore[arg-type]
# The peer names itself, and its name must stay text.
matplotlib.rcParams["text.parse_math"] = False

Rows = list[tuple[str, Variant]]


@dataclass(frozen=True)
class Panel:
    """A bar for each row, of the value `whole`, divided into `parts`. All of it is by one clock."""

    title: str
    unit: str
    scope: Scope
    whole: str = "total"
    parts: tuple[str, ...] = ()


def bars(results: Results, title: str, rows: dict[str, Rows], panels: list[Panel]) -> Figure:
    """A line of panels for each kernel."""
    height = sum(0.27 * len(it) + 0.95 for it in rows.values()) + 0.6
    figure = new_figure(title, 2.4 + 3.9 * max(len(panels), 1.4), height)
    grid = figure.subplots(len(rows), len(panels), squeeze=False, sharey="row")
    for line, (kernel, its_rows) in zip(grid, rows.items(), strict=True):
        for axes, panel in zip(line, panels, strict=True):
            axes.set(title=f"{kernel}: {panel.title}", xlabel=panel.unit)
            _draw(axes, results, its_rows, panel)
    add_legend(figure)
    return figure


def _draw(axes: Axes, results: Results, rows: Rows, panel: Panel) -> None:
    widest = 0.0
    for place, (_, variant) in enumerate(rows):
        whole = results.estimate(panel.scope, variant, panel.whole)
        failed = results.failed(panel.scope, variant)
        text, end = "not measured", 0.0
        if whole:
            rest = "the rest" if panel.parts else None
            found = [(name, results.estimate(panel.scope, variant, name)) for name in panel.parts]
            parts = [(name, estimate.median) for name, estimate in found if estimate]
            left = 0.0
            for name, width in parts:
                axes.barh(place, width, left=left, color=COLOURS[name], label=name)
                left += width
            if not math.isclose(left, whole.median, rel_tol=0.01) and left < whole.median:
                colour = GREY if panel.parts or variant.is_peer else BLUE
                axes.barh(place, whole.median - left, left=left, color=colour, label=rest)
            axes.plot([whole.low, whole.high], [place, place], color="black", marker="|", linewidth=0.8)
            text, end = number(whole.median), whole.high
        text += f", {failed} failed" * bool(failed)
        axes.annotate(text, (end, place), xytext=(4, 0), textcoords="offset points", va="center")
        widest = max(widest, end)
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    axes.set(xlim=(0, 1.17 * widest or 1), ylim=(len(rows) - 0.4, -0.6))


def new_figure(title: str, width: float, height: float) -> Figure:
    figure = Figure(figsize=(width, height), layout="constrained")
    figure.suptitle(title, fontweight="bold")
    return figure


def add_legend(figure: Figure) -> None:
    pairs = (zip(*axes.get_legend_handles_labels(), strict=True) for axes in figure.axes)
    handles = {label: handle for pair in pairs for handle, label in pair}
    if handles:
        figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False
        )


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, metadata={"Date": None, "Creator": None})

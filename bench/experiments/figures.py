"""The paper's six figures, the sweep of memory sizes, and the comparison with a peer."""

from collections.abc import Callable, Iterator

from matplotlib.figure import Figure

from . import charts, plan
from .charts import Panel
from .plan import Variant
from .results import UNITS, Results

MODE_NAMES = {"none": "not randomized", "kaslr": "KASLR", "fgkaslr": "FG-KASLR"}
LOADER_STEPS = ("choose address", "decompress", "load ELF", "relocate")
MONITOR = Panel("to the first instruction", UNITS["native"], "monitor")


def draw(results: Results) -> Iterator[tuple[str, str, Figure]]:
    """Each figure's experiment and file name, and the figure."""
    guest = Panel("from there to init", results.guest_unit, "boot", "guest", ("loader", "kernel"))
    if results.is_native:
        guest = Panel("to init", results.guest_unit, "boot", "total", ("monitor", "loader", "kernel"))
    both = [MONITOR, guest]
    loader = [Panel("the loader of an LZ4 bzImage", results.guest_unit, "boot", "loader", LOADER_STEPS)]
    whole = [MONITOR, Panel("to init, monitor and guest", results.guest_unit, "boot")]

    def by_monitor(variant: Variant) -> str:
        return f"{results.peer[:24] if variant.is_peer else 'jumpjack'}, {MODE_NAMES[variant.mode]}"

    # A variant with no label is left out.
    wanted: list[tuple[str, str, str, list[Panel], Callable[[Variant], str | None]]] = [
        ("E1", "e1-compression", "E1: how the bzImage is packed", both, lambda it: it.image),
        ("E2", "e2-cache", "E2: bzImage and vmlinux, warm and cold", both, _cache),
        ("E2", "e2-loader", "E2: where the loader's work goes", loader, _loader),
        ("E3", "e3-loaders", "E3: loaders that do less", both, lambda it: it.image),
        ("E4", "e4-randomization", "E4: who randomizes", both, _randomizer),
        ("memory", "memory", "The size of memory, under KASLR", both, lambda it: f"{it.memory_mib} MiB"),
        ("peer", "peer", "Beside the peer, on the same kernel", whole, by_monitor),
        ("peer", "startup", "From the start of the process", [MONITOR], by_monitor),
    ]
    for experiment, name, title, panels, label in wanted:
        if experiment in results.experiments:
            rows = {
                kernel: [(text, it) for it in plan.variants(experiment, kernel) if (text := label(it))]
                for kernel in results.kernels
            }
            yield experiment, name, charts.bars(results, title, rows, panels)
    if "E5" in results.experiments:
        yield "E5", "e5-operations", _operations(results)


def _cache(variant: Variant) -> str | None:
    image = "LZ4 bzImage" if variant.image == "lz4" else variant.image
    return f"{image}, {'cold' if variant.is_cold else 'warm'}" if variant.mode == "none" else None


def _loader(variant: Variant) -> str | None:
    return MODE_NAMES[variant.mode] if variant.image == "lz4" and not variant.is_cold else None


def _randomizer(variant: Variant) -> str:
    who = "monitor" if variant.image == "vmlinux" else f"{variant.image} loader"
    return f"{who}, {MODE_NAMES[variant.mode]}"


def _operations(results: Results) -> Figure:
    names = list(dict.fromkeys(name for kernel in results.kernels for name in results.operations(kernel)))
    figure = charts.new_figure(
        "E5: kernel operations after the boot", 2.6 + 3.8 * len(results.kernels), 1.8 + 0.21 * len(names)
    )
    grid = figure.subplots(1, len(results.kernels), squeeze=False, sharey=True)
    unit = "native time" if results.is_native else "instructions, emulated"
    for axes, kernel in zip(grid[0], results.kernels, strict=True):
        failed = sum(results.failed("operations", it) for it in plan.variants("E5", kernel))
        axes.set(
            title=kernel + f", {failed} failed" * bool(failed), xlabel=f"% more than unrandomized: {unit}"
        )
        axes.axvline(0, color="black", linewidth=0.6)
        axes.grid(axis="y", color="#eeeeee")
        for mode, colour, shift in [("kaslr", charts.BLUE, -0.17), ("fgkaslr", charts.ORANGE, 0.17)]:
            for place, name in enumerate([*names, None]):
                if change := results.slowdown(Variant(kernel, mode=mode), name):
                    axes.plot([change.low, change.high], [place + shift] * 2, color=colour, linewidth=1)
                    axes.plot(change.median, place + shift, "o", ms=3.5, color=colour, label=MODE_NAMES[mode])
        reach = 1.3 * max(10, *map(abs, axes.get_xlim()))
        # One outlier must not squeeze the rest together.
        axes.set_xscale("symlog", linthresh=10, linscale=2)
        axes.set_xticks([-1000, -100, -10, -5, 0, 5, 10, 100, 1000])
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set_yticks(range(len(names) + 1), [*names, "geometric mean"])
        axes.set(xlim=(-reach, reach), ylim=(len(names) + 0.7, -0.7))
    charts.add_legend(figure)
    return figure

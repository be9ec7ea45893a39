"""report.html, and the files that it shows."""

from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

from . import charts, figures
from .claims import CLAIMS, judge
from .plan import Scope
from .results import UNITS, Results

STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1080px; margin: 2em auto; padding: 0 1em; }
table { border-collapse: collapse; margin: 1em 0; font-size: 14px; }
th, td { border-bottom: 1px solid #ddd; padding: .35em .7em; text-align: left; vertical-align: top; }
td { white-space: pre-line; }
img { max-width: 100%; display: block; margin: 1em 0; }
details { overflow-x: auto; }
"""
NATIVE_CLOCK = "This host has hardware virtualization, so every time is native."
TWO_CLOCKS = (
    "This host has no hardware virtualization. The monitor's time, up to the guest's first instruction, is "
    "native. All that follows is a count of instructions on an emulated host, where waiting counts as one a "
    "nanosecond and caches, page faults and disks have no cost of their own. The two are never added."
)
NO_KVM = "This host has no /dev/kvm either, so the native times are missing, and all that rests on them."
INTERVALS = (
    "Figures are medians. Lines and brackets give the 95% confidence interval, or the range where there are "
    "fewer than 6 boots. The paper's figures are from an i7-4790 with Linux 5.11, for its minimal / "
    "microVM / distribution kernels."
)
NOTES = {
    "E4": "A guest that shuffles its own functions needs a series of patches that Linux has not merged, so "
    "the paper's bar for that is left out. The none-optimized loader randomizes only the virtual base.",
    "E5": "Each boot has another layout. The CSV of each is in the folder operations.",
}


def write(results: Results, folder: Path) -> Path:
    clock = NATIVE_CLOCK if results.is_native else TWO_CLOCKS + f" {NO_KVM}" * (not results.has_kvm)
    parts = [
        '<!doctype html><html lang="en"><meta charset="utf-8"><title>jumpjack: boot experiments</title>',
        f"<style>{STYLE}</style><h1>The experiments of “KASLR in the age of MicroVMs”</h1>",
        f"<p>{clock}</p><p>{INTERVALS}</p>",
        f"<h2>Claims</h2>{_claims(results)}",
        f"<h2>Failed boots: {len(results.failures)}</h2>{_failures(results)}",
        "<h2>Figures</h2>",
    ]
    for experiment, name, figure in sorted(figures.draw(results), key=lambda it: it[1]):
        charts.save(figure, folder / f"{name}.svg")
        # It is a part of the figure before it, for use on its own.
        if name != "startup":
            parts.append(f'<img src="{name}.svg" alt="{escape(figure.get_suptitle())}">')
            parts += [f"<p>{NOTES[experiment]}</p>"] if experiment in NOTES else []
    parts += [
        "<h2>All variants</h2>",
        _variants(
            results, "monitor", f"To the first instruction: {UNITS['native']}; phases sum their threads"
        ),
        _variants(results, "boot", f"To init: {results.guest_unit}"),
        f'<h2>The host</h2>{_host(results)}<p>Every boot is in <a href="raw.jsonl">raw.jsonl</a>.</p></html>',
    ]
    _save_csvs(results, folder / "operations")
    page = folder / "report.html"
    page.write_text("\n".join(parts), encoding="utf-8")
    return page


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>\n"

    body = "".join(line("td", row) for row in rows)
    return f"<table>{line('th', headings)}{body}</table>" if body else ""


def _claims(results: Results) -> str:
    verdicts = [judge(claim, results) for claim in CLAIMS]
    return _table(
        ["", "Claim", "Verdict", "Here", "In the paper"],
        (
            [it.claim.name, it.claim.text, f"{it.word}\n{it.reason}", "\n".join(it.evidence), it.claim.paper]
            for it in verdicts
        ),
    )


def _failures(results: Results) -> str:
    return _table(
        ["Variant", "Series", "Round", "What happened"],
        (
            [it.variant, f"{it.scope}, {it.clock}", "warm-up" if it.round < 0 else it.round, it.error]
            for it in results.failures
        ),
    )


def _variants(results: Results, scope: Scope, title: str) -> str:
    found = {variant: boots for (its_scope, variant), boots in results.boots.items() if its_scope == scope}
    names = list(dict.fromkeys(name for boots in found.values() for name in boots[0].values))
    if scope == "boot":
        names = [name for name in names if not name.startswith("monitor: ")]
    table = _table(
        ["Variant", "Boots", "Failed", *names],
        (
            [variant, len(found[variant]), results.failed(scope, variant)]
            + [results.estimate(scope, variant, name) or "" for name in names]
            for variant in sorted(found, key=str)
        ),
    )
    return f"<details><summary>{title}</summary>{table}</details>" if table else ""


def _host(results: Results) -> str:
    facts = {name: value for run in results.runs for name, value in (run.hardware | run.versions).items()}
    return _table(["started", ", ".join(run.started for run in results.runs)], facts.items())


def _save_csvs(results: Results, folder: Path) -> None:
    for boots in results.boots.values():
        for boot in boots:
            if boot.csv is not None:
                folder.mkdir(exist_ok=True)
                name = Path(f"{boot.variant.kernel}-{boot.variant.mode}-{boot.round}.csv").name
                (folder / name).write_text(boot.csv, encoding="utf-8")

"""From boots to verdicts, on made-up data."""

from itertools import pairwise

import pytest

from experiments import BenchError, options, plan, report
from experiments.claims import CLAIMS, judge
from experiments.estimate import Estimate
from experiments.records import Boot, RawData, Run
from experiments.results import Results

# As the paper has it.
COSTS = {"vmlinux": 10, "none-optimized": 12, "lz4": 20, "none": 25}


def results(is_native, changed=lambda variant, total: total, layouts="6", has_kvm=True):
    chosen = options.parse(["--quick", "--layouts", layouts, "--out", "unused"])
    boots = []
    for series in plan.series(chosen, is_native, has_kvm):
        for variant, number in series.turns(range(series.rounds)):
            total = COSTS.get(variant.image, 50) + 100 * (variant.is_cold and variant.image == "vmlinux")
            total = changed(variant, total) + number / 100
            values = {"total": total, "monitor": 2, "guest": total - 2, "loader": 4, "decompress": 3}
            boots.append(Boot(series.scope, series.clock, variant, number, values))
    clock = "native" if is_native else "instructions"
    hardware = {} if has_kvm else {"/dev/kvm": "none"}
    return Results([Run("", hardware, {}, {}, list(chosen.experiments), ["minimal"], clock)], boots)


def verdicts(found):
    return {claim.name: judge(claim, found).word for claim in CLAIMS if claim.name.startswith("C")}


def test_native_data_decides_every_claim(tmp_path):
    assert set(verdicts(results(True)).values()) == {"holds"}
    assert "every time is native" in report.write(results(True), tmp_path).read_text()
    assert len(list(tmp_path.glob("e*.svg"))) == 6


def test_too_few_native_boots_decide_nothing():
    assert verdicts(results(True, layouts="5"))["C5"] == "undecided"


def test_emulation_leaves_what_it_cannot_see_undecided():
    found = verdicts(results(False))
    assert [name for name in found if found[name] == "undecided"] == ["C1", "C3", "C5"]


def test_without_any_kvm_nothing_that_needs_a_native_time_is_decided(tmp_path):
    found = results(False, has_kvm=False)
    assert [name for name, word in verdicts(found).items() if word != "undecided"] == ["C2"]
    assert "no /dev/kvm" in report.write(found, tmp_path).read_text()


@pytest.mark.parametrize(
    ("claim", "is_changed", "total", "word"),
    [
        ("C1", lambda it: it.is_cold and it.image == "lz4", 500, "does not hold"),
        ("C3", lambda it: it.image == "none", 15, "does not hold"),
        ("C3", lambda it: it.image == "none", 20, "undecided"),
        ("C4", lambda it: (it.image, it.mode) == ("vmlinux", "kaslr"), 13, "does not hold"),
        ("C5", lambda it: it.mode == "fgkaslr", 20, "does not hold"),
    ],
)
def test_other_data_gives_another_verdict(claim, is_changed, total, word):
    assert verdicts(results(True, lambda it, usual: total if is_changed(it) else usual))[claim] == word


@pytest.mark.parametrize(("count", "ranks"), [(1, (1, 1)), (6, (1, 6)), (10, (2, 9)), (100, (40, 61))])
def test_the_interval_has_the_ranks_of_the_sign_test(count, ranks):
    estimate = Estimate.of(range(count, 0, -1))
    assert (estimate.low, estimate.high) == ranks


def test_variants_are_interleaved():
    series = plan.series(options.parse(["--out", "unused"]), is_native=False)[0]
    assert (series.rounds, series.warm_ups) == (100, 5)
    turns = list(series.turns(range(series.rounds)))
    assert [number for _, number in turns] == sorted(number for _, number in turns)
    assert len(set(turns)) == 100 * len(series.variants)
    assert len({after for (it, _), (after, _) in pairwise(turns) if it == series.variants[0]}) > 10


def test_a_file_that_is_not_raw_data_is_left_alone(tmp_path):
    (tmp_path / "raw.jsonl").write_text("my notes")
    with pytest.raises(BenchError, match="line 1"):
        RawData(tmp_path / "raw.jsonl")
    assert (tmp_path / "raw.jsonl").read_text() == "my notes"

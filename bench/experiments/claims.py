"""The paper's claims, held against the data."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

from . import plan
from .estimate import FEWEST_FOR_INTERVAL, Estimate, number
from .plan import Scope, Variant
from .results import Results

# The most that the paper measured, and still called small.
KASLR_COST_MS = 2.0
SLOWDOWN_PERCENT = 7.0
MEMORY_TOLERANCE = 1.1

# What one kernel shows: the conditions, each None if the intervals overlap, and the figures.
Finding = tuple[list[bool | None], str]


class NoDataError(Exception):
    pass


@dataclass(frozen=True)
class Claim:
    name: str
    experiment: str
    text: str
    paper: str
    test: Callable[[Results, str], Finding]
    # Why a count of instructions cannot decide it.
    needs_hardware: str | None = None
    is_always_native: bool = False


@dataclass(frozen=True)
class Verdict:
    claim: Claim
    word: str
    reason: str
    evidence: list[str]


def judge(claim: Claim, results: Results) -> Verdict:
    if claim.experiment not in results.experiments:
        return Verdict(claim, "not run", "", [])
    conditions: list[bool | None] = []
    evidence, lacks_data = [], False
    for kernel in results.kernels:
        try:
            found, figures = claim.test(results, kernel)
        except NoDataError:
            found, figures, lacks_data = [None], "no data", True
        conditions += found
        evidence.append(f"{kernel}: {figures}")
    if claim.needs_hardware and not results.is_native:
        return Verdict(claim, "undecided", f"Emulation cannot decide it: {claim.needs_hardware}.", evidence)
    is_native = results.is_native or claim.is_always_native
    scope: Scope = (
        "monitor" if claim.is_always_native else "operations" if claim.experiment == "E5" else "boot"
    )
    variants = [it for kernel in results.kernels for it in plan.variants(claim.experiment, kernel)]
    failed = sum(results.failed(scope, it) for it in variants)
    basis = "In emulated instruction counts. " * (not is_native) + f"{failed} boots failed." * bool(failed)
    if is_native and any(len(results.boots.get((scope, it), [])) < FEWEST_FOR_INTERVAL for it in variants):
        return Verdict(claim, "undecided", f"Too few boots. {basis}", evidence)
    if False in conditions:
        return Verdict(claim, "does not hold", basis, evidence)
    if None in conditions:
        why = "Data is missing." if lacks_data else "Intervals overlap."
        return Verdict(claim, "undecided", f"{why} {basis}", evidence)
    return Verdict(claim, "holds", basis, evidence)


def _is_at_most(low: float, high: float, limit: float) -> bool | None:
    return True if high <= limit else False if low > limit else None


def _get(results: Results, variant: Variant, name: str = "total", scope: Scope = "boot") -> Estimate:
    if found := results.estimate(scope, variant, name):
        return found
    raise NoDataError


def _listed(estimates: dict[str, Estimate], unit: str) -> str:
    return ", ".join(f"{name} {number(it.median)}" for name, it in estimates.items()) + f" ({unit})"


def _lz4_costs_least(results: Results, kernel: str) -> Finding:
    # The paper has no zstd.
    boots = {image: _get(results, Variant(kernel, image)) for image in plan.COMPRESSORS}
    others = [boots[image] for image in boots if image not in ("lz4", "zstd")]
    return [boots["lz4"].is_below(it) for it in others], _listed(boots, results.guest_unit)


def _cache_decides(results: Results, kernel: str) -> Finding:
    def pair(is_cold: bool, scope: Scope) -> dict[str, Estimate]:
        images = {"bzImage": "lz4", "vmlinux": "vmlinux"}
        return {
            n: _get(results, Variant(kernel, it, is_cold=is_cold), scope=scope) for n, it in images.items()
        }

    warm, cold = pair(False, "boot"), pair(True, "boot" if results.is_native else "monitor")
    cold_unit = "native ms" if results.is_native else "the monitor alone, native ms"
    return (
        [warm["vmlinux"].is_below(warm["bzImage"]), cold["bzImage"].is_below(cold["vmlinux"])],
        f"warm, {_listed(warm, results.guest_unit)}; cold, {_listed(cold, cold_unit)}",
    )


def _decompression_dominates(results: Results, kernel: str) -> Finding:
    variant = Variant(kernel, "lz4", "kaslr")
    part, whole = _get(results, variant, "decompress"), _get(results, variant, "loader")
    is_most = _is_at_most(whole.low / part.high, whole.high / part.low, 2)
    return [is_most], f"{part.median / whole.median:.0%} of the LZ4 loader under KASLR"


def _order_of_loaders(results: Results, kernel: str) -> Finding:
    boots = {image: _get(results, Variant(kernel, image)) for image in plan.E3_IMAGES}
    order = [faster.is_below(slower) for slower, faster in pairwise(boots.values())]
    return order, _listed(boots, results.guest_unit)


def _monitor_is_faster(results: Results, kernel: str) -> Finding:
    ours = _get(results, Variant(kernel, mode="kaslr"))
    theirs = {image: _get(results, Variant(kernel, image, "kaslr")) for image in plan.SELF_RANDOMIZING}
    plain, slid = (_get(results, Variant(kernel, mode=it), scope="monitor") for it in plan.MODES[:2])
    cost = slid.median - plain.median
    is_cheap = _is_at_most(slid.low - plain.high, slid.high - plain.low, KASLR_COST_MS)
    changes = " and ".join(
        f"{ours.median / it.median - 1:+.0%} against {name}" for name, it in theirs.items()
    )
    return (
        [*(ours.is_below(it) for it in theirs.values()), is_cheap],
        f"a boot is {changes} ({results.guest_unit}); KASLR adds {cost:.2f} native ms to the monitor",
    )


def _no_slowdown(results: Results, kernel: str) -> Finding:
    changes = {mode: results.slowdown(Variant(kernel, mode=mode)) for mode in plan.MODES[1:]}
    found = {mode: change for mode, change in changes.items() if change}
    if len(found) < len(changes):
        raise NoDataError
    limit = Estimate.of([SLOWDOWN_PERCENT])
    unit = "native time" if results.is_native else "emulated instructions"
    figures = ", ".join(f"{mode} {it.median:+.1f}%" for mode, it in found.items())
    return [it.is_below(limit) for it in found.values()], f"{figures} ({unit})"


def _memory_is_free(results: Results, kernel: str) -> Finding:
    times = {
        f"{it.memory_mib} MiB": _get(results, it, scope="monitor") for it in plan.variants("memory", kernel)
    }
    lowest = Estimate.of([MEMORY_TOLERANCE * min(it.median for it in times.values())])
    return [it.is_below(lowest) for it in times.values()], _listed(times, "native ms")


def _not_behind_the_peer(results: Results, kernel: str) -> Finding:
    boots = {"peer" if it.is_peer else it.mode: _get(results, it) for it in plan.variants("peer", kernel)}
    return [boots[mode].is_below(boots["peer"]) for mode in plan.MODES], _listed(boots, results.guest_unit)


CLAIMS = [
    Claim(
        "C1",
        "E2",
        "With a cold cache a bzImage boots sooner; with a warm one, a vmlinux.",
        "Warm: vmlinux 15.2 / 58.7 / 160.3 ms, LZ4 bzImage 27.7 / 81.6 / 192.7 ms.",
        _cache_decides,
        needs_hardware="the disk's time cannot be added to a count of instructions",
    ),
    Claim("C2", "E2", "Most of the loader's time is decompression.", "Figure 5.", _decompression_dominates),
    Claim(
        "C3",
        "E3",
        "From slowest to fastest: none, lz4, none-optimized, vmlinux.",
        "Figure 6. lz4 27.7 / 81.6 / 192.7 ms, vmlinux 15.2 / 58.7 / 160.3 ms.",
        _order_of_loaders,
        needs_hardware="a copy takes few instructions and much memory bandwidth",
    ),
    Claim(
        "C4",
        "E4",
        f"KASLR by the monitor beats KASLR by the guest, and adds at most {KASLR_COST_MS:.0f} ms.",
        "Up to 22% faster, and about 4% (2 ms) over stock Firecracker. By the monitor "
        "16.1 / 61.5 / 166.0 ms, by an LZ4 bzImage 36.4 / 84.0 / 190.5 ms.",
        _monitor_is_faster,
    ),
    Claim(
        "C5",
        "E5",
        f"After the boot nothing is significantly slower, taken as {SLOWDOWN_PERCENT:.0f}% on average.",
        "KASLR +0.9%, FG-KASLR +7.0%.",
        _no_slowdown,
        needs_hardware="shuffling costs cache and TLB misses, not instructions",
    ),
    Claim("E1", "E1", "Of the paper's six compressors, LZ4 costs least.", "Figure 3.", _lz4_costs_least),
    Claim(
        "Memory",
        "memory",
        "The monitor's time does not depend on the size of memory, to within 10%.",
        "No dependence from 256 to 2048 MiB.",
        _memory_is_free,
        is_always_native=True,
    ),
    Claim(
        "Peer",
        "peer",
        "In every mode, jumpjack reaches init before the unrandomized peer.",
        "Not one of its claims.",
        _not_behind_the_peer,
    ),
]

"""Questions to ask of the raw data."""

import statistics
from collections import defaultdict

from . import BenchError
from .estimate import Estimate
from .plan import Scope, Variant
from .records import Boot, Run

UNITS = {"native": "native ms", "instructions": "million instructions, emulated"}


class Results:
    def __init__(self, runs: list[Run], boots: list[Boot]) -> None:
        if not runs:
            raise BenchError("there is no data to report on", "leave out --report-only")
        self.runs = runs
        self.failures = [boot for boot in boots if boot.error is not None]
        self.experiments, self.kernels = runs[-1].experiments, runs[-1].kernels
        self.is_native = runs[-1].guest_clock == "native"
        self.has_kvm = runs[-1].hardware.get("/dev/kvm") != "none"
        self.guest_unit = UNITS[runs[-1].guest_clock]
        self.peer = runs[-1].versions.get("peer", "the peer")
        self.boots: dict[tuple[Scope, Variant], list[Boot]] = defaultdict(list)
        for boot in boots:
            if boot.round >= 0 and boot.error is None:
                self.boots[boot.scope, boot.variant].append(boot)

    def estimate(self, scope: Scope, variant: Variant, name: str = "total") -> Estimate | None:
        values = [boot.values[name] for boot in self.boots.get((scope, variant), []) if name in boot.values]
        return Estimate.of(values) if values else None

    def failed(self, scope: Scope, variant: Variant) -> int:
        return sum((boot.scope, boot.variant) == (scope, variant) for boot in self.failures)

    def operations(self, kernel: str) -> dict[str, float]:
        """Each operation's median in unrandomized guests."""
        plain = Variant(kernel)
        names = [name for boot in self.boots.get(("operations", plain), []) for name in boot.values]
        return {it: found.median for it in names if (found := self.estimate("operations", plain, it))}

    def slowdown(self, variant: Variant, operation: str | None = None) -> Estimate | None:
        """In percent, over the layouts: of one operation, or of the geometric mean of all."""
        plain = self.operations(variant.kernel)
        changes = []
        for boot in self.boots.get(("operations", variant), []):
            names = [name for name in boot.values if name in plain and operation in (None, name)]
            if names:
                changes.append(
                    100 * statistics.geometric_mean(boot.values[n] / plain[n] for n in names) - 100
                )
        return Estimate.of(changes) if changes else None

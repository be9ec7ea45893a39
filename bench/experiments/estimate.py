"""A median, and how sure it is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

FEWEST_FOR_INTERVAL = 6


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float
    count: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        """The 95% interval comes from ranks, so it assumes no distribution. Fewer than 6 values cannot
        give one, and get their range."""
        ordered, count = sorted(values), len(values)
        outside, ways = 0, 1
        while (ways := ways + math.comb(count, outside + 1)) * 40 <= 2**count:
            outside += 1
        return cls(statistics.median(ordered), ordered[outside], ordered[-1 - outside], count)

    def is_below(self, other: Self) -> bool | None:
        """None where the intervals overlap."""
        return True if self.high < other.low else False if other.high < self.low else None

    def __str__(self) -> str:
        return f"{number(self.median)} ({number(self.low)} to {number(self.high)})"


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 1000 else 1 if abs(value) >= 10 else 2}f}"

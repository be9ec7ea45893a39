"""What each experiment boots."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from .options import Options

COMPRESSORS = ("gzip", "bzip2", "lzma", "xz", "lzo", "lz4", "zstd")
MODES = ("none", "kaslr", "fgkaslr")
MEMORY_SIZES = (256, 512, 1024, 2048)
SELF_RANDOMIZING = ("none-optimized", "lz4")
# The paper's order, from slowest to fastest.
E3_IMAGES = ("none", "lz4", "none-optimized", "vmlinux")

# How far a boot goes: to the guest's first instruction, to its init, or through LEBench's operations.
Scope = Literal["monitor", "boot", "operations"]
Clock = Literal["native", "instructions"]


@dataclass(frozen=True)
class Variant:
    kernel: str
    image: str = "vmlinux"  # or the loader of a bzImage
    mode: str = "none"
    memory_mib: int = 256
    is_cold: bool = False
    is_peer: bool = False

    def __str__(self) -> str:
        notes = [", cold"] * self.is_cold + [", peer"] * self.is_peer
        return f"{self.kernel} {self.image}, {self.mode}, {self.memory_mib} MiB" + "".join(notes)


@dataclass(frozen=True)
class Series:
    scope: Scope
    clock: Clock
    variants: tuple[Variant, ...]
    rounds: int
    warm_ups: int

    def turns(self, rounds: range) -> Iterator[tuple[Variant, int]]:
        """Every variant once a round, in a new order each time, so that none always follows another."""
        for number in rounds:
            for variant in random.Random(number).sample(self.variants, len(self.variants)):
                yield variant, number


def variants(experiment: str, kernel: str) -> list[Variant]:
    by_monitor = [Variant(kernel, mode=mode) for mode in MODES]
    by_guest = [Variant(kernel, image, mode) for image in SELF_RANDOMIZING for mode in MODES[:2]]
    caches = [Variant(kernel, it, is_cold=cold) for cold in (False, True) for it in ("lz4", "vmlinux")]
    return {
        "E1": [Variant(kernel, image) for image in COMPRESSORS],
        "E2": [*caches, Variant(kernel, "lz4", "kaslr")],
        "E3": [Variant(kernel, image) for image in E3_IMAGES],
        "E4": by_monitor + by_guest,
        "E5": by_monitor,
        "memory": [Variant(kernel, mode="kaslr", memory_mib=size) for size in MEMORY_SIZES],
        "peer": [Variant(kernel, is_peer=True), *by_monitor],
    }[experiment]


def series(options: Options, is_native: bool, has_kvm: bool = True) -> list[Series]:
    def of(experiments: list[str]) -> tuple[Variant, ...]:
        wanted = (it for kernel in options.kernels for name in experiments for it in variants(name, kernel))
        return tuple(dict.fromkeys(wanted))

    timed = of([name for name in options.experiments if name != "E5"] + ["peer"] * bool(options.peer))
    working = of(["E5"] if "E5" in options.experiments else [])
    planned = [Series("monitor", "native", timed, options.boots, options.warm_ups)] * has_kvm
    if is_native:
        planned.append(Series("boot", "native", timed, options.boots, options.warm_ups))
        planned.append(Series("operations", "native", working, options.layouts or 10, 0))
    else:
        # A count of instructions knows nothing of disks.
        warm = tuple(variant for variant in timed if not variant.is_cold)
        planned.append(Series("boot", "instructions", warm, options.emulated_boots, 0))
        planned.append(Series("operations", "instructions", working, options.layouts or 3, 0))
    return [it for it in planned if it.variants]

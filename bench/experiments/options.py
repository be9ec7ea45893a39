"""The command line."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

EXPERIMENTS = ("E1", "E2", "E3", "E4", "E5", "memory")
KERNELS = ("minimal", "microvm", "distro")


@dataclass(frozen=True)
class Options:
    out: Path
    experiments: tuple[str, ...]
    kernels: tuple[str, ...]
    boots: int
    warm_ups: int
    emulated_boots: int
    layouts: int | None
    quick: bool
    peer: Path | None
    lebench: Path | None
    report_only: bool


def parse(words: Sequence[str]) -> Options:
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Runs the experiments of 'KASLR in the age of MicroVMs'. Run it again to resume.",
    )
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="for the raw data, figures and report.html")
    add("--quick", action="store_true", help="the minimal kernel only, and few boots")
    add("--peer", type=_program, metavar="MONITOR", help="a monitor with Firecracker's flags to run too")
    for flag, names, default in [
        ("--experiments", EXPERIMENTS, "all"),
        ("--kernels", KERNELS, "minimal,microvm"),
    ]:
        add(flag, type=_list_of(names), metavar="LIST", help=f"of {','.join(names)} [{default}]")
    add("--boots", type=_count(1), metavar="N", help="native boots of each variant [100]")
    add("--warm-ups", type=_count(0), metavar="N", help="native boots before those [5]")
    add("--emulated-boots", type=_count(1), metavar="N", help="emulated boots of each variant [3]")
    add("--layouts", type=_count(1), metavar="N", help="boots of each mode in E5 [10; emulated, 3]")
    add("--lebench", type=_program, metavar="FILE", help="LEBench's own program, linked statically, for E5")
    add("--report-only", action="store_true", help="boot nothing, and report on the data in DIR")
    given = parser.parse_args(words)

    def count(value: int | None, usual: int, quick: int) -> int:
        return value if value is not None else quick if given.quick else usual

    return Options(
        out=given.out.absolute(),
        experiments=given.experiments or EXPERIMENTS,
        kernels=given.kernels or KERNELS[: 1 if given.quick else 2],
        boots=count(given.boots, 100, 15),
        warm_ups=count(given.warm_ups, 5, 2),
        emulated_boots=count(given.emulated_boots, 3, 2),
        layouts=given.layouts or (2 if given.quick else None),
        quick=given.quick,
        peer=given.peer,
        lebench=given.lebench,
        report_only=given.report_only,
    )


def _list_of(names: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    def convert(text: str) -> tuple[str, ...]:
        words = text.replace(",", " ").lower().split()
        for word in words or [text]:
            if word not in map(str.lower, names):
                raise argparse.ArgumentTypeError(f"there is no {word!r}; choose from {','.join(names)}")
        return tuple(name for name in names if name.lower() in words)

    return convert


def _count(least: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return convert


def _program(text: str) -> Path:
    if not (Path(text).is_file() and os.access(text, os.X_OK)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a program; give its path")
    return Path(text).absolute()

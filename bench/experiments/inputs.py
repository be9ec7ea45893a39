"""The programs, kernels and roots of a run."""

import hashlib
import os
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from . import BenchError
from .options import Options
from .plan import Scope, Series, Variant

CHECKOUT = Path(__file__).parents[2]
PT_INTERP = 3


@dataclass(frozen=True)
class Programs:
    launcher: Path
    monitor: Path
    worker: Path
    init: Path


@dataclass
class Files:
    """Copies, which can be evicted from the cache without harm to anything else."""

    folder: Path
    # Of the originals, to tell whether a resumed run measures the same things.
    hashes: dict[str, str] = field(default_factory=dict)
    releases: dict[str, str] = field(default_factory=dict)
    runs_lebench: bool = False

    def note(self, name: str, original: Path) -> None:
        with original.open("rb") as file:
            self.hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()

    def add(self, name: str, original: Path) -> None:
        self.note(name, original)
        shutil.copy(original, self.folder / name)


def output_of(*command: str | Path, **environment: str) -> str:
    """Its progress and complaints go to the terminal."""
    done = subprocess.run(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, check=False
    )
    if done.returncode != 0:
        raise BenchError(f"{Path(command[0]).name} failed", "see its message above")
    return done.stdout.strip()


def check_tools(variants: list[Variant]) -> None:
    """Before anything is built, since that takes minutes."""
    for variant in _each_build(variants):
        output_of(*_build_command(variant), "--check")


def _each_build(variants: list[Variant]) -> list[Variant]:
    return list({(it.kernel, it.image): it for it in variants}.values())


def _build_command(variant: Variant) -> list[str | Path]:
    how = ["--markers"] if variant.image == "vmlinux" else ["--loader", variant.image]
    return [CHECKOUT / "kernels/build", variant.kernel, *how]


def build_programs() -> Programs:
    if "JUMPJACK_PROGRAMS" in os.environ:
        release = Path(os.environ["JUMPJACK_PROGRAMS"]).absolute()
    else:
        output_of(CHECKOUT / "scripts/install", CHECKOUT / "target/tested")
        release = CHECKOUT / "target/tested/bin"
    if "JUMPJACK_BENCH_PROGRAMS" in os.environ:
        bench = Path(os.environ["JUMPJACK_BENCH_PROGRAMS"]).absolute()
    else:
        output_of("env", "-C", CHECKOUT, "cargo", "build", "--quiet", "--locked", "-p", "jumpjack-bench")
        bench = Path(os.environ["JUMPJACK_TARGET_FOLDER"], "debug")
    return Programs(
        release / "jumpjack",
        release / "jumpjack-vmm",
        bench / "jumpjack-bench",
        bench / "jumpjack-bench-init",
    )


def kernel_name(variant: Variant, scope: Scope) -> str:
    return f"{variant.kernel}.{variant.image}" + (".marked" if scope == "monitor" else "")


def root_name(scope: Scope) -> str:
    return "operations.ext4" if scope == "operations" else "boot.ext4"


@contextmanager
def gathered(options: Options, programs: Programs, planned: list[Series], is_native: bool) -> Iterator[Files]:
    files = Files(options.out / ".jumpjack-files", runs_lebench=options.lebench is not None)
    shutil.rmtree(files.folder, ignore_errors=True)
    files.folder.mkdir()
    try:
        _add_roots(files, options, programs, is_native)
        files.add("monitor", programs.monitor)
        if options.peer:
            files.add("peer", options.peer)
        _add_kernels(files, programs, [variant for series in planned for variant in series.variants])
        yield files
    finally:
        shutil.rmtree(files.folder)


def _add_kernels(files: Files, programs: Programs, variants: list[Variant]) -> None:
    for variant in _each_build(variants):
        built = output_of(*_build_command(variant), JUMPJACK=str(programs.launcher))
        original = Path(built.splitlines()[-1])
        files.add(kernel_name(variant, "boot"), original)
        release = (original.parent / "include/config/kernel.release").read_text().strip()
        files.releases[f"{variant.kernel} kernel"] = f"Linux {release}"
        output_of(programs.worker, "mark-kernel", original, files.folder / kernel_name(variant, "monitor"))


def _add_roots(files: Files, options: Options, programs: Programs, is_native: bool) -> None:
    files.note("init", programs.init)
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        for folder in ("dev", "sbin", "tmp"):
            (root / folder).mkdir()
        shutil.copy(programs.init, root / "sbin/init")
        _make_image(root, files.folder / root_name("boot"))
        if options.lebench:
            check_static(options.lebench)
            work = Path(shutil.copy(options.lebench, root / "lebench"))
        else:
            # Counts of instructions repeat, so a few of the repetitions will do.
            work = root / "operations"
            work.write_text("3" if not is_native else "10" if options.quick else "100")
        if "E5" in options.experiments:
            files.note("E5's program", work)
        _make_image(root, files.folder / root_name("operations"))


def _make_image(root: Path, image: Path) -> None:
    size_kib = 8192 + sum(file.stat().st_size for file in root.rglob("*")) // 900
    command = ["mke2fs", "-q", "-t", "ext4", "-b", "4096", "-O", "^has_journal", "-d"]
    output_of(*command, root, image, f"{size_kib}k")


def check_static(program: Path) -> None:
    """The guest's root has no libraries."""
    data = program.read_bytes()
    try:
        magic, machine, table, size, count = struct.unpack_from("<5s13xH12xQ14xHH", data)
        kinds = [struct.unpack_from("<I", data, table + size * index)[0] for index in range(count)]
        is_static = (magic, machine) == (b"\x7fELF\x02", 62) and PT_INTERP not in kinds
    except (struct.error, OverflowError):
        is_static = False
    if not is_static:
        raise BenchError(f'"{program}" is not a static x86-64 program', "build LEBench with gcc -static")

"""What a run was made on."""

import datetime
import os
import platform
import re
import subprocess
from pathlib import Path

from . import BenchError
from .inputs import CHECKOUT, Files, Programs
from .options import Options
from .records import Run


def has_kvm() -> bool:
    """Of any kind. One that is there but closed to this user is a mistake, which can be put right."""
    if os.path.exists("/dev/kvm") and not os.access("/dev/kvm", os.R_OK | os.W_OK):
        raise BenchError("the native boots need /dev/kvm, which cannot be opened", "run jumpjack doctor")
    return os.path.exists("/dev/kvm")


def can_boot_linux(programs: Programs) -> bool:
    return subprocess.run([programs.launcher, "doctor", "--native"], check=False).returncode == 0


def describe(options: Options, programs: Programs, files: Files, is_native: bool) -> Run:
    hardware = {
        "processor": _found("/proc/cpuinfo", r"model name\s*: (.*)"),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": _found("/proc/meminfo", r"MemTotal:\s*(.*)"),
        "huge pages": _found("/sys/kernel/mm/transparent_hugepage/enabled", r"\[(\w+)\]"),
        "hardware virtualization": "yes" if is_native else "no",
    }
    versions = {
        "host kernel": platform.release(),
        "jumpjack": _first_line(programs.launcher, "--version"),
        "commit": _first_line("git", "-C", CHECKOUT, "describe", "--always", "--dirty"),
        "compiler of the kernels": _first_line("gcc", "--version"),
    }
    if not has_kvm():
        hardware["/dev/kvm"] = "none"
    if not is_native:
        versions["emulator"] = _emulator(programs, files)
    if options.peer:
        versions["peer"] = _first_line(options.peer, "--version")
    return Run(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        hardware=hardware,
        versions=versions | files.releases,
        inputs=files.hashes,
        experiments=[*options.experiments, *["peer"] * bool(options.peer)],
        kernels=list(options.kernels),
        guest_clock="native" if is_native else "instructions",
    )


def _emulator(programs: Programs, files: Files) -> str:
    """The launcher may use another QEMU than the one on the path, and fetches that at its first boot."""

    def report() -> str:
        return subprocess.run(
            [programs.launcher, "doctor"], capture_output=True, text=True, check=False
        ).stdout

    if "will be fetched" in report():
        subprocess.run([programs.launcher, "emulate", "true"], cwd=files.folder, check=False)
    match = re.search(r"QEMU .* is ([\d.]+)", report())
    return f"QEMU {match[1]}" if match else "unknown"


def _found(path: str, pattern: str) -> str:
    match = re.search(pattern, Path(path).read_text()) if Path(path).exists() else None
    return match[1] if match else "unknown"


def _first_line(*command: str | Path) -> str:
    try:
        output = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=20, check=False
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        output = ""
    return output.strip().partition("\n")[0] or "unknown"

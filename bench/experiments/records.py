"""The raw data: a line of JSON for each start of bench/run, and one for each boot."""

import fcntl
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from . import BenchError
from .plan import Clock, Scope, Variant

NEW_FOLDER = "give --out a new folder"


@dataclass(frozen=True)
class Run:
    started: str
    hardware: dict[str, str]
    versions: dict[str, str]
    inputs: dict[str, str]
    experiments: list[str]
    kernels: list[str]
    guest_clock: Clock


@dataclass(frozen=True)
class Boot:
    scope: Scope
    clock: Clock
    variant: Variant
    round: int  # below 0 for a warm-up
    # Milliseconds or millions of instructions, as `clock` says.
    values: dict[str, float] = field(default_factory=dict)
    markers: list[tuple[int, float]] = field(default_factory=list)
    csv: str | None = None
    error: str | None = None


class RawData:
    """Each line is written at once, so a run that is stopped loses only the boot in progress."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self.runs: list[Run] = []
        self.boots: list[Boot] = []
        self._path = path
        self._file = path.open("a+b", buffering=0)
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BenchError(f'another run is writing "{path}"', f"wait for it, or {NEW_FOLDER}") from None
        self._load()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def begin(self, run: Run) -> None:
        for earlier in self.runs:
            before, now = (it.hardware | it.inputs for it in (earlier, run))
            changed = [name for name in now if name != "memory" and before.get(name, now[name]) != now[name]]
            # Variants that came later would not have taken turns with the others.
            changed += ["experiments"] * (earlier.experiments != run.experiments)
            changed += ["kernels"] * (earlier.kernels != run.kernels)
            if changed:
                raise BenchError(
                    f'"{self._path}" has data from before a change of: {", ".join(changed)}', NEW_FOLDER
                )
        self.runs.append(run)
        self._write({"run": asdict(run)})

    def add(self, boot: Boot) -> None:
        self.boots.append(boot)
        self._write({"boot": asdict(boot)})

    def _write(self, entry: object) -> None:
        self._file.write(json.dumps(entry).encode() + b"\n")

    def _load(self) -> None:
        lines = self._path.read_bytes().splitlines(keepends=True)
        for number, line in enumerate(lines, 1):
            try:
                self._take(line)
            except (ValueError, TypeError, KeyError):
                if number < len(lines) or line.endswith(b"\n") or not line.startswith(b"{"):
                    raise BenchError(
                        f'line {number} of "{self._path}" is not a record', f"remove it, or {NEW_FOLDER}"
                    ) from None
                # The run was killed in the middle of this line.
                self._file.truncate(sum(map(len, lines[:-1])))
                return
        if lines and not lines[-1].endswith(b"\n"):
            self._file.write(b"\n")

    def _take(self, line: bytes) -> None:
        if not line.strip():
            return
        entry = json.loads(line)
        if "run" in entry:
            self.runs.append(Run(**entry["run"]))
        else:
            self.boots.append(Boot(**entry["boot"] | {"variant": Variant(**entry["boot"]["variant"])}))

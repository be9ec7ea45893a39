"""Takes a series through the boots that the raw data still lacks."""

import sys
import time
from collections import Counter

from . import measurements
from .inputs import Files, Programs, kernel_name, root_name
from .plan import Series, Variant
from .records import Boot, RawData
from .worker import LOST_HOST, Json, Worker

TITLES = {"monitor": "to the first instruction", "boot": "to init", "operations": "LEBench's operations"}
# When it counts instructions, QEMU now and then delivers a guest's interrupt twice, and the guest can
# then spin on a lock that it holds. That clock is far slower than the real one, so boots are watched from
# outside.
EMULATED_PATIENCE_S = {"boot": 180, "operations": 300}
# A host that goes down is no fault of the variant, which gets one more try beside its failure.
TRIES = 2
CLEAR_LINE = "\r\x1b[K" * sys.stderr.isatty()


def run(series: Series, raw: RawData, files: Files, programs: Programs) -> None:
    used: Counter[tuple[Variant, int]] = Counter()
    for boot in raw.boots:
        if boot.scope == series.scope:
            used[boot.variant, boot.round] += 1 if (boot.error or "").startswith(LOST_HOST) else TRIES
    turns = [turn for turn in series.turns(range(series.rounds)) if used[turn] < TRIES]
    if not turns:
        return
    turns[:0] = series.turns(range(-series.warm_ups, 0))
    progress = Progress(f"{TITLES[series.scope]} ({series.clock})", len(turns))

    def record(boot: Boot) -> None:
        raw.add(boot)
        if boot.error:
            print(f"{CLEAR_LINE}failed: {boot.variant}: {boot.error!r}", file=sys.stderr)

    worker = None
    try:
        for variant, number in turns:
            for _ in range(TRIES):
                if not (worker and worker.is_running):
                    worker = Worker(programs, files.folder, series.clock)
                    if series.clock == "instructions" and series.scope == "boot":
                        # A host's first VM costs more than any later one.
                        record(_boot(worker, series, files, variant, -1))
                if worker.is_running:
                    record(_boot(worker, series, files, variant, number))
                if worker.is_running:
                    break
            progress.step()
    finally:
        if worker:
            worker.stop()


def _boot(worker: Worker, series: Series, files: Files, variant: Variant, number: int) -> Boot:
    is_lebench = series.scope == "operations" and files.runs_lebench
    patience_s = 4 * 3600 if is_lebench else 1800 if series.scope == "operations" else 60
    wait_s = patience_s + 60
    if series.clock == "instructions":
        wait_s = wait_s if is_lebench else EMULATED_PATIENCE_S[series.scope]
    answer = worker.ask(_job(series, variant) | {"patience_s": patience_s}, wait_s)
    return measurements.read(Boot(series.scope, series.clock, variant, number), answer)


def _job(series: Series, variant: Variant) -> Json:
    """There are no boot arguments, so each monitor uses its default."""
    monitor = "peer" if variant.is_peer else "monitor"
    kernel, root = kernel_name(variant, series.scope), root_name(series.scope)
    mode = {} if variant.is_peer else {"randomization": variant.mode}
    return {
        "monitor": monitor,
        "config": {
            "boot-source": {"kernel_image_path": kernel} | mode,
            "drives": [
                {"drive_id": "root", "path_on_host": root, "is_root_device": True, "is_read_only": True}
            ],
            "machine-config": {"vcpu_count": 1, "mem_size_mib": variant.memory_mib},
        },
        "files": [monitor, kernel, root],
        "is_cold": variant.is_cold,
        "is_traced": not variant.is_peer,
        "runs_to_end": series.scope == "operations",
    }


class Progress:
    """One line that is rewritten on a terminal, and a line every half minute elsewhere."""

    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._count = title, total, 0
        self._started = self._shown = time.monotonic()

    def step(self) -> None:
        self._count += 1
        now, is_terminal, is_last = time.monotonic(), sys.stderr.isatty(), self._count == self._total
        if is_last or self._count == 1 or now - self._shown >= (0.5 if is_terminal else 30):
            self._shown = now
            left = (now - self._started) / self._count * (self._total - self._count) / 60
            line = f"{CLEAR_LINE}{self._title}: {self._count} of {self._total} boots, {left:.1f} min left"
            print(line, end="" if is_terminal and not is_last else "\n", file=sys.stderr, flush=True)

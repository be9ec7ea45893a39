"""The process that boots and times, here or on the emulated host."""

import json
import os
import select
import signal
import subprocess
from pathlib import Path
from typing import Any

from . import BenchError
from .inputs import Programs
from .plan import Clock

START_PATIENCE_S = 600
# How the error of a boot begins that was never answered.
LOST_HOST = "its host "

Json = dict[str, Any]


class Worker:
    def __init__(self, programs: Programs, folder: Path, clock: Clock) -> None:
        self._process = subprocess.Popen(
            [str(programs.worker), "boots", *["--emulated"] * (clock == "instructions")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,
            env=os.environ | {"JUMPJACK_PROGRAMS": str(programs.launcher.parent)},
            bufsize=0,
            process_group=0,
        )
        found = self._answer(START_PATIENCE_S).get("clock")
        if found != clock:
            self.stop()
            if found == "emulated":
                raise BenchError("no time is native on an emulated host", "run bench/run on the real host")
            raise BenchError("the boots could not begin", "see any message above, and run jumpjack doctor")

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: Json, patience_s: float) -> Json:
        """An answer that does not come is an error of that boot, and ends the worker."""
        assert self._process.stdin
        self._process.stdin.write(json.dumps(job).encode() + b"\n")
        return self._answer(patience_s)

    def stop(self) -> None:
        """What it has started ends with it."""
        assert self._process.stdin
        self._process.stdin.close()
        try:
            self._process.wait(3)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _answer(self, patience_s: float) -> Json:
        assert self._process.stdout
        line = b""
        while not line.endswith(b"\n"):
            is_ready = select.select([self._process.stdout], [], [], patience_s)[0]
            more = self._process.stdout.read(1 << 16) if is_ready else b""
            if not more:
                self.stop()
                return {"error": LOST_HOST + ("ended" if is_ready else f"hung for {patience_s:.0f} s")}
            line += more
        answer: Json = json.loads(line)
        return answer

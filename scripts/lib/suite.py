"""Runs one test program: prints as it goes, ends a test that takes too long, and repeats one whose
emulated host froze."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

# The launcher's words. No other failure is tried again.
FREEZE = "QEMU froze"
# A line with which Rust's test runner or pytest ends a test.
TEST_END = re.compile(r"\b(ok|FAILED|PASSED|ERROR|ignored.*?)( +\[ *\d+%\])?$")

running: set[int] = set()


@dataclass(frozen=True)
class Suite:
    name: str
    command: list[str]
    folder: Path
    # Words that choose among its tests.
    selection: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Rules:
    test_limit_s: float
    # Gets a file for each retry, also from the tests themselves.
    evidence: Path
    environment: dict[str, str]


def failure_of(suite: Suite, rules: Rules) -> str | None:
    """All that it printed, unless it has passed."""
    status, output = _run(suite, rules)
    if status == 0:
        return None
    failures = _failures(output)
    if not failures or not all(FREEZE in report for report in failures.values()):
        return output
    for test, report in failures.items():
        path = rules.evidence / f"{suite.name}.{test.replace('::', '.')}.{time.time_ns()}.log"
        path.write_text(report)
        say(suite, f"the emulated host froze, so {test} runs once more; see {path}")
        status, output = _run(replace(suite, selection=["--include-ignored", "--exact", test]), rules)
        if status != 0:
            return output
    return None


def say(suite: Suite, line: str) -> None:
    # In one write, so that the lines of two suites never mix.
    print(f"[{suite.name}] {line}\n", end="", flush=True)


def end(group: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)


def _run(suite: Suite, rules: Rules) -> tuple[int, str]:
    started = time.monotonic()
    with subprocess.Popen(
        [*suite.command, *suite.selection],
        cwd=suite.folder,
        env=rules.environment | {"JUMPJACK_TEST_EVIDENCE": str(rules.evidence)},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        process_group=0,
    ) as process:
        assert process.stdout
        running.add(process.pid)
        lines, is_in_time = _follow(suite, process.stdout.fileno(), process.pid, rules.test_limit_s)
    running.discard(process.pid)
    say(suite, f"status {process.returncode} after {time.monotonic() - started:.0f} s")
    # The program itself may have passed, and left a process behind that holds its output.
    return process.returncode if is_in_time else 1, "\n".join(lines)


def _follow(suite: Suite, pipe: int, group: int, limit_s: float) -> tuple[list[str], bool]:
    """The lines of output, and whether they ended in time."""
    lines: list[str] = []
    unfinished, deadline = b"", time.monotonic() + limit_s
    while (left := deadline - time.monotonic()) > 0 and select.select([pipe], [], [], left)[0]:
        if not (more := os.read(pipe, 1 << 16)):
            return lines, True
        *whole, unfinished = (unfinished + more).split(b"\n")
        for line in (it.decode(errors="replace") for it in whole if it):
            lines.append(line)
            say(suite, line)
            if TEST_END.search(line):
                deadline = time.monotonic() + limit_s
    lines.append(f"error: a test is over its limit of {limit_s:.0f} s: {unfinished.decode(errors='replace')}")
    say(suite, lines[-1])
    end(group)
    return lines, False


def _failures(output: str) -> dict[str, str]:
    """What each failed test printed. Nothing, unless that accounts for the whole failure."""
    reports: dict[str, str] = {}
    parts = re.split(r"^---- (\S+) stdout ----$", output, flags=re.MULTILINE)
    for test, report in zip(parts[1::2], parts[2::2], strict=True):
        reports[test] = reports.get(test, "") + report
    summary = re.match(r"test result: FAILED.* (\d+) failed", output.rpartition("\n")[2])
    return reports if summary and int(summary[1]) == len(reports) else {}

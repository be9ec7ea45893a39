"""Runs every test program, two at a time, so that no core idles while a suite waits for its last test."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
CARGO_TEST = ["cargo", "test", "--locked", "--workspace", "--exclude", "fctools-client"]
CORES = len(os.sched_getaffinity(0))
LANES = min(2, CORES)
# Only the order: the longest go first, so that the lanes end together.
LONGEST = ["serve", "safety", "guests", "launcher", "bench", "api", "packages", "clients", "images"]


@dataclass(frozen=True)
class Suite:
    name: str
    command: list[str]
    folder: Path = CHECKOUT


def built_suites() -> list[Suite]:
    command = [*CARGO_TEST, "--no-run", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=CHECKOUT, stdout=subprocess.PIPE, check=False)
    if built.returncode != 0:
        sys.exit("error: the tests did not build")
    return [
        Suite(it["target"]["name"], [it["executable"]], Path(it["manifest_path"]).parent)
        for it in map(json.loads, built.stdout.splitlines())
        if it.get("executable") and it["profile"]["test"]
    ]


def run(suite: Suite) -> tuple[bool, str]:
    """Whether it passed, and its report. That comes in one piece, so two never mix."""
    print(f"starting {suite.name}", flush=True)
    start = time.monotonic()
    done = subprocess.run(
        suite.command,
        cwd=suite.folder,
        env={"RUST_TEST_THREADS": str(CORES // LANES)} | os.environ,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )
    heading = f"== {suite.name}: status {done.returncode} after {time.monotonic() - start:.0f} s"
    return done.returncode == 0, f"\n{heading}\n{done.stdout}"


def main(wanted: list[str]) -> None:
    suites = [
        *built_suites(),
        Suite("doc", [*CARGO_TEST, "--doc", "--no-fail-fast"]),
        Suite("bench", [sys.executable, "-m", "pytest", "bench/tests"]),
    ]
    names = sorted({it.name for it in suites})
    if unknown := [name for name in wanted if name not in names]:
        sys.exit(f"error: there is no suite {unknown[0]!r}\nhelp: choose among {', '.join(names)}")
    suites = [it for it in suites if it.name in (wanted or names)]
    suites.sort(key=lambda it: [*LONGEST, it.name].index(it.name))
    failed = []
    pool = ThreadPoolExecutor(LANES)
    try:
        running = {pool.submit(run, suite): suite for suite in suites}
        for future in as_completed(running):
            has_passed, report = future.result()
            print(report, flush=True)
            failed += [running[future].name] * (not has_passed)
    finally:
        # After Ctrl-C, no further suite starts.
        pool.shutdown(cancel_futures=True)
    if failed:
        sys.exit(f"error: these suites failed: {', '.join(failed)}")
    print(f"all {len(suites)} suites passed")


if __name__ == "__main__":
    main(sys.argv[1:])

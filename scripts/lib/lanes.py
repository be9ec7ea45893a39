"""Runs the test programs, three at a time, so that no core idles while a suite waits for a guest."""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from suite import Rules, Suite, end, failure_of, running, say

CHECKOUT = Path(__file__).resolve().parents[2]
EVIDENCE = CHECKOUT / "target/test-evidence"
CARGO_TEST = ["cargo", "test", "--locked", "--workspace", "--exclude", "fctools-client"]
CORES = len(os.sched_getaffinity(0))
LANES = min(3, CORES + 1)
TEST_LIMIT_S = 15 * 60
RETRY_BUDGET = 2
REPEATED_LINES = 50
# Only the order: the longest go first, so that the lanes end together.
LONGEST = [
    "guests",
    "serve",
    "launcher",
    "pods",
    "bench",
    "safety",
    "packages",
    "images",
    "verified",
    "volumes",
    "api",
    "clients",
]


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


def chosen_suites(wanted: list[str], only_long: bool) -> list[Suite]:
    pytest = [sys.executable, "-m", "pytest", "--verbose"]
    # Uncaptured, the progress of bench/run shows how far a test came that is ended for its time.
    bench = [*pytest, "--capture=no", "bench/tests", "-m"]
    suites = built_suites()
    if only_long:
        suites = [replace(it, selection=["--ignored"]) for it in suites]
        suites.append(Suite("bench", [*bench, "long"], CHECKOUT))
    else:
        suites += [
            Suite("doc", [*CARGO_TEST, "--doc", "--no-fail-fast"], CHECKOUT),
            Suite("bench", [*bench, "not long"], CHECKOUT),
            Suite("runner", [*pytest, "test_lanes.py"], CHECKOUT / "scripts/lib"),
        ]
    names = sorted({it.name for it in suites})
    if unknown := [name for name in wanted if name not in names]:
        sys.exit(f"error: there is no suite {unknown[0]!r}\nhelp: choose among {', '.join(names)}")
    suites = [it for it in suites if it.name in (wanted or names)]
    return sorted(suites, key=lambda it: [*LONGEST, it.name].index(it.name))


def run(suites: list[Suite], rules: Rules) -> None:
    pool = ThreadPoolExecutor(LANES)
    try:
        results = list(pool.map(lambda suite: failure_of(suite, rules), suites))
    finally:
        # After Ctrl-C no further suite starts. Those that run are in process groups of their own.
        pool.shutdown(wait=False, cancel_futures=True)
        for group in list(running):
            end(group)
    failed = [(suite, output) for suite, output in zip(suites, results, strict=True) if output is not None]
    for suite, output in failed:
        # The other suites have buried it, and CI systems often keep only the end of a log.
        say(suite, "failed; its last lines were:")
        for line in output.splitlines()[-REPEATED_LINES:]:
            say(suite, line)
    retries = len(list(rules.evidence.iterdir()))
    print(f"retries after a frozen emulated host: {retries}, with a budget of {RETRY_BUDGET}")
    if failed:
        sys.exit(f"error: these suites failed: {', '.join(suite.name for suite, _ in failed)}")
    if retries > RETRY_BUDGET:
        sys.exit(f"error: the emulated host froze too often\nhelp: the evidence is in {rules.evidence}")
    print(f"all {len(suites)} suites passed")


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--only-long", action="store_true", help="run the tests that are otherwise ignored")
    parser.add_argument("--part", default="main", help="names the folder for this run's evidence")
    parser.add_argument("suites", nargs="*")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("error: the tests were stopped"))
    evidence = EVIDENCE / options.part
    shutil.rmtree(evidence, ignore_errors=True)
    evidence.mkdir(parents=True)
    environment = {"RUST_TEST_THREADS": str(max(1, CORES // LANES))} | os.environ
    run(chosen_suites(options.suites, options.only_long), Rules(TEST_LIMIT_S, evidence, environment))


if __name__ == "__main__":
    main()

"""bench/run as a user meets it, with real guests."""

import json
import os
import subprocess
import tempfile
import zlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

from experiments import worker
from experiments.inputs import CHECKOUT

FEW = ["--quick", "--boots", "2", "--warm-ups", "1", "--emulated-boots", "1", "--layouts", "1"]
# Without it there are no native boots, and a run must say so.
HAS_KVM = Path("/dev/kvm").exists()
LOST_HOST = '"' + worker.LOST_HOST
STAND_IN = r"""
#include <stdio.h>
#include <stdlib.h>
int main(int count, char **words) {
    char path[99];
    sprintf(path, "%soutput.%s.csv", getenv("LEBENCH_DIR"), words[2]);
    fputs("title\nTest Name:,x,\n  its own   kbest:,0.000000100,\n  its own   average:,0.000000200,\n",
          fopen(path, "w"));
}
"""


@pytest.fixture
def out():
    # Not among the temporary files, which may be on a tmpfs and so can never be cold.
    (CHECKOUT / "target").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CHECKOUT / "target") as folder:
        yield Path(folder)


def run(out, *words, status=0, **environment):
    command, said = [CHECKOUT / "bench/run", "--out", out, *words], ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | environment) as done:
        for line in done.stderr:
            print(line, end="", flush=True)
            said += line
    lost = [
        line for raw in out.glob("raw.jsonl") for line in raw.read_text().splitlines() if LOST_HOST in line
    ]
    for line in lost:
        # The run has tried that boot again, which counts against the test runner's budget.
        evidence = Path(os.environ["JUMPJACK_TEST_EVIDENCE"], f"bench.{zlib.crc32(line.encode())}.log")
        if not evidence.exists():
            assert "QEMU froze" in said or "hung for" in line, said
            evidence.write_text(f"{line}\n{said}")
    assert done.returncode == (status or int(bool(lost))), said
    return said


def boots(out, scope):
    lines = [line for line in (out / "raw.jsonl").read_text().splitlines() if LOST_HOST not in line]
    return [it["boot"] for it in map(json.loads, lines) if it.get("boot", {}).get("scope") == scope]


def test_a_missing_tool_is_named_before_anything_is_built(out):
    (tools := out / "tools").mkdir()
    for folder in os.environ["PATH"].split(":"):
        for tool in Path(folder).glob("*"):
            if tool.name not in ("lzop", "cargo") and not (tools / tool.name).is_symlink():
                (tools / tool.name).symlink_to(tool)
    message = run(out, "--quick", status=2, PATH=str(tools))
    assert "not installed: lzop\nhelp: run scripts/setup --tests" in message


def our_monitor():
    return Path(os.environ["JUMPJACK_PROGRAMS"]) / "jumpjack-vmm"


def figures(out):
    for path in out.glob("*.svg"):
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
    return " ".join(sorted(path.stem for path in out.glob("*.svg")))


def images_with_all_markers(out):
    ours = [boot for boot in boots(out, "boot") if not boot["variant"]["is_peer"]]
    for boot in ours:
        loader = [1, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 2] * (boot["variant"]["image"] != "vmlinux")
        assert [byte for byte, _ in boot["markers"]] == [*loader, 17, 18]
    return {boot["variant"]["image"] for boot in ours}


@pytest.mark.long
def test_a_quick_run_boots_every_loader_and_draws_every_figure(out):
    run(out, *FEW, "--peer", our_monitor())
    assert figures(out) == (
        "e1-compression e2-cache e2-loader e3-loaders e4-randomization e5-operations memory peer startup"
    )
    assert "not run" not in (report := (out / "report.html").read_text())
    assert ("no data" in report) != HAS_KVM
    assert len(images_with_all_markers(out)) == 10


def test_a_run_boots_a_loader_and_resumes_after_a_kill(out):
    words = [*FEW, "--experiments", "E2", "--peer", our_monitor()]
    assert ("no /dev/kvm" in run(out, *words)) != HAS_KVM
    assert figures(out) == "e2-cache e2-loader peer startup"
    assert ("no /dev/kvm" in (out / "report.html").read_text()) != HAS_KVM
    assert images_with_all_markers(out) == {"lz4", "vmlinux"}

    # As if it had been killed while it wrote the last boot.
    whole = (out / "raw.jsonl").read_bytes()
    (out / "raw.jsonl").write_bytes(whole[:-20])
    run(out, *words)
    assert (out / "raw.jsonl").read_bytes().startswith(whole[: whole.rindex(b"\n", 0, -1)])
    assert len(boots(out, "monitor")) == 24 * HAS_KVM
    assert [boot["round"] for boot in boots(out, "boot")].count(0) == 6


def test_the_operations_are_timed_in_each_mode(out):
    run(out, *FEW, "--experiments", "E5")
    assert figures(out) == "e5-operations"
    assert [len(boot["values"]) for boot in boots(out, "operations")] == [36] * 3


@pytest.mark.long
def test_a_killed_run_leaves_no_emulated_host(out):
    program = Path(os.environ["JUMPJACK_BENCH_PROGRAMS"], "jumpjack-bench")
    command = ["sh", "-c", '"$0" boots --emulated; exit', program]
    with subprocess.Popen(command, cwd=out, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert json.loads(parent.stdout.readline()) == {"clock": "instructions"}
        parent.kill()
        # Its input is still open, so the worker has no other reason to end.
        assert parent.stdout.read() == b""


@pytest.mark.long
def test_a_users_lebench_runs_and_a_failing_peer_is_counted(out):
    subprocess.run(
        ["gcc", "-static", "-xc", "-o", out / "lebench", "-"], input=STAND_IN, text=True, check=True
    )
    (out / "peer").write_text("#!/bin/sh\nprintf %s '<b>$\\broken$</b>'\n")
    (out / "peer").chmod(0o755)
    words = [*FEW, "--experiments", "e5", "--lebench", out / "lebench", "--peer", out / "peer"]
    assert "boots failed" in run(out, *words, status=1)
    assert [boot["values"] for boot in boots(out, "operations")] == [{"its own": pytest.approx(0.0002)}] * 3
    assert sum(boot["error"] is not None for boot in boots(out, "monitor")) == 3 * HAS_KVM
    assert {boot["variant"]["is_peer"] for boot in boots(out, "boot") if boot["error"]} == {True}
    report = (out / "report.html").read_text()
    assert "&lt;b&gt;$\\broken" in report and "<b>" not in report

    assert "change of: experiments" in run(out, *words, "--experiments", "E3,E5", status=2)
    (out / "peer").write_text("#!/bin/sh\n")
    assert "before a change of: peer" in run(out, *words, status=2)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--experiments E1,E9", "'e9'"),
        ("--boots 0", "from 1 up"),
        ("--peer /none", "'/none' is not a program"),
        ("--lebench /bin/sh", "gcc -static"),
        ("--report-only", "no data"),
    ],
)
def test_bad_input_is_named(out, words, cause):
    assert cause in run(out, *words.split(), status=2)

"""The test runner, on shell scripts that print as Rust's test programs do."""

import os

import pytest
from lanes import RETRY_BUDGET, run
from suite import Rules, Suite

FAILS_ONCE = """
if [ -e "$0.ran" ]; then echo "$@" >"$0.again"; echo "test a::b ... ok"; exit; fi
touch "$0.ran"
printf '%s\\n' "test a::b ... FAILED" "---- a::b stdout ----" "{why}"
echo "test result: FAILED. 0 passed; {count} failed"
exit 101
"""


def run_scripts(folder, *scripts, limit_s=60):
    (folder / "evidence").mkdir()
    suites = [Suite(f"s{at}", ["sh", "-c", it, f"s{at}"], folder) for at, it in enumerate(scripts)]
    run(suites, Rules(limit_s, folder / "evidence", dict(os.environ)))


def test_a_freeze_is_tried_again_counted_and_kept(tmp_path, capsys):
    run_scripts(tmp_path, FAILS_ONCE.format(why="QEMU froze: its log", count=1))
    assert (tmp_path / "s0.again").read_text() == "--include-ignored --exact a::b\n"
    [evidence] = (tmp_path / "evidence").iterdir()
    assert "QEMU froze: its log" in evidence.read_text()
    assert "frozen emulated host: 1," in capsys.readouterr().out


def test_more_freezes_than_the_budget_fail_the_run(tmp_path):
    with pytest.raises(SystemExit, match="too often"):
        run_scripts(tmp_path, *[FAILS_ONCE.format(why="QEMU froze", count=1)] * (RETRY_BUDGET + 1))


@pytest.mark.parametrize(("why", "count"), [("a wrong sum", 1), ("QEMU froze", 2)])
def test_no_other_failure_is_tried_again(tmp_path, why, count):
    with pytest.raises(SystemExit, match="failed: s0"):
        run_scripts(tmp_path, FAILS_ONCE.format(why=why, count=count))
    assert not (tmp_path / "s0.again").exists()


@pytest.mark.parametrize("hang", ["sleep 600", "sleep 600 &", "while sleep 0.1; do printf .; done"])
def test_a_test_over_its_limit_is_named_and_ended(tmp_path, capsys, hang):
    with pytest.raises(SystemExit, match="failed: s0"):
        run_scripts(tmp_path, f"echo 'test quick ... ok'; printf 'test slow ... '; {hang}", limit_s=3)
    printed = capsys.readouterr().out
    assert "[s0] test quick ... ok" in printed and "limit of 3 s: test slow" in printed


def test_the_end_of_a_failed_suite_is_repeated_after_all_others(tmp_path, capsys):
    with pytest.raises(SystemExit, match="failed: s0"):
        run_scripts(tmp_path, "seq 100; exit 1", "echo other")
    repeated = capsys.readouterr().out.partition("[s0] failed; its last lines were:\n")[2]
    assert repeated.splitlines()[:-1] == [f"[s0] {number}" for number in range(51, 101)]

"""A series on a host that hangs, with a shell script in the worker's place."""

from experiments import plan, runner
from experiments.inputs import Files, Programs
from experiments.records import RawData

HANGS_ONCE = r"""#!/bin/sh
echo '{"clock": "instructions"}'
while read -r job; do
    mkdir hung 2>/dev/null && exec sleep 600
    printf '%s\n' '{"console": "\u0001getpid average:,0.5,"}'
done
"""


def test_a_boot_whose_host_hangs_stays_in_the_data_and_gets_one_more_try(tmp_path, monkeypatch):
    monkeypatch.setitem(runner.EMULATED_PATIENCE_S, "operations", 5)
    (worker := tmp_path / "worker").write_text(HANGS_ONCE)
    worker.chmod(0o755)
    series = plan.Series("operations", "instructions", (plan.Variant("minimal"),), 1, 0)

    def errors_after_a_run():
        with RawData(tmp_path / "raw.jsonl") as raw:
            runner.run(series, raw, Files(tmp_path), Programs(*[worker] * 4))
            return [boot.error for boot in raw.boots]

    assert errors_after_a_run() == ["its host hung for 5 s", None]
    # As if the run had been killed during the second try.
    first = (tmp_path / "raw.jsonl").read_text().splitlines(keepends=True)[0]
    (tmp_path / "raw.jsonl").write_text(first)
    assert errors_after_a_run() == ["its host hung for 5 s", None]
    assert errors_after_a_run() == ["its host hung for 5 s", None]

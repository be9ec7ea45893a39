"""Builds, boots, and reports."""

import sys

from . import BenchError, host, inputs, options, plan, report, runner
from .records import RawData
from .results import Results


def main() -> int:
    chosen = options.parse(sys.argv[1:])
    with RawData(chosen.out / "raw.jsonl") as raw:
        if not chosen.report_only:
            inputs.check_tools([it for series in plan.series(chosen, True, True) for it in series.variants])
            programs = inputs.build_programs()
            has_kvm, is_native = host.has_kvm(), host.can_boot_linux(programs)
            if not has_kvm:
                print("warning: this host has no /dev/kvm, so no native time is taken", file=sys.stderr)
            all_series = plan.series(chosen, is_native, has_kvm)
            with inputs.gathered(chosen, programs, all_series, is_native) as files:
                raw.begin(host.describe(chosen, programs, files, is_native))
                for series in all_series:
                    runner.run(series, raw, files, programs)
        results = Results(raw.runs, raw.boots)
    print(report.write(results, chosen.out))
    if results.failures:
        print(f"error: {len(results.failures)} boots failed; the report lists them", file=sys.stderr)
    return 1 if results.failures else 0


try:
    sys.exit(main())
except BenchError as error:
    print(error, file=sys.stderr)
    sys.exit(2)
except OSError as error:
    print(BenchError(str(error), "check that --out is writable and has room"), file=sys.stderr)
    sys.exit(2)
except KeyboardInterrupt:
    print("\nstopped; the same command carries on from here", file=sys.stderr)
    sys.exit(130)

//! The two ways to timestamp a guest's markers.

use std::process::Command;

use jumpjack_tests::{Guest, Running, marked_bzimage, programs, with_emulated_host};
use serde_json::Value;

const LOADER_AND_KERNEL: [u64; 13] = [1, 3, 4, 5, 6, 7, 8, 9, 0xc, 0xd, 0x10, 2, 0x11];

/// On the emulated host, where perf has the privileges that it needs.
#[test]
fn perf_and_the_monitor_agree_on_one_boot_and_see_no_other() {
    with_emulated_host(
        |stage| stage.link("kernel", marked_bzimage("lz4")),
        |stage| {
            let neighbour = Guest::new(stage, "kernel").script("");
            stage.write("traced.json", neighbour.config.to_string());
            let (by_perf, by_monitor) = (stage.local("perf"), stage.local("monitor"));
            let mut command = Command::new(&programs().launcher);
            command
                .args(["trace", "--perf", "--trace-output"])
                .arg(&by_perf);
            command
                .arg(&programs().monitor)
                .arg("--trace-file")
                .arg(&by_monitor);
            command.args(["--no-api", "--config-file", "traced.json"]);
            let mut traced = Running::spawn(stage, "traced-", &mut command);
            traced.until(|_| by_monitor.exists());
            neighbour.finish();
            let log = traced.wait().finished().log;
            assert!(
                log.contains("in emulated ms") && log.contains("decompress"),
                "{log}"
            );

            let document: Value = serde_json::from_slice(&std::fs::read(by_perf).unwrap()).unwrap();
            let (bytes, early): (Vec<_>, Vec<_>) = (document["traceEvents"]
                .as_array()
                .unwrap()
                .iter())
            .filter_map(|it| Some((it["args"]["marker"].as_u64()?, it["ts"].as_f64()? * 1e3)))
            .unzip();
            let (own_bytes, late): (Vec<_>, Vec<_>) =
                (std::fs::read_to_string(by_monitor).unwrap().lines())
                    .map(|line| serde_json::from_str::<Value>(line).unwrap())
                    .filter_map(|it| Some((it["marker"].as_u64()?, it["at_ns"].as_f64()?)))
                    .unzip();
            assert_eq!([bytes, own_bytes], [LOADER_AND_KERNEL; 2]);
            // Each write passes KVM and then the monitor, before the guest can make the next. Some
            // markers are a few instructions apart, so this holds the clocks to within one exit.
            let in_turn = early
                .iter()
                .zip(&late)
                .flat_map(|(early, late)| [early, late]);
            assert!(in_turn.is_sorted(), "{early:?}\n{late:?}");
        },
    );
}

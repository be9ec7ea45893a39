//! `jumpjack run --trace`.

use serde_json::Value;

use crate::launch::{CommandExt, is_native, jumpjack, run};

#[test]
fn a_traced_run_shows_every_phase_and_writes_them_for_perfetto() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("boot, traced.json");
    let outcome = (run().args(["--marker", "0x40=my \"step\"", "--trace-output"]))
        .arg(&file)
        .script("/proc/1/exe mark 0x40; /proc/1/exe mark 65; echo out; /proc/1/exe mark 256")
        .outcome()
        .expect_code(1)
        .expect_stderr(&["from 0 to 255"]);
    assert_eq!(outcome.stdout, "out\n");

    let clock = if is_native() { "native" } else { "emulated" };
    assert!(outcome.stderr.contains(&format!("in {clock} ms")));
    let trace: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    assert_eq!(trace["metadata"]["clock"], clock);
    let start_of = |name: &str| {
        let row = format!("\n  {name} ");
        assert!(outcome.stderr.contains(&row), "{name}: {}", outcome.stderr);
        let mut events = trace["traceEvents"].as_array().unwrap().iter();
        let slice = events.find(|event| event["ph"] == "X" && event["name"] == name);
        slice.unwrap()["ts"].as_f64().unwrap()
    };
    let monitor = ["exec", "configure", "open", "choose", "boot data", "launch"];
    let guest = [
        "kernel",
        "init: root and devices",
        "my \"step\"",
        "marker 0x41",
    ];
    assert!(
        monitor
            .iter()
            .chain(&guest)
            .map(|name| start_of(name))
            .is_sorted()
    );
    for name in ["copy", "relocate", "tables", "KVM set-up"] {
        assert!((start_of("configure")..start_of("launch")).contains(&start_of(name)));
    }
}

#[test]
fn a_bad_marker_file_or_monitor_is_refused_before_any_boot() {
    for (arguments, cause) in [
        ("--marker 300=late true", "from 0 to 255"),
        ("--marker 0x40 true", "0x40=ready"),
        ("--trace-output /proc/none/x true", "\"/proc/none/x\""),
        ("no-such-monitor", "\"no-such-monitor\""),
    ] {
        (jumpjack("trace").args(arguments.split(' ')).outcome())
            .expect_code(125)
            .expect_stderr(&[cause]);
    }
}

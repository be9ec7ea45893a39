//! The log and the metrics.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;

use jumpjack_tests::{Monitor, Stage};
use rustix::fs::{CWD, Mode};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::process::signal;
use crate::tiny_guest::{REBOOT, count, press};
use crate::{assert_fault, halting, on_stage, read, tiny, with_api};

/// What every boot logs.
const BOOT_MESSAGE: &str = "kernel randomization";

/// What stands between the brackets of the boot's line in the file `log`.
fn boot_labels(stage: &Stage) -> Option<Vec<String>> {
    let log = read(stage, "log");
    let line = log.lines().find(|line| line.contains(BOOT_MESSAGE))?;
    let (time, rest) = line.split_once(" [").unwrap();
    let shape = time.replace(|character: char| character.is_ascii_digit(), "0");
    assert_eq!(shape, "0000-00-00T00:00:00.000000000");
    Some(
        rest.split_once("] ")
            .unwrap()
            .0
            .split(':')
            .map(String::from)
            .collect(),
    )
}

fn parse_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

/// The line that a flush adds to the file `metrics`.
fn flushed(stage: &Stage, monitor: &Monitor) -> Value {
    monitor.api.action("FlushMetrics").done();
    parse_lines(&read(stage, "metrics")).pop().unwrap()
}

/// Makes a FIFO, and returns what takes all that is waiting in it.
fn fifo(stage: &Stage, name: &str) -> impl Fn() -> String + use<> {
    let path = stage.path(name);
    rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
    move || {
        let mut reader = File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK)
            .open(&path)
            .unwrap();
        let mut text = String::new();
        assert_eq!(
            reader.read_to_string(&mut text).unwrap_err().kind(),
            std::io::ErrorKind::WouldBlock
        );
        text
    }
}

#[test]
fn a_log_line_has_the_time_the_id_and_the_thread() {
    on_stage(|stage| {
        let mut monitor = halting(stage).flags("--id vm-7 --log-path log").launch();
        let labels = boot_labels(stage).unwrap();
        assert!(
            matches!(&labels[..], [id, _thread] if id == "vm-7"),
            "{labels:?}"
        );
        assert_eq!(monitor.outcome().log, "");
    });
}

#[test]
fn a_second_put_adds_to_the_loggers_settings() {
    on_stage(|stage| {
        let api = &halting(stage).configure().api;
        api.put("/logger", json!({"log_path": "log", "show_level": true}))
            .done();
        api.put(
            "/logger",
            json!({"show_log_origin": true, "level": "dEbUg"}),
        )
        .done();
        assert_fault(
            &api.put("/logger", json!({"log_path": "no/log", "level": "Off"})),
            "no/log",
        );
        api.action("InstanceStart").done();
        let labels = boot_labels(stage).unwrap();
        let is_right = matches!(&labels[..], [_, _, level, file, line] if level == "INFO" && file.ends_with(".rs") && line.parse::<u32>().is_ok());
        assert!(is_right, "{labels:?}");
    });
}

#[test]
fn a_level_or_a_module_keeps_other_lines_out() {
    on_stage(|stage| {
        for flags in ["--level Warning", "--level off", "--module elsewhere"] {
            halting(stage).flags("--log-path log").flags(flags).launch();
            assert_eq!(boot_labels(stage), None, "{flags}");
        }
    });
}

#[test]
fn metrics_can_be_set_up_once_and_a_failure_does_not_count() {
    with_api(|api| {
        let put = |path: &str| api.put("/metrics", json!({"metrics_path": path}));
        assert_fault(&put("no/metrics"), "no/metrics");
        put("metrics").done();
        assert_fault(&put("other"), "already");
    });
}

#[test]
fn metrics_are_written_at_boot_on_request_and_at_the_end() {
    on_stage(|stage| {
        let mut monitor = tiny(stage)
            .with("metrics", json!({"metrics_path": "metrics"}))
            .launch();
        monitor.api.action("FlushMetrics").done();
        press(&mut monitor, REBOOT);
        monitor.wait();
        let lines = parse_lines(&read(stage, "metrics"));
        assert_eq!(lines.len(), 3);
        for line in lines {
            assert!(line["utc_timestamp_ms"].as_u64() > Some(1_700_000_000_000));
        }
    });
}

#[test]
fn a_fatal_signal_is_in_the_last_metrics() {
    on_stage(|stage| {
        let monitor = halting(stage).flags("--metrics-path metrics").launch();
        signal(&monitor, Signal::HUP);
        monitor.wait();
        assert_eq!(
            parse_lines(&read(stage, "metrics")).pop().unwrap()["signals"]["sighup"],
            1
        );
    });
}

#[test]
fn a_counter_holds_what_happened_since_the_last_line() {
    on_stage(|stage| {
        let mut monitor = tiny(stage).flags("--metrics-path metrics").launch();
        flushed(stage, &monitor);
        for times in [3, 0] {
            for _ in 0..times {
                count(&mut monitor);
                monitor.api.get("/machine-config").ok();
            }
            // A vCPU may count an exit after it has served it.
            monitor.api.pause();
            let line = flushed(stage, &monitor);
            assert_eq!(line["uart"]["write_count"], 2 * times);
            assert_eq!(line["get_api_requests"]["machine_cfg_count"], times);
            monitor.api.resume();
        }
    });
}

#[test]
fn metrics_that_nobody_reads_are_dropped_whole_and_counted() {
    on_stage(|stage| {
        let drain = fifo(stage, "metrics");
        let mut monitor = tiny(stage).flags("--metrics-path metrics").launch();
        let flushes = 500;
        for _ in 0..flushes {
            monitor.api.action("FlushMetrics").done();
        }
        assert_eq!(count(&mut monitor), "a1");
        let mut text = drain();
        monitor.api.action("FlushMetrics").done();
        text += &drain();
        let lines = parse_lines(&text);
        let missed: u64 = lines
            .iter()
            .map(|line| line["logger"]["missed_metrics_count"].as_u64().unwrap())
            .sum();
        assert!(missed > 0);
        assert_eq!(lines.len() as u64 + missed, 1 + flushes + 1);
    });
}

#[test]
fn a_log_that_nobody_reads_holds_nothing_up() {
    on_stage(|stage| {
        let drain = fifo(stage, "log");
        let mut monitor = tiny(stage)
            .flags("--log-path log --level Debug --metrics-path metrics")
            .launch();
        for _ in 0..500 {
            monitor.api.get(&format!("/{}", "x".repeat(200))).fault();
        }
        assert_eq!(count(&mut monitor), "a1");
        assert!(flushed(stage, &monitor)["logger"]["missed_log_count"].as_u64() > Some(0));
        assert!(drain().contains(BOOT_MESSAGE));
    });
}

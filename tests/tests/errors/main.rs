//! Bad input to the monitor: one message that names the cause and the way out. No guest runs.

mod config_file;
mod files;
mod flags;
mod kernel_build;
mod limits;

use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Guest, Outcome, Stage};

/// A stage with a small prepared `kernel` on it.
fn on_stage(work: impl FnOnce(&Stage)) {
    Stage::here(|stage| {
        stage.write("kernel", Sample::new().prepared());
        work(stage);
    });
}

fn guest(stage: &Stage) -> Guest<'_> {
    Guest::new(stage, "kernel")
}

#[track_caller]
fn assert_refused(outcome: &Outcome, status: i32, expected: &[&str]) {
    let lines: Vec<_> = outcome
        .log
        .lines()
        .filter(|line| !line.contains("[anonymous-instance:"))
        .collect();
    let is_one_message = matches!(lines[..], [error, help] if error.starts_with("error: ") && help.starts_with("help: "));
    assert!(
        outcome.status == Some(status) && is_one_message && outcome.console.is_empty(),
        "{outcome}"
    );
    assert!(
        expected.iter().all(|text| lines.concat().contains(text)),
        "expected {expected:?}: {outcome}"
    );
}

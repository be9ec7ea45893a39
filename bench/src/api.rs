//! The time from starting a monitor to its API's first answer.

use std::io::{BufReader, Write};
use std::num::NonZeroUsize;
use std::process::Command;
use std::time::Instant;

use jumpjack_tests::{Answer, PATIENCE, Running, Stage};

use crate::monitors::Monitors;
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::WARM_UPS;

const TARGET_MS: f64 = 3.0;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Timed starts of each monitor
    #[arg(long, value_name = "N", default_value = "200")]
    runs: NonZeroUsize,
}

/// Returns whether the target is met.
pub fn run(options: &Options) -> bool {
    let (names, runs) = (options.monitors.names(), options.runs.get());
    let times = crate::host::in_memory(|stage| {
        options.monitors.put_on(stage);
        interleave(&names, WARM_UPS, runs, |name, _| {
            first_answer_ms(stage, name)
        })
    });
    println!(
        "\nProcess start to the API's first answer, native, in ms: median (quartiles) of {runs} runs"
    );
    let times: Vec<_> = times.into_iter().map(Spread::of).collect();
    let is_met = times[0].median <= TARGET_MS;
    for ((name, time), verdict) in names.iter().zip(&times).zip(
        [verdict(TARGET_MS, is_met)]
            .into_iter()
            .chain(std::iter::repeat(String::new())),
    ) {
        println!("  {name:<8}{time:.2}{verdict}");
    }
    is_met
}

fn first_answer_ms(stage: &Stage, monitor: &str) -> f64 {
    let socket = stage.path("api");
    let mut command = Command::new(stage.path(monitor));
    command.arg("--api-sock").arg(&socket);
    // Each run's output has new files, since emptying the old ones would be timed.
    for name in ["api", "console", "log"] {
        let _ = std::fs::remove_file(stage.path(name));
    }

    let started = Instant::now();
    let mut running = Running::spawn(stage, "", &mut command);
    let Some(mut connection) = crate::watch::connect(&socket, &mut running.child) else {
        panic!("the {monitor} never listened: {}", running.outcome());
    };
    (connection.set_read_timeout(Some(PATIENCE)))
        .and_then(|()| connection.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"))
        .expect("the monitor takes a request");
    let answer = Answer::read(&mut BufReader::new(connection));
    let took = started.elapsed();
    assert_eq!(answer.ok()["state"], "Not started");
    took.as_secs_f64() * 1e3
}

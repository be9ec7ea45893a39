//! Restoring a snapshot, from the start of the process to the guest's first answer.

use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::process::Command;
use std::time::Instant;

use jumpjack_bench::{END_MARK, MARK};
use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Api, Guest, PATIENCE, Stage};
use serde_json::json;

use crate::host::{Clock, GUEST_PROGRAM, in_memory, with_guests};
use crate::monitors::{Monitors, listening};
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::{MEMORY_MIB, SOCKET, WARM_UPS};
use crate::watch;

/// As a share of the fastest peer's time.
const TARGET: f64 = 1.0;
/// Writes the mark to the serial port, counts down from 65,536, and starts again.
const MARKING: [u8; 18] = [
    0x66, 0xba, 0xf8, 0x03, 0xb0, MARK, 0xee, 0xb9, 0, 0, 1, 0, 0xff, 0xc9, 0x75, 0xfc, 0xeb, 0xf4,
];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Timed restores of Linux on each monitor; the small guest has five times as many
    #[arg(long, value_name = "N", default_value = "20")]
    runs: NonZeroUsize,
}

/// Returns whether the target is met.
pub fn run(options: &Options) -> bool {
    let (names, runs) = (options.monitors.names(), options.runs.get());
    let small_is_met = crate::host::is_second_half()
        || in_memory(|stage| {
            options.monitors.put_on(stage);
            println!("\nA guest of a few instructions prints its next byte, native");
            stage.write("kernel", Sample::with_code(&MARKING).elf());
            let guest = Guest::new(stage, "kernel");
            names
                .iter()
                .for_each(|name| save(stage, name, &guest, "\x01"));
            report(&names, 5 * runs, |name| restore_small(stage, name))
        });
    let set_up = |stage: &Stage| options.monitors.put_on(stage);
    small_is_met
        & with_guests(Clock::Wall, set_up, |stage, host| {
            println!(
                "\nThe microvm kernel, unrandomized: a program answers a new connection on vsock, {host}"
            );
            let guest = Guest::new(stage, "microvm").arguments("nokaslr");
            let guest = guest.with("vsock", json!({"guest_cid": 3, "uds_path": "vsock"}));
            let guest = guest.script_with(&format!("/{GUEST_PROGRAM} answer"), &[GUEST_PROGRAM]);
            names
                .iter()
                .for_each(|name| save(stage, name, &guest, "listening=yes"));
            report(&names, runs, |name| restore_linux(stage, name))
        })
}

fn report(names: &[String], runs: usize, restore: impl Fn(&str) -> f64) -> bool {
    println!(
        "From process start, with {MEMORY_MIB} MiB in a file on a tmpfs, in ms: median (quartiles) of {runs} runs"
    );
    let times = interleave(names, WARM_UPS, runs, |name, _| restore(name));
    let times: Vec<_> = times.into_iter().map(Spread::of).collect();
    for (name, time) in names.iter().zip(&times) {
        println!("  {name:<8}{time:.1}");
    }
    let fastest = times[1..].iter().map(|it| it.median).min_by(f64::total_cmp);
    fastest
        .map(|fastest| times[0].median / fastest)
        .is_none_or(|share| {
            println!(
                "  That is {share:.2} of the fastest peer's{}",
                verdict(TARGET, share <= TARGET)
            );
            share <= TARGET
        })
}

/// Each monitor takes a snapshot of its own, once the guest has printed `sign`.
fn save(stage: &Stage, monitor: &str, guest: &Guest, sign: &str) {
    let _ = std::fs::remove_file(stage.path("vsock"));
    let (mut running, api) = listening(stage, monitor, "parent");
    api.configure(&guest.config);
    api.action("InstanceStart").done();
    running.wait_for(sign);
    api.pause();
    let files = json!({"snapshot_path": format!("{monitor}.state"), "mem_file_path": format!("{monitor}.memory")});
    api.put("/snapshot/create", files).done();
}

fn load(api: &Api, monitor: &str) {
    let memory = json!({"backend_type": "File", "backend_path": format!("{monitor}.memory")});
    let request = json!({"snapshot_path": format!("{monitor}.state"), "mem_backend": memory, "resume_vm": true});
    api.put("/snapshot/load", request).done();
}

fn restore_small(stage: &Stage, monitor: &str) -> f64 {
    let socket = stage.path(SOCKET);
    let _ = std::fs::remove_file(&socket);
    let mut command = Command::new(stage.path(monitor));
    command
        .args(["--api-sock", SOCKET])
        .current_dir(stage.folder());
    let watched = watch::after(MARK, &mut command, PATIENCE, |child| {
        watch::connect(&socket, child).inspect(|_| load(&Api::at(&socket), monitor));
        None
    });
    (watched
        .unwrap_or_else(|error| panic!("{monitor}: {error}"))
        .took)
        .as_secs_f64()
        * 1e3
}

fn restore_linux(stage: &Stage, monitor: &str) -> f64 {
    let vsock = stage.path("vsock");
    let _ = std::fs::remove_file(&vsock);
    let started = Instant::now();
    let (mut running, api) = listening(stage, monitor, "clone");
    load(&api, monitor);
    // A restored guest drops its connections, and under some monitors one that comes too soon as well.
    while let Some(mut stream) = watch::connect(&vsock, &mut running.child) {
        let mut answer = Vec::new();
        let asked = (stream.set_read_timeout(Some(PATIENCE)))
            .and_then(|()| {
                stream.write_all(format!("CONNECT {}\n", jumpjack_bench::PORT).as_bytes())
            })
            .and_then(|()| BufReader::new(&stream).read_until(END_MARK, &mut answer));
        if asked.is_ok() && answer.ends_with(&[END_MARK]) {
            return started.elapsed().as_secs_f64() * 1e3;
        }
        if started.elapsed() > PATIENCE {
            break;
        }
    }
    panic!(
        "the guest of {monitor} never answered: {}",
        running.outcome()
    );
}

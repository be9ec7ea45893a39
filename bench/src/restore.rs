//! Restoring a snapshot, from the start of the process to the guest's first answer.

use std::io::{BufRead, BufReader, Write};
use std::num::NonZeroUsize;
use std::process::Command;
use std::time::{Duration, Instant};

use jumpjack_bench::{END_MARK, MARK};
use jumpjack_rando::sample::Sample;
use jumpjack_tests::{Api, Guest, PATIENCE, Stage};
use serde_json::json;

use crate::host::{Clock, GUEST_PROGRAM, in_memory, with_guests};
use crate::monitors::{Monitors, listening};
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::{MEMORY_MIB, SOCKET};
use crate::watch;

/// As a share of the fastest peer's time.
const TARGET: f64 = 1.0;
/// What a guest has pending at its snapshot changes the time by a tenth.
const SNAPSHOTS: usize = 5;
/// For the work that Linux puts off until after its boot.
const SETTLING: Duration = Duration::from_secs(2);
/// Writes the mark to the serial port, counts down from 16, and starts again.
const MARKING: [u8; 18] = [
    0x66, 0xba, 0xf8, 0x03, 0xb0, MARK, 0xee, 0xb9, 16, 0, 0, 0, 0xff, 0xc9, 0x75, 0xfc, 0xeb, 0xf4,
];

/// Until the load has been answered, and until the guest has answered.
type Times = [Duration; 2];

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Timed restores of each of five snapshots
    #[arg(long, value_name = "N", default_value = "10")]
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
            let save = |name: &str| save(stage, name, &guest, "\x01", Duration::ZERO);
            report(&names, runs, save, |name| restore_small(stage, name))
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
            let save = |name: &str| save(stage, name, &guest, "listening=yes", SETTLING);
            report(&names, runs, save, |name| restore_linux(stage, name))
        })
}

fn report(
    names: &[String],
    runs: usize,
    save: impl Fn(&str),
    restore: impl Fn(&str) -> Times,
) -> bool {
    println!(
        "From process start, with {MEMORY_MIB} MiB in a file on a tmpfs, in ms: median (quartiles) of {runs} runs of each of {SNAPSHOTS} snapshots"
    );
    let mut times = vec![Vec::new(); names.len()];
    for _ in 0..SNAPSHOTS {
        names.iter().for_each(|name| save(name));
        let more = interleave(names, 1, runs, |name, _| restore(name));
        (times.iter_mut().zip(more)).for_each(|(times, more)| times.extend(more));
    }
    let spread = |times: &[Times], part: usize| {
        Spread::of(times.iter().map(|it| it[part].as_secs_f64() * 1e3))
    };
    for (name, times) in names.iter().zip(&times) {
        let (all, loaded) = (spread(times, 1), spread(times, 0).median);
        println!("  {name:<8}{all:.1}, of which {loaded:.1} until the API has answered");
    }
    let times: Vec<_> = times.iter().map(|times| spread(times, 1)).collect();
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

/// Each monitor takes a snapshot of its own, `wait` after the guest has printed `sign`.
fn save(stage: &Stage, monitor: &str, guest: &Guest, sign: &str, wait: Duration) {
    for name in [
        "vsock".into(),
        format!("{monitor}.state"),
        format!("{monitor}.memory"),
    ] {
        let _ = std::fs::remove_file(stage.path(&name));
    }
    let (mut running, api) = listening(stage, monitor, "parent", &[]);
    api.configure(&guest.config);
    api.action("InstanceStart").done();
    running.wait_for(sign);
    std::thread::sleep(wait);
    api.pause();
    let files = json!({"snapshot_path": format!("{monitor}.state"), "mem_file_path": format!("{monitor}.memory")});
    api.put("/snapshot/create", files).done();
}

fn load(api: &Api, monitor: &str) {
    let memory = json!({"backend_type": "File", "backend_path": format!("{monitor}.memory")});
    let request = json!({"snapshot_path": format!("{monitor}.state"), "mem_backend": memory, "resume_vm": true});
    api.put("/snapshot/load", request).done();
}

fn restore_small(stage: &Stage, monitor: &str) -> Times {
    let socket = stage.path(SOCKET);
    let _ = std::fs::remove_file(&socket);
    let mut command = Command::new(stage.path(monitor));
    command
        .args(["--api-sock", SOCKET])
        .current_dir(stage.folder());
    let (started, mut loaded) = (Instant::now(), Duration::ZERO);
    let watched = watch::after(MARK, &mut command, PATIENCE, |child| {
        watch::connect(&socket, child).inspect(|_| load(&Api::at(&socket), monitor));
        loaded = started.elapsed();
        None
    });
    [
        loaded,
        watched
            .unwrap_or_else(|error| panic!("{monitor}: {error}"))
            .took,
    ]
}

fn restore_linux(stage: &Stage, monitor: &str) -> Times {
    let vsock = stage.path("vsock");
    let _ = std::fs::remove_file(&vsock);
    let started = Instant::now();
    let (mut running, api) = listening(stage, monitor, "clone", &[]);
    load(&api, monitor);
    let loaded = started.elapsed();
    // A restored guest drops its connections, and under some monitors one that comes too soon as well.
    while let Some(mut stream) = watch::connect(&vsock, &mut running.child) {
        let mut answer = Vec::new();
        let asked = (stream.set_read_timeout(Some(PATIENCE)))
            .and_then(|()| {
                stream.write_all(format!("CONNECT {}\n", jumpjack_bench::PORT).as_bytes())
            })
            .and_then(|()| BufReader::new(&stream).read_until(END_MARK, &mut answer));
        if asked.is_ok() && answer.ends_with(&[END_MARK]) {
            return [loaded, started.elapsed()];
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

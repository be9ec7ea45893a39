//! Replicated functions: what replacing replicas costs. The function is a counter in Go, with `tolerate = 1`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_tests::{Client, Server, Stage, ledger_function};
use serde_json::{Value, json};

use crate::host::{Clock, with_guests};
use crate::rounds::{Spread, at_least, at_most, interleave};

const CALLERS: usize = 2;
const NEVER: f64 = 86_400.0;

#[derive(clap::Args)]
pub struct Options {
    /// Of each case of throughput, which lasts an epoch and has one replacement
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

pub fn run(options: &Options) -> bool {
    with_guests(Clock::Wall, ledger_function, |stage, host| {
        println!("\nThree replicas of a counter, {host}, with {CALLERS} callers that never pause:");
        let (cost, is_quick) = replacements(stage);
        let is_cheap = throughput(stage, 10.0 * cost, options.rounds);
        println!("\nms from a replica's start until it has joined, with no load:");
        let [small, large] = [1, 10].map(|megabytes| recovery(stage, megabytes));
        is_quick & is_cheap & at_least("10 MB, as a multiple of 1 MB", large / small, 1.0)
    })
}

/// With an empty state, and once all three have joined.
fn start(stage: &Stage, epoch: f64) -> Server<'_> {
    let _ = std::fs::remove_dir_all(stage.local("lasting"));
    let epoch = Duration::from_secs_f64(epoch).as_millis();
    stage.write(
        "serve.toml",
        format!(
            "kernel = 'kernel'\n[functions.f]\nimage = 'ledger'\ntolerate = 1\nepoch = '{epoch}ms'"
        ),
    );
    let mut server = Server::start(stage, "--config serve.toml");
    server.await_events("replica_joined", 3);
    server
}

/// When each answer came, while `meanwhile` ran.
fn under_load(server: &mut Server, meanwhile: impl FnOnce(&mut Server)) -> Vec<Instant> {
    let (is_done, address) = (AtomicBool::new(false), server.address.clone());
    let call = || {
        let (mut client, mut times) = (Client::to(&address), Vec::new());
        while !is_done.load(Relaxed) {
            assert!(client.invoke("f", &json!({"add": 1})).ok()["Count"].is_u64());
            times.push(Instant::now());
        }
        times
    };
    let mut times = thread::scope(|scope| {
        let callers = [(); CALLERS].map(|()| scope.spawn(call));
        meanwhile(server);
        is_done.store(true, Relaxed);
        callers.map(|it| it.join().expect("no call fails")).concat()
    });
    times.sort();
    times
}

fn field(lines: &[Value], name: &str) -> Vec<f64> {
    lines
        .iter()
        .map(|it| it[name].as_f64().expect("the log has it"))
        .collect()
}

/// One that is asked for by its metrics, since reading a long log would slow the server.
fn await_replacements(server: &Server, count: f64) {
    while server.metric("jumpjack_ended_sandboxes_total{function=\"f\",reason=\"epoch\"}") < count {
        thread::sleep(Duration::from_millis(500));
    }
}

/// Gives a replacement's cost in seconds, and whether a round is quick enough.
fn replacements(stage: &Stage) -> (f64, bool) {
    let (mut server, mut round) = (start(stage, 15.0), 0.0);
    under_load(&mut server, |server| {
        await_replacements(server, 1.0);
        round = crate::rounds::timed(|| await_replacements(server, 4.0));
    });
    let cost = Spread::of(field(&server.events("replica_joined")[3..], "recovery_ms"));
    println!("  ms for a replacement under that load: {cost:.0}");
    let is_in_time = server.events("epoch_too_short").is_empty();
    (
        cost.median / 1000.0,
        at_most("seconds for a round, with an epoch of 15", round, 60.0) && is_in_time,
    )
}

fn throughput(stage: &Stage, epoch: f64, rounds: usize) -> bool {
    // A quick host gets several epochs, so that a case is not too short to time.
    let time = Duration::from_secs_f64(epoch * (10.0 / epoch).ceil());
    let cases = interleave(&[NEVER, epoch], 0, rounds, |&own, _| {
        let (mut server, mut window) = (start(stage, own), Instant::now());
        let times = under_load(&mut server, |_| {
            // So that the window ends after a replacement, and not in one.
            thread::sleep(Duration::from_secs_f64(epoch / 5.0));
            window = Instant::now();
            thread::sleep(time);
        });
        let times: Vec<_> = times
            .into_iter()
            .filter(|it| (window..window + time).contains(it))
            .collect();
        let pause = times
            .windows(2)
            .map(|it| (it[1] - it[0]).as_secs_f64() * 1e3)
            .fold(0.0, f64::max);
        let checkpoint = field(&server.events("checkpoint"), "duration_ms")
            .into_iter()
            .fold(0.0, f64::max);
        [times.len() as f64 / time.as_secs_f64(), pause, checkpoint]
    });
    let [without, with] = [0, 1]
        .map(|case| [0, 1, 2].map(|figure| Spread::of(cases[case].iter().map(|it| it[figure]))));
    println!("\nWithout rotation, and with an epoch of {epoch:.1} s:");
    for (figure, name) in [
        "calls a second",
        "the longest pause in ms",
        "the longest checkpoint in ms",
    ]
    .iter()
    .enumerate()
    {
        println!("  {name}: {} and {}", without[figure], with[figure]);
    }
    at_least(
        "the share of throughput",
        with[0].median / without[0].median,
        0.92,
    ) & at_most(
        "ms that rotation adds to the longest pause",
        with[1].median - without[1].median,
        with[2].median.round(),
    )
}

/// In ms.
fn recovery(stage: &Stage, megabytes: u32) -> f64 {
    let mut server = start(stage, 8.0);
    server
        .client()
        .invoke("f", &json!({"do": "fill", "size": megabytes * 1_000_000}))
        .ok();
    await_replacements(&server, 5.0);
    let mut joined = server.events("replica_joined");
    joined.retain(|it| it["state_bytes"].as_u64() > Some(0));
    let (times, checkpoints) = (
        Spread::of(field(&joined, "recovery_ms")),
        Spread::of(field(&server.events("checkpoint"), "duration_ms")),
    );
    println!("  {megabytes:>2} MB: {times:.0}; a checkpoint {checkpoints:.0}");
    times.median
}

//! Replicated functions: what replacing replicas costs. The function is a counter in Go, with `tolerate = 1`.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_tests::{Client, Server, Stage, ledger_function};
use serde_json::{Value, json};

use crate::host::{Clock, with_guests};
use crate::rounds::{Spread, at_least, at_most, interleave, timed};

const CALLERS: usize = 2;
const NEVER: f64 = 86_400.0;
/// It leaves time for a replacement under load on the emulated host.
const SHORT_EPOCH: f64 = 15.0;

#[derive(clap::Args)]
pub struct Options {
    /// Of each case of throughput, which lasts an epoch and has one replacement; recovery gets three times as many
    #[arg(long, default_value_t = 5)]
    rounds: usize,
}

pub fn run(options: &Options) -> bool {
    with_guests(Clock::Wall, ledger_function, |stage, host| {
        println!("\nThree replicas of a counter, {host}, with {CALLERS} callers that never pause:");
        let (cost, is_quick) = replacements(stage, SHORT_EPOCH);
        let is_cheap = throughput(stage, 10.0 * cost, options.rounds);
        is_quick & is_cheap & recovery(stage, SHORT_EPOCH / 2.0, 3 * options.rounds)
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
fn replacements(stage: &Stage, epoch: f64) -> (f64, bool) {
    let (mut server, mut round) = (start(stage, epoch), 0.0);
    under_load(&mut server, |server| {
        await_replacements(server, 1.0);
        round = timed(|| await_replacements(server, 4.0));
    });
    let cost = Spread::of(field(&server.events("replica_joined")[3..], "recovery_ms"));
    println!("  ms for a replacement at an epoch of {epoch} s: {cost:.0}");
    let late = server.events("epoch_too_short").len() as f64;
    let is_quick = at_most("seconds for a round", round, 60.0)
        & at_most("replacements that missed their epoch", late, 0.0);
    (cost.median / 1000.0, is_quick)
}

fn throughput(stage: &Stage, epoch: f64, rounds: usize) -> bool {
    // A quick host gets several epochs, so that a case is not too short to time.
    let time = Duration::from_secs_f64(epoch * (5.0 / epoch).ceil());
    let cases = interleave(&[NEVER, epoch], 0, rounds, |&own, _| {
        let (mut server, mut window) = (start(stage, own), Instant::now());
        let mut times = under_load(&mut server, |_| {
            // So that the window has whole replacements.
            thread::sleep(Duration::from_secs_f64(epoch / 3.0));
            window = Instant::now();
            thread::sleep(time);
        });
        times.retain(|it| *it >= window);
        let (calls, joined) = (server.events("call"), server.events("replica_joined"));
        let longest_call = longest(field(&calls[calls.len() - times.len()..], "duration_ms"));
        assert!(server.events("replica_alarm").is_empty() && (joined.len() > 3) == (own != NEVER));
        times.retain(|it| *it < window + time);
        let rate = times.len() as f64 / time.as_secs_f64();
        [
            rate,
            100.0 * rate / quiet_rate(&times, window..window + time, &joined[3..]),
            longest(
                times
                    .windows(2)
                    .map(|it| (it[1] - it[0]).as_secs_f64() * 1e3),
            ),
            longest_call,
            longest(field(&server.events("checkpoint"), "duration_ms")),
        ]
    });
    println!("\nWithout rotation, and with an epoch of {epoch:.1} s:");
    let names = [
        "calls a second",
        "that, in % of the same run's rate outside replacements",
        "the longest ms between two answers",
        "the longest call in ms",
        "the longest checkpoint in ms",
    ];
    let [
        [rate, _, _, call, _],
        [rotating_rate, _, gap, _, checkpoint],
    ] = tabulate(names, &cases).map(|case| case.map(|it| it.median));
    at_least("the share of throughput", rotating_rate / rate, 0.92)
        & at_most(
            "the longest pause with rotation, less the longest call without",
            gap - call,
            checkpoint.round(),
        )
}

/// Answers a second while no successor is on its way. A machine's speed drifts less within a run than between two.
fn quiet_rate(times: &[Instant], window: Range<Instant>, joined: &[Value]) -> f64 {
    let (mut answers, mut time) = (times.len(), window.end - window.start);
    for (line, recovery) in joined.iter().zip(field(joined, "recovery_ms")) {
        let logged = humantime::parse_rfc3339(line["time"].as_str().expect("the log has it"));
        let age = logged.expect("it is a time").elapsed().expect("it is past");
        let end = Instant::now() - age;
        let [start, end] = [end - Duration::from_secs_f64(recovery / 1e3), end]
            .map(|it| it.clamp(window.start, window.end));
        answers -= times.iter().filter(|it| (start..end).contains(it)).count();
        time -= end - start;
    }
    answers as f64 / time.as_secs_f64()
}

fn longest(times: impl IntoIterator<Item = f64>) -> f64 {
    times.into_iter().fold(0.0, f64::max)
}

/// One server's state takes the two sizes in turn, so that a slow spell of the machine falls on both.
fn recovery(stage: &Stage, epoch: f64, rounds: usize) -> bool {
    const MEGABYTES: [u32; 2] = [1, 10];
    let (mut server, mut replaced) = (start(stage, epoch), 0.0);
    let cases = interleave(&MEGABYTES, 0, rounds, |megabytes, _| {
        let fill = json!({"do": "fill", "size": megabytes * 1_000_000});
        server.client().invoke("f", &fill).ok();
        // The first one's checkpoint brings the new file to the host, which is no part of a recovery.
        replaced += 2.0;
        await_replacements(&server, replaced);
        let joined = server
            .events("replica_joined")
            .pop()
            .expect("it has joined");
        let checkpoint = server.events("checkpoint").pop().expect("it has one");
        assert_eq!(
            joined["state_bytes"].as_u64().map(|it| it / 1_000_000),
            Some((*megabytes).into())
        );
        [
            &joined["recovery_ms"],
            &joined["restore_ms"],
            &checkpoint["duration_ms"],
        ]
        .map(|it| it.as_f64().expect("the log has it"))
    });
    println!(
        "\nms with no load, with {} MB of state and with {}:",
        MEGABYTES[0], MEGABYTES[1]
    );
    let names = [
        "a whole replacement",
        "of that, from being given the state until it has joined",
        "a checkpoint with no change",
    ];
    let [small, large] = tabulate(names, &cases);
    let growth = large[1].quartiles[0] - small[1].quartiles[1];
    at_least(
        "ms by which that part's lower quartile with more state exceeds its upper one with less",
        growth,
        0.0,
    )
}

/// Prints each figure for both cases.
fn tabulate<const N: usize>(names: [&str; N], cases: &[Vec<[f64; N]>]) -> [[Spread; N]; 2] {
    let spreads: [[_; N]; 2] = [0, 1].map(|case| {
        std::array::from_fn(|figure| Spread::of(cases[case].iter().map(|it| it[figure])))
    });
    for (figure, name) in names.iter().enumerate() {
        println!(
            "  {name}: {} and {}",
            spreads[0][figure], spreads[1][figure]
        );
    }
    spreads
}

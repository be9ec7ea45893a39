//! Replicated functions: what replacing replicas costs. The function is a counter in Go, with `tolerate = 1`.

use std::os::unix::process::CommandExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_tests::{Client, Server, Stage, ledger_function};
use rustix::process::{Signal, set_parent_process_death_signal, setsid};
use serde_json::{Value, json};

use crate::host::{Clock, with_guests};
use crate::rounds::{Spread, at_least, at_most, interleave, timed};

const CALLERS: usize = 2;
const NEVER: f64 = 86_400.0;
/// It leaves time for a replacement under load on the emulated host.
const SHORT_EPOCH: f64 = 15.0;
const AUTOGROUP: &str = "/proc/sys/kernel/sched_autogroup_enabled";

#[derive(clap::Args)]
pub struct Options {
    /// Of throughput, each of which lasts an epoch and has one replacement; recovery gets five times as many
    #[arg(long, default_value_t = 3)]
    rounds: usize,
}

pub fn run(options: &Options) -> bool {
    with_guests(Clock::Wall, ledger_function, |stage, host| {
        // Otherwise a successor would take its time from both servers, and its cost would not show.
        assert!(
            std::fs::read_to_string(AUTOGROUP).is_ok_and(|it| it.trim() == "1"),
            "two servers need equal shares of the processors: use a host where {AUTOGROUP} is 1"
        );
        println!("\nThree replicas of a counter, {host}, with {CALLERS} callers that never pause:");
        whole_round(stage)
            & throughput(stage, 10.0 * cost_side_by_side(stage), options.rounds)
            & recovery(stage, SHORT_EPOCH / 2.0, 5 * options.rounds)
    })
}

/// A server for each epoch, with an empty state. Returns once all replicas have joined.
fn start<const N: usize>(stage: &Stage, epochs: [f64; N]) -> [Server<'_>; N] {
    let _ = std::fs::remove_dir_all(stage.local("lasting"));
    let mut servers = std::array::from_fn(|index| {
        let epoch = Duration::from_secs_f64(epochs[index]).as_millis();
        stage.write(
            &format!("{index}.toml"),
            format!(
                "kernel = 'kernel'\n[functions.f]\nimage = 'ledger'\ntolerate = 1\nepoch = '{epoch}ms'"
            ),
        );
        let mut command = Server::command(stage, &format!("--config {index}.toml"));
        // Each session gets an equal share of the processors. Ctrl-C does not reach it, hence the signal.
        let detach =
            || Ok(setsid().and_then(|_| set_parent_process_death_signal(Some(Signal::TERM)))?);
        // SAFETY: These are plain system calls, which allocate nothing and take no lock.
        Server::spawn(stage, unsafe { command.pre_exec(detach) })
    });
    for server in &mut servers {
        server.await_events("replica_joined", 3);
    }
    servers
}

/// When each of the server's answers came, while `meanwhile` ran.
fn under_load(server: &Server, meanwhile: impl FnOnce()) -> Vec<Instant> {
    let (is_done, address) = (AtomicBool::new(false), &server.address);
    let call = || {
        let (mut client, mut times) = (Client::to(address), Vec::new());
        while !is_done.load(Relaxed) {
            assert!(client.invoke("f", &json!({"add": 1})).ok()["Count"].is_u64());
            times.push(Instant::now());
        }
        times
    };
    let mut times = thread::scope(|scope| {
        let callers = [(); CALLERS].map(|()| scope.spawn(call));
        meanwhile();
        is_done.store(true, Relaxed);
        callers.map(|it| it.join().expect("no call fails")).concat()
    });
    times.sort();
    times
}

fn both_under_load(servers: &[Server; 2], meanwhile: impl FnOnce()) -> [Vec<Instant>; 2] {
    let mut second = Vec::new();
    let first = under_load(&servers[0], || second = under_load(&servers[1], meanwhile));
    [first, second]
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

/// Prints what its replacements have taken, and gives the median in seconds.
fn cost(server: &mut Server, epoch: f64) -> f64 {
    let cost = Spread::of(field(&server.events("replica_joined")[3..], "recovery_ms"));
    println!("  ms for a replacement at an epoch of {epoch} s: {cost:.0}");
    cost.median / 1000.0
}

fn whole_round(stage: &Stage) -> bool {
    let ([mut server], mut round) = (start(stage, [SHORT_EPOCH]), 0.0);
    under_load(&server, || {
        await_replacements(&server, 1.0);
        round = timed(|| await_replacements(&server, 4.0));
    });
    cost(&mut server, SHORT_EPOCH);
    let late = server.events("epoch_too_short").len() as f64;
    at_most("seconds for a round", round, 60.0)
        & at_most("replacements that missed their epoch", late, 0.0)
}

/// A replacement's cost in seconds, in the conditions of [`throughput`].
fn cost_side_by_side(stage: &Stage) -> f64 {
    println!("\nBeside a server without rotation:");
    let epoch = 2.0 * SHORT_EPOCH;
    let mut servers = start(stage, [NEVER, epoch]);
    both_under_load(&servers, || await_replacements(&servers[1], 3.0));
    cost(&mut servers[1], epoch)
}

/// The two servers run at once, since a shared machine's speed drifts by more than rotation costs.
fn throughput(stage: &Stage, epoch: f64, rounds: usize) -> bool {
    // A quick host gets several epochs, so that a round is not too short to time.
    let time = Duration::from_secs_f64(epoch * (5.0 / epoch).ceil());
    let mut cases = [Vec::new(), Vec::new()];
    for _ in 0..rounds {
        let (mut servers, mut window) = (start(stage, [NEVER, epoch]), Instant::now());
        let times = both_under_load(&servers, || {
            // So that the window has whole replacements.
            thread::sleep(Duration::from_secs_f64(epoch / 3.0));
            window = Instant::now();
            thread::sleep(time);
        });
        for (case, (server, times)) in servers.iter_mut().zip(times).enumerate() {
            assert!(server.events("replica_alarm").is_empty());
            assert_eq!(server.events("replica_joined").len() > 3, case == 1);
            cases[case].push(figures(server, times, window, time));
        }
    }
    println!("\nSide by side, without rotation and with an epoch of {epoch:.1} s:");
    let names = [
        "calls a second",
        "the longest ms between two answers",
        "the longest call in ms",
        "the longest checkpoint in ms",
    ];
    let [[_, _, call, _], [_, gap, _, checkpoint]] =
        tabulate(names, &cases).map(|case| case.map(|it| it.median));
    let share = paired(&cases, |fixed, rotating| rotating[0] / fixed[0]);
    println!("  each round's share of throughput: {share:.3}");
    at_least("the share of throughput", share.median, 0.92)
        & at_most(
            "the longest pause with rotation, less the longest call without",
            gap - call,
            checkpoint.round(),
        )
}

/// Those that [`throughput`] names, for the `time` from `start`.
fn figures(
    server: &mut Server,
    mut times: Vec<Instant>,
    start: Instant,
    time: Duration,
) -> [f64; 4] {
    times.retain(|it| *it >= start);
    let calls = server.events("call");
    let longest_call = longest(field(&calls[calls.len() - times.len()..], "duration_ms"));
    times.retain(|it| *it < start + time);
    let gaps = times.windows(2).map(|it| it[1] - it[0]);
    [
        times.len() as f64 / time.as_secs_f64(),
        longest(gaps.map(|it| it.as_secs_f64() * 1e3)),
        longest_call,
        longest(field(&server.events("checkpoint"), "duration_ms")),
    ]
}

/// Compares the two cases round by round.
fn paired<T>(cases: &[Vec<T>], compare: impl Fn(&T, &T) -> f64) -> Spread {
    Spread::of((cases[0].iter().zip(&cases[1])).map(|(first, second)| compare(first, second)))
}

fn longest(times: impl IntoIterator<Item = f64>) -> f64 {
    times.into_iter().fold(0.0, f64::max)
}

/// One server's state takes the two sizes in turn, so that a slow spell of the machine falls on both.
fn recovery(stage: &Stage, epoch: f64, rounds: usize) -> bool {
    const MEGABYTES: [u32; 2] = [1, 10];
    let ([mut server], mut replaced) = (start(stage, [epoch]), 0.0);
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
    tabulate(names, &cases);
    let growth = paired(&cases, |small, large| large[1] - small[1]);
    println!("  what that part grows by in each round: {growth}");
    at_least("its lower quartile", growth.quartiles[0], 0.0)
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

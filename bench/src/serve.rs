//! The function server, with the Python example.

use std::collections::HashMap;
use std::fs;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use jumpjack_tests::{Client, Server, Stage, python_example};
use serde_json::{Value, json};

use crate::host::{Clock, Host, with_guests};
use crate::rounds::{Spread, interleave, verdict};
use crate::watch::cpu_time;

/// What FG-KASLR may add to a cold start's instructions, in percent.
const TARGET: f64 = 5.0;
const AT_ONCE: usize = 4;
const LOAD_TIME: Duration = Duration::from_secs(10);
/// Python specializes its code over its first calls.
const WARM_UPS: usize = 100;

#[derive(clap::Args)]
pub struct Options {
    /// Count the instructions of a cold start under kaslr and fgkaslr, on the emulated host
    #[arg(long)]
    instructions: bool,
    /// Measure the server's memory with this many functions deployed and none warm
    #[arg(long, value_name = "N", conflicts_with = "instructions")]
    deployed: Option<NonZeroUsize>,
    /// Cold starts [default: 100, or with --instructions 5 of each kind]
    #[arg(long, value_name = "N")]
    cold: Option<NonZeroUsize>,
    /// Warm calls
    #[arg(long, value_name = "N", default_value = "2000")]
    warm: NonZeroUsize,
}

pub fn run(options: &Options) -> bool {
    if let Some(count) = options.deployed {
        return crate::deployed::run(count.get());
    }
    let clock = if options.instructions {
        Clock::Instructions
    } else {
        Clock::Wall
    };
    let cold = |default| options.cold.map_or(default, NonZeroUsize::get);
    // An ext4 file, so that the emulated host has nothing to convert.
    let set_up = |stage: &Stage| {
        python_example(stage);
        let mut format = std::process::Command::new("/sbin/mke2fs");
        format.args("-q -t ext4 -b 4096 -O ^has_journal -d python python.ext4 300M".split(' '));
        jumpjack_tests::output_of(format.current_dir(stage.folder()));
    };
    with_guests(clock, set_up, |stage, host| {
        if options.instructions {
            return instructions(stage, host, cold(5));
        }
        println!("\nThe Python example, {host}, with 1 vCPU and 256 MiB:");
        cold_starts(stage, cold(100));
        warm_calls(stage, options.warm.get());
        load(stage);
        true
    })
}

fn start<'a>(stage: &'a Stage, flags: &str) -> Server<'a> {
    Server::start(
        stage,
        &format!("--kernel microvm --function f=python.ext4 {flags}"),
    )
}

/// The request's id, and the ms until its whole answer has come.
fn call(client: &mut Client) -> (String, f64) {
    let began = Instant::now();
    let answer = client.invoke("f", &json!({"name": "bench"}));
    let took = began.elapsed().as_secs_f64() * 1e3;
    (
        answer.ok()["request"]
            .as_str()
            .expect("the handler has answered")
            .into(),
        took,
    )
}

fn show(label: &str, mut times: Vec<f64>) {
    times.sort_by(f64::total_cmp);
    let [median, high] = [50, 99].map(|percent| times[(times.len() * percent).div_ceil(100) - 1]);
    println!(
        "  {label:<26}{median:>9.2} ms, 99th percentile {high:.2}, of {}",
        times.len()
    );
}

/// Calls once the last sandbox is gone, so that its end is not measured.
fn cold_call(server: &mut Server) -> f64 {
    let booted = server.events("sandbox_ready").len();
    server.await_events("sandbox_ended", booted);
    let (_, took) = call(&mut server.client());
    server.await_events("sandbox_ready", booted + 1);
    took
}

fn cold_starts(stage: &Stage, count: usize) {
    let mut server = start(stage, "--warm 0 --max-calls 1");
    println!(
        "  {:<26}{:>9}",
        "jailed",
        server.events("listening")[0]["jailed"].to_string()
    );
    show(
        "a cold call",
        (0..count).map(|_| cold_call(&mut server)).collect(),
    );
    server.stop();
}

fn warm_calls(stage: &Stage, count: usize) {
    let mut server = start(stage, "--concurrency 1 --max-age 1day");
    let mut client = server.client();
    let calls: Vec<_> = (0..WARM_UPS + count).map(|_| call(&mut client)).collect();
    // Back to back, each call also waits while the runtime gets ready for it.
    let rest = Duration::from_secs_f64(Spread::of(calls.iter().map(|it| it.1)).median / 1e3);
    let rested = (0..count.div_ceil(4)).map(|_| {
        std::thread::sleep(rest);
        call(&mut client)
    });
    let rested: Vec<_> = rested.collect();
    let dry_runs = (0..count.div_ceil(4)).map(|_| {
        let began = Instant::now();
        client
            .request(
                &Client::route("f"),
                "X-Amz-Invocation-Type: DryRun\r\n",
                b"{}",
            )
            .done();
        began.elapsed().as_secs_f64() * 1e3
    });
    let dry_runs = dry_runs.collect();
    server.stop();
    let in_runtime = |it: &Value| {
        Some((
            it["request"].as_str()?.to_owned(),
            it["runtime_ms"].as_f64()?,
        ))
    };
    let runtime: HashMap<_, _> = server
        .events("call")
        .iter()
        .filter_map(in_runtime)
        .collect();
    for (label, calls) in [
        ("a warm call", &calls[WARM_UPS..]),
        ("one to an idle sandbox", &rested),
    ] {
        show(label, calls.iter().map(|it| it.1).collect());
        show(
            "  of which ours",
            calls.iter().map(|(id, took)| took - runtime[id]).collect(),
        );
        let share = Spread::of(
            calls
                .iter()
                .map(|(id, took)| 100.0 * (1.0 - runtime[id] / took)),
        );
        println!("  {:<26}{:>9.0} %", "  as a share", share.median);
    }
    show("floor: a dry run", dry_runs);
}

fn load(stage: &Stage) {
    let mut server = start(stage, &format!("--warm {AT_ONCE}"));
    let sizes = server.events("sandbox_ready").into_iter().map(|sandbox| {
        let memory =
            fs::read_to_string(format!("/proc/{}/smaps_rollup", sandbox["pid"])).expect("it runs");
        let kib = memory.lines().find_map(|line| {
            line.strip_prefix("Pss:")?
                .trim()
                .strip_suffix(" kB")?
                .parse::<f64>()
                .ok()
        });
        kib.expect("Linux gives it") / 1024.0
    });
    println!(
        "  {:<26}{:>9.1} MiB",
        "an idle sandbox",
        Spread::of(sizes).median
    );

    let mut clients = [(); AT_ONCE].map(|()| server.client());
    let mut rate = || {
        let began = Instant::now();
        let keep_calling = |client: &mut Client| {
            std::iter::repeat_with(|| call(client))
                .take_while(|_| began.elapsed() < LOAD_TIME)
                .count()
        };
        let calls: usize = std::thread::scope(|scope| {
            let threads = clients
                .each_mut()
                .map(|client| scope.spawn(move || keep_calling(client)));
            threads
                .into_iter()
                .map(|thread| thread.join().expect("no call fails"))
                .sum()
        });
        calls as f64 / LOAD_TIME.as_secs_f64()
    };
    rate();
    println!(
        "  {:<26}{:>9.0} a second",
        format!("calls, {AT_ONCE} at once"),
        rate()
    );
    server.stop();
}

fn instructions(stage: &Stage, host: Host, count: usize) -> bool {
    let modes = ["kaslr", "fgkaslr"];
    let servers = modes.map(|mode| {
        std::cell::RefCell::new(start(
            stage,
            &format!("--warm 0 --idle-timeout 1 --randomization {mode}"),
        ))
    });
    let millions = interleave(&servers, 1, count, |server, _| {
        let server = &mut *server.borrow_mut();
        cold_call(server);
        let ready = server.events("sandbox_ready");
        let pid = ready[ready.len() - 1]["pid"]
            .as_i64()
            .and_then(|it| it.try_into().ok());
        let used = cpu_time(pid.expect("it is logged"));
        server.await_events("sandbox_ended", ready.len());
        used.as_secs_f64() * 1e3
    });
    println!(
        "\nA cold call of the Python example, {host}. Monitor and guest, in millions: median (quartiles) of {count}"
    );
    let millions: Vec<_> = millions.into_iter().map(Spread::of).collect();
    modes
        .iter()
        .zip(&millions)
        .for_each(|(mode, count)| println!("  {mode:<10}{count:.1}"));
    let added = 100.0 * (millions[1].median / millions[0].median - 1.0);
    println!(
        "  fgkaslr adds {added:.1}%{}",
        verdict(TARGET, added <= TARGET)
    );
    added <= TARGET
}

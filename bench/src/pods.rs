//! What a container in a microVM costs under containerd, beside `jumpjack run` and runc.

use std::fs;
use std::io::Read;
use std::num::NonZeroUsize;
use std::process::Stdio;
use std::time::Duration;

use jumpjack_tests::containerd::{Containerd, IMAGE, Node, RUN};
use jumpjack_tests::{Stage, status_field};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use crate::host::{Clock, Host, with_guests};
use crate::rounds::{Spread, at_most, interleave};

const TIMES_RUN: f64 = 1.5;
const POD_MIB: f64 = 64.0;
const SHIM_MIB: f64 = 10.0;
/// By the clock that counts instructions: far beyond a first start.
const HANG: Timespec = Timespec {
    tv_sec: 5,
    tv_nsec: 0,
};
const IDLE_PODS: u32 = 4;
/// Ours, and that of containerd's namespace. Between them they have every process that takes part.
const CGROUPS: [&str; 2] = ["/sys/fs/cgroup/bench", "/sys/fs/cgroup/default"];

#[derive(clap::Args)]
pub struct Options {
    /// Starts of each case
    #[arg(long, value_name = "N", default_value = "5")]
    boots: NonZeroUsize,
}

/// Returns whether the targets are met.
pub fn run(options: &Options) -> bool {
    with_guests(
        Clock::Instructions,
        |stage| Containerd::One.set_up(stage),
        |stage: &Stage, host| {
            fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "always")
                .expect("it is the emulated host's");
            let mut node = Node::start(stage, "default");
            node.run(&format!(
                "mkdir {0} {1}; echo {2} >{0}/cgroup.procs",
                CGROUPS[0],
                CGROUPS[1],
                std::process::id()
            ));
            node.restart();
            count_starts(&node, host, options.boots.get()) & weigh_pods(&node, host)
        },
    )
}

fn count_starts(node: &Node, host: Host, boots: usize) -> bool {
    let cases = [
        (
            "jumpjack run",
            "jumpjack run --rootfs image.tar --".to_owned(),
        ),
        ("ctr run, with jumpjack", format!("{RUN} --rm {IMAGE} c")),
        ("ctr run, with runc", format!("ctr run --rm {IMAGE} c")),
    ];
    let counts = interleave(&cases, 1, boots, |(_, command), _| {
        let before = millions_so_far();
        let mut command = node.command(&format!("exec {command} echo ."));
        let mut child = (command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn())
            .expect("the shell starts");
        let output = child.stdout.as_mut().expect("it is piped");
        let mut polled = [PollFd::new(&*output, PollFlags::IN)];
        assert_eq!(
            poll(&mut polled, Some(&HANG)),
            Ok(1),
            "{command:?} hangs; see \"If it freezes\" in docs/emulated-host.md"
        );
        output.read_exact(&mut [0]).expect("the container prints");
        let after = millions_so_far();
        crate::watch::await_exit(&child);
        assert!(
            child
                .try_wait()
                .is_ok_and(|it| it.is_some_and(|it| it.success())),
            "{command:?} has failed, or hangs"
        );
        node.await_nothing_left();
        let [others, inside] = [0, 1].map(|it| after[it] - before[it]);
        [others + inside, inside]
    });
    println!(
        "Millions of instructions in all processes up to the first output, {host}: median (quartiles) of {boots}"
    );
    let spreads: Vec<_> = counts
        .iter()
        .map(|it| Spread::of(it.iter().map(|it| it[0])))
        .collect();
    for (((label, _), spread), counts) in cases.iter().zip(&spreads).zip(&counts) {
        let inside = Spread::of(counts.iter().map(|it| it[1])).median;
        println!("  {label:<28}{spread}, of which {inside:.1} in a container's cgroup");
    }
    at_most(
        "ctr run over jumpjack run",
        spreads[1].median / spreads[0].median,
        TIMES_RUN,
    )
}

/// A microsecond of this host's is a thousand instructions.
fn millions_so_far() -> [f64; 2] {
    let microseconds = |cgroup| number_after(&format!("{cgroup}/cpu.stat"), "usage_usec");
    CGROUPS.map(|it| microseconds(it) / 1e3)
}

fn number_after(file: &str, name: &str) -> f64 {
    let text = fs::read_to_string(file).expect("Linux has it");
    let number = text.split_whitespace().skip_while(|&it| it != name).nth(1);
    number
        .and_then(|it| it.parse().ok())
        .expect("Linux writes it")
}

/// The first pod is not counted, since it brings the programs into memory for all.
fn weigh_pods(node: &Node, host: Host) -> bool {
    let start = |number| {
        node.run(&format!("{RUN} --detach --null-io {IMAGE} idle{number}"));
    };
    let available = || {
        std::thread::sleep(Duration::from_secs(5));
        // Else pages on each processor's own list would count as taken.
        fs::write("/proc/sys/vm/compact_memory", "1").expect("it is the emulated host's");
        number_after("/proc/meminfo", "MemAvailable:") / 1024.0
    };
    start(0);
    let before = available();
    (1..=IDLE_PODS).for_each(start);
    let added = (before - available()) / f64::from(IDLE_PODS);
    let monitor = node.task("idle1").expect("it runs").0;
    let shim = status_field(monitor, "PPid")
        .parse::<u32>()
        .expect("it is a number");
    let resident = number_after(&format!("/proc/{shim}/status"), "VmRSS:") / 1024.0;
    println!("\nMiB, {host}, with a guest of 512 MiB");
    at_most(
        &format!("Taken from the host by each of {IDLE_PODS} idle pods"),
        added,
        POD_MIB,
    ) & at_most(
        "Resident in a shim, with its shared code",
        resident,
        SHIM_MIB,
    )
}

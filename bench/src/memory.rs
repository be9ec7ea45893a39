//! The monitor's own memory, once its guest has used every device.

use std::time::Duration;

use clap::ValueEnum;
use jumpjack_bench::{Flow, Order};
use jumpjack_tests::{Stage, Transport};

use crate::host::{Clock, Host, with_guests};
use crate::monitors::Monitors;
use crate::resident::{self, Resident};
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::MEMORY_MIB;
use crate::workload::{Setup, Workload};

const TARGET_MIB: f64 = 3.5;
const BOOTS: usize = 3;
/// Long enough for every queue and buffer to fill, even on the emulated host.
const TRANSFER: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Measure only this
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// The monitor's own memory, guest RAM aside
    Own,
    /// What huge pages add to an idle guest's resident memory
    HugePages,
}

/// Returns whether the target is met.
pub fn run(options: &Options) -> bool {
    let has = |part| options.only.is_none_or(|only| only == part);
    let set_up = |stage: &Stage| {
        options.monitors.put_on(stage);
        if has(Part::HugePages) {
            crate::prepare_debian(stage);
        }
    };
    with_guests(Clock::Wall, set_up, |stage, host| {
        let is_met = !has(Part::Own) || measure(stage, host, &options.monitors.names());
        if has(Part::HugePages) {
            crate::huge_pages::measure(stage, host);
        }
        is_met
    })
}

fn measure(stage: &Stage, host: Host, names: &[String]) -> bool {
    println!(
        "\nThe monitor's own resident memory, {host}, in MiB: median (quartiles) of {BOOTS} boots"
    );
    println!(
        "1 vCPU, {MEMORY_MIB} MiB, the microvm kernel; it has used a drive, a TAP, vsock and MMDS"
    );
    let mut numbers = 0..;
    let results = interleave(names, 0, BOOTS, |name, _| {
        after_work(stage, name, numbers.next().expect("there are few boots"))
    });
    let mut is_met = true;
    for (index, (name, boots)) in names.iter().zip(results).enumerate() {
        let total = Spread::of(boots.iter().map(|(_, own)| own.total_mib));
        let anonymous = Spread::of(boots.iter().map(|(_, own)| own.anonymous_mib)).median;
        let mode = &boots[0].0;
        let mut line = format!("  {name:<8}{total:.2}, of which {anonymous:.2} anonymous; {mode}");
        if index == 0 {
            // The target is for the load that takes the most memory.
            is_met = total.median <= TARGET_MIB && mode == "fgkaslr";
            line += &verdict(TARGET_MIB, is_met);
        }
        println!("{line}");
    }
    is_met
}

/// Returns the mode of randomization, and the memory.
fn after_work(stage: &Stage, monitor: &str, number: u8) -> (String, Resident) {
    let mut guest = Workload::boot(stage, monitor, number, Setup::Full, Transport::Mmio);
    for &flow in Flow::value_variants() {
        guest.carry_out(Order {
            flow,
            duration: TRANSFER,
        });
    }
    // Another monitor has no such route.
    let answer = guest.api.get("/randomization").json();
    let mode = answer["mode"].as_str().unwrap_or("not randomized");
    let own = resident::beside_guest_ram(guest.running.child.id(), MEMORY_MIB << 20);
    (
        mode.to_owned(),
        own.expect("the monitor's memory can be read"),
    )
}

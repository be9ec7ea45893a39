//! Block, net and vsock throughput, against the peer's.

use std::num::{NonZeroU8, NonZeroU32, NonZeroUsize};
use std::time::Duration;

use clap::ValueEnum;
use jumpjack_bench::{Flow, Order};
use jumpjack_tests::{Stage, Transport};

use crate::host::{Clock, Host, with_guests_on};
use crate::monitors::{Monitors, OURS};
use crate::rounds::{Spread, interleave, verdict};
use crate::workload::{Setup, Workload};

/// The least share of the fastest peer's throughput.
const TARGET: f64 = 1.0;
/// The least share of a plain file's throughput, for reads through NBD.
const NBD_TARGET: f64 = 0.5;
const WARM_UPS: usize = 1;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Guests to boot on each monitor, one after another; one boot differs from the next by some percent
    #[arg(long, value_name = "N", default_value = "3")]
    boots: NonZeroU8,
    /// Transfers of each case in each guest
    #[arg(long, value_name = "N", default_value = "3")]
    rounds: NonZeroUsize,
    /// The length of a transfer [default: 500, or 10 where the clock counts instructions]
    #[arg(long, value_name = "N")]
    milliseconds: Option<NonZeroU32>,
    /// The emulated host's clock, where this host cannot boot Linux
    #[arg(long, default_value = "wall")]
    clock: Clock,
    /// The emulated host's processors
    #[arg(long, value_name = "N", default_value = "1", conflicts_with = "clock")]
    cpus: u8,
    /// Compare reads of a drive on qemu-nbd with those of a plain file, and measure nothing else
    #[arg(long, conflicts_with = "cases")]
    nbd: bool,
    /// Put the devices on PCI
    #[arg(long)]
    pci: bool,
    /// What to measure, as the guest sees it [default: all]
    #[arg(value_name = "CASE")]
    cases: Vec<Flow>,
}

/// Returns whether every target is met.
pub fn run(options: &Options) -> bool {
    with_guests_on(
        options.cpus,
        options.clock,
        |stage| options.monitors.put_on(stage),
        |stage, host| options.measure(stage, host),
    )
}

impl Options {
    fn measure(&self, stage: &Stage, host: Host) -> bool {
        let usual = if host == Host::Emulated(Clock::Instructions) {
            10
        } else {
            500
        };
        let milliseconds = self.milliseconds.map_or(usual, u32::from);
        let duration = Duration::from_millis(milliseconds.into());
        let (monitors, rounds) = (self.monitors.names(), self.rounds.get());
        let (contenders, target): (Vec<_>, _) = match self.nbd {
            true => (
                vec![("nbd", OURS, Setup::Nbd), ("file", OURS, Setup::Plain)],
                NBD_TARGET,
            ),
            false => (
                monitors
                    .iter()
                    .map(|name| (&**name, &**name, Setup::Plain))
                    .collect(),
                TARGET,
            ),
        };
        let names: Vec<_> = contenders.iter().map(|it| it.0).collect();
        println!(
            "\nThroughput, {host}, in MB/s: median (quartiles) of {rounds} rounds of {milliseconds} ms in each of {} boots",
            self.boots
        );
        let transport = if self.pci {
            Transport::Pci
        } else {
            Transport::Mmio
        };
        println!(
            "1 vCPU, 256 MiB, the microvm kernel unrandomized, {}",
            format!("{transport:?}").to_uppercase()
        );

        let is_chosen = |flow: &Flow| match self.nbd {
            true => *flow == Flow::BlockRead,
            false => self.cases.is_empty() || self.cases.contains(flow),
        };
        let flows: Vec<_> = Flow::value_variants()
            .iter()
            .copied()
            .filter(is_chosen)
            .collect();
        let (mut results, mut numbers) = (vec![Vec::new(); flows.len()], 0..=u8::MAX);
        for _ in 0..self.boots.get() {
            let mut guests: Vec<_> = (contenders.iter())
                .map(|&(_, monitor, setup)| {
                    let number = numbers
                        .next()
                        .expect("at most 256 guests have a network each");
                    Workload::boot(stage, monitor, number, setup, transport)
                })
                .collect();
            let more = interleave(&flows, WARM_UPS, rounds, |&flow, round| {
                // Neither monitor is always the one that follows another kind of work.
                let mut rates = vec![0.0; guests.len()];
                for turn in round..round + guests.len() {
                    let index = turn % guests.len();
                    rates[index] = guests[index].carry_out(Order { flow, duration });
                }
                rates
            });
            (results.iter_mut().zip(more)).for_each(|(results, more)| results.extend(more));
        }

        let columns: String = names.iter().map(|name| format!("{name:<26}")).collect();
        let last = if names.len() > 1 {
            format!("{} / the fastest other", names[0])
        } else {
            String::new()
        };
        println!("{}", format!("{:<18}{columns}{last}", "").trim_end());
        let mut all_met = true;
        for (flow, rounds) in flows.iter().zip(&results) {
            all_met &= report(*flow, rounds, target);
        }
        all_met
    }
}

/// Prints one case, whose every round has a rate for each monitor. Returns whether it is on target.
fn report(flow: Flow, rounds: &[Vec<f64>], target: f64) -> bool {
    let name = flow.to_possible_value().expect("none is hidden");
    let mut line = format!("  {:<14}", name.get_name());
    for monitor in 0..rounds[0].len() {
        let rate = Spread::of(rounds.iter().map(|rates| rates[monitor]));
        line += &format!("{:<26}", format!("{rate:.0}"));
    }
    let mut is_met = true;
    if rounds[0].len() > 1 {
        let median = |monitor: usize| Spread::of(rounds.iter().map(|rates| rates[monitor])).median;
        let fastest =
            (1..rounds[0].len()).max_by(|&one, &other| median(one).total_cmp(&median(other)));
        let fastest = fastest.expect("there is another");
        // Within a round, where the two met the same conditions.
        let share = Spread::of(rounds.iter().map(|rates| rates[0] / rates[fastest]));
        is_met = share.median >= target;
        line += &format!("{share:.2}{}", verdict(target, is_met));
    }
    println!("{}", line.trim_end());
    is_met
}

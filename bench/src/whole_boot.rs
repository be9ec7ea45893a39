//! A whole boot and exit: the instructions of the monitor, the host and the guest together.

use std::collections::BTreeSet;
use std::io::Cursor;
use std::num::NonZeroUsize;
use std::process::Command;

use jumpjack_tests::{Running, Stage};
use serde_json::{Value, json};
use zerocopy::IntoBytes;

use crate::exits::{Exits, Tracer};
use crate::host::{Clock, Host, with_guests};
use crate::monitors::{Monitors, OURS};
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::MEMORY_MIB;
use crate::watch::{await_exit, cpu_time};

const TARGET_MILLIONS: f64 = 80.0;
/// As a share of the best peer's instructions.
const TARGET_SHARE: f64 = 1.15;

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    monitors: Monitors,
    /// Boots of each case
    #[arg(long, value_name = "N", default_value = "5")]
    boots: NonZeroUsize,
}

struct Case {
    label: String,
    program: String,
    config: Value,
}

/// Returns whether the targets are met.
pub fn run(options: &Options) -> bool {
    let set_up = |stage: &Stage| {
        options.monitors.put_on(stage);
        stage.write("initrd", rebooting_initrd());
    };
    with_guests(Clock::Instructions, set_up, |stage, host| {
        options.measure(stage, host)
    })
}

impl Options {
    fn measure(&self, stage: &Stage, host: Host) -> bool {
        // Every monitor then has huge pages, so that none is counted for faults that a setting avoids.
        std::fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "always")
            .expect("it is the emulated host's");
        stage.blank_disk("disk", 1);
        let ours = ["fgkaslr", "kaslr"].map(|mode| {
            let mut config = config();
            config["boot-source"]["randomization"] = mode.into();
            (mode.to_owned(), OURS.to_owned(), config)
        });
        let peers =
            (self.monitors.names().into_iter().skip(1)).map(|name| (name.clone(), name, config()));
        let case = |(label, program, config)| Case {
            label,
            program,
            config,
        };
        let mut cases: Vec<_> = ours.into_iter().chain(peers).map(case).collect();

        println!(
            "\nA whole boot and exit of the microvm kernel, {host}, with 1 vCPU and {MEMORY_MIB} MiB"
        );
        let tracer = Tracer::mount();
        println!("\nWith no device");
        let (millions, best_peer) = self.compare(stage, &cases, &tracer);
        let mut all_met = millions <= TARGET_MILLIONS;
        println!(
            "  fgkaslr takes {millions:.1} million{}",
            verdict(TARGET_MILLIONS, all_met)
        );
        if let Some(share) = best_peer.map(|best| millions / best) {
            println!(
                "  That is {share:.2} of the best peer's{}",
                verdict(TARGET_SHARE, share <= TARGET_SHARE)
            );
            all_met &= share <= TARGET_SHARE;
        }

        println!("\nWith a drive, a network interface and vsock");
        for Case { config, .. } in &mut cases {
            config["drives"] =
                json!([{"drive_id": "a", "path_on_host": "disk", "is_root_device": false}]);
            config["network-interfaces"] = json!([{"iface_id": "a", "host_dev_name": "tap0"}]);
            config["vsock"] = json!({"guest_cid": 3, "uds_path": "vsock"});
        }
        self.compare(stage, &cases, &tracer);
        all_met
    }

    /// Prints a column for each case. Returns the millions of the first, and the fewest of a peer.
    fn compare(&self, stage: &Stage, cases: &[Case], tracer: &Tracer) -> (f64, Option<f64>) {
        let counts = interleave(cases, 1, self.boots.get(), |case, _| boot(stage, case));
        let millions: Vec<f64> = counts.into_iter().map(|it| Spread::of(it).median).collect();
        // Tracing costs instructions, so it has boots of its own.
        let exits: Vec<Exits> = (cases
            .iter()
            .map(|case| tracer.during(|| _ = boot(stage, case))))
        .collect();
        let row = |label: &str, cell: &dyn Fn(usize) -> String| {
            let cells: String = (0..cases.len())
                .map(|it| format!("{:>10}", cell(it)))
                .collect();
            println!("  {label:<28}{cells}");
        };
        row("", &|case| cases[case].label.clone());
        row("Instructions, in millions", &|case| {
            format!("{:.1}", millions[case])
        });
        row("Halted, in ms", &|case| {
            format!("{:.1}", exits[case].halted.as_secs_f64() * 1e3)
        });
        row("Exits", &|case| {
            exits[case].by_kind.values().sum::<usize>().to_string()
        });
        row("  that reach the monitor", &|case| {
            exits[case].to_monitor.to_string()
        });
        for kind in exits
            .iter()
            .flat_map(|it| it.by_kind.keys())
            .collect::<BTreeSet<_>>()
        {
            row(&format!("  {kind}"), &|case| {
                exits[case].by_kind.get(kind).unwrap_or(&0).to_string()
            });
        }
        let peers = cases
            .iter()
            .zip(&millions)
            .filter(|(case, _)| case.program != OURS);
        (
            millions[0],
            peers.map(|(_, &count)| count).min_by(f64::total_cmp),
        )
    }
}

/// Each monitor has its own default command line.
pub fn config() -> Value {
    json!({
        "boot-source": {"kernel_image_path": "microvm", "initrd_path": "initrd"},
        "drives": [],
        "machine-config": {"vcpu_count": 1, "mem_size_mib": MEMORY_MIB},
    })
}

/// Returns the millions of instructions.
fn boot(stage: &Stage, case: &Case) -> f64 {
    let _ = std::fs::remove_file(stage.path("vsock"));
    stage.write("config.json", case.config.to_string());
    let mut command = Command::new(stage.path(&case.program));
    command.args(["--no-api", "--config-file", "config.json"]);
    let mut running = Running::spawn(stage, "", &mut command);
    // Polling for its end would take turns from it, and reaping it would lose its clock.
    await_exit(&running.child);
    let (used, outcome) = (cpu_time(running.child.id()), running.outcome());
    assert_eq!(
        outcome.status,
        Some(0),
        "{} did not reboot: {outcome}",
        case.label
    );
    used.as_secs_f64() * 1e3
}

pub fn rebooting_initrd() -> Vec<u8> {
    let init = (
        cpio::NewcBuilder::new("init").mode(0o100_755),
        Cursor::new(rebooting_init()),
    );
    cpio::write_cpio([init].into_iter(), Vec::new()).expect("it is in memory")
}

/// A program of one system call, so that the boot is all that is counted.
fn rebooting_init() -> Vec<u8> {
    const BASE: u64 = 0x40_0000;
    const HEADERS: u64 = 64 + 56;
    // mov to eax, edi, esi and edx, and then `syscall`.
    let arguments = [
        (0xb8, 169),
        (0xbf, 0xfee1_dead),
        (0xbe, 672_274_793),
        (0xba, 0x0123_4567_u32),
    ];
    let moves = arguments.map(|(opcode, value)| [&[opcode], value.as_bytes()].concat());
    let code = [moves.concat(), vec![0x0f, 0x05]].concat();
    let size = HEADERS + code.len() as u64;
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [2_u16, 62, 1, 0].as_bytes(),
        [BASE + HEADERS, 64, 0].as_bytes(),
        [0_u16, 0, 64, 56, 1, 64, 0, 0].as_bytes(),
        [1 | 5 << 32, 0, BASE, BASE, size, size, 4096].as_bytes(),
        &code,
    ]
    .concat()
}

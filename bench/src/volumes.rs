//! Guarded volumes beside qemu-nbd on a plain file, by fio through NBD.

use std::hint::black_box;
use std::thread;
use std::time::Duration;

use jumpjack_tests::volume::{BackupHost, attach, await_status, volume};
use jumpjack_tests::{NbdServer, Stage, shell, status_field};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use serde_json::Value;

use crate::rounds::{Spread, at_least, at_most, interleave, timed};

/// With fio's flags, and the least share of qemu-nbd's throughput.
const JOBS: [(&str, &str, f64); 5] = [
    ("sequential writes", "--rw=write --bs=1m --iodepth=8", 0.8),
    ("sequential reads", "--rw=read --bs=1m --iodepth=8", 0.8),
    ("random writes", "--rw=randwrite --bs=4k --iodepth=16", 0.8),
    ("random reads", "--rw=randread --bs=4k --iodepth=16", 0.8),
    (
        "a flush after every fourth write",
        "--rw=randwrite --bs=4k --fsync=4",
        0.5,
    ),
];

#[derive(clap::Args)]
pub struct Options {
    /// Of each timed case
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// How long fio runs in each
    #[arg(long, default_value_t = 3)]
    seconds: u32,
    /// The size of the second volume that crashes, which needs four times that in $TMPDIR
    #[arg(long, value_name = "N", default_value_t = 10)]
    large_gib: u32,
    /// Measure only this
    #[arg(long)]
    only: Option<Part>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Throughput,
    Memory,
    Crash,
}

pub fn run(options: &Options) -> bool {
    println!(
        "Times are native. A backup shares the cores and the disk, and is reached over the loopback."
    );
    let is_wanted = |part| options.only.is_none_or(|it| it == part);
    let mut results = vec![!is_wanted(Part::Throughput) || throughput(options)];
    for has_backup in [false, true] {
        let label = if has_backup {
            "one backup"
        } else {
            "no backup"
        };
        if is_wanted(Part::Memory) {
            println!("\nPeak resident MiB for a volume of 1 TiB, with {label}:");
            results.push(with_volume(1024, has_backup, memory));
        }
        for gib in [1, options.large_gib]
            .into_iter()
            .filter(|_| is_wanted(Part::Crash))
        {
            println!(
                "\nSeconds from a kill to the first read, for {gib} GiB that are all written, with {label}:"
            );
            results.push(with_volume(gib, has_backup, |stage, _| {
                crash(stage, gib, options.rounds)
            }));
        }
    }
    results.iter().all(|&is_met| is_met)
}

/// `work` also gets the backup's process id.
fn with_volume<T>(gib: u32, has_backup: bool, work: impl FnOnce(&Stage, Option<u32>) -> T) -> T {
    Stage::here(|stage| {
        let host = has_backup.then(|| BackupHost::new("backup"));
        let flag: String = host
            .iter()
            .map(|it| format!("--backup {}", it.address))
            .collect();
        volume(
            stage,
            &format!("create db --raw --size {gib}G --data data {flag}"),
        );
        let backup = host.as_ref().map(|it| it.start(stage));
        work(stage, backup.as_ref().map(|it| it.child.id()))
    })
}

fn fio_command(uri: &str, flags: &str) -> String {
    format!(
        "fio --name=job --ioengine=nbd --uri='{uri}' --output-format=json --output=fio.json {flags}"
    )
}

/// In MiB a second.
fn fio(stage: &Stage, uri: &str, flags: &str) -> f64 {
    let text = shell(
        stage,
        &format!(
            "{} >&2; sed -n '/^{{/,$p' fio.json",
            fio_command(uri, flags)
        ),
    );
    let report: Value = serde_json::from_str(&text).expect("fio writes JSON");
    let kib = |kind: &str| {
        report["jobs"][0][kind]["bw"]
            .as_f64()
            .expect("fio gives both")
    };
    (kib("read") + kib("write")) / 1024.0
}

/// In MiB a second, on one core.
fn cipher() -> f64 {
    let key =
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &[1; 32]).expect("its length is right"));
    let mut page = [0; 4096];
    let mut seal = || {
        key.seal_in_place_separate_tag(
            Nonce::assume_unique_for_key([0; 12]),
            Aad::empty(),
            &mut page,
        )
        .is_ok()
    };
    1024.0 / timed(|| (0..1 << 18).for_each(|_| assert!(black_box(seal()))))
}

fn throughput(options: &Options) -> bool {
    with_volume(1, false, |lone, _| {
        with_volume(1, true, |mirrored, _| {
            lone.blank_disk("plain", 1024);
            let plain =
                NbdServer::start(&lone.path("plain"), "--persistent --shared 8 --format raw");
            let attached = [attach(lone, ""), attach(mirrored, "")];
            let uris = [plain.uri(), attached[0].uri(), attached[1].uri()];
            // Twice, so that every file has all of its blocks, as it has after long use.
            for uri in uris.iter().chain(&uris) {
                fio(
                    lone,
                    uri,
                    "--rw=write --bs=1m --iodepth=8 --size=1g --end_fsync=1",
                );
            }
            for stage in [lone, mirrored] {
                await_status(stage, "/repair/scrubs", 1);
            }
            println!("\nThe cipher seals {:.0} MiB/s on one core.", cipher());
            let results = JOBS.map(|(name, flags, target)| {
                let flags = format!(
                    "{flags} --size=1g --time_based --runtime={}",
                    options.seconds
                );
                let rates = interleave(&uris, 0, options.rounds, |uri, _| {
                    shell(lone, "sync");
                    fio(lone, uri, &flags)
                });
                let [plain, lone, mirrored] =
                    [0, 1, 2].map(|case| Spread::of(rates[case].iter().copied()));
                println!(
                    "\nMiB/s of {name}: qemu-nbd {plain}; no backup {lone}; one backup {mirrored}"
                );
                at_least(
                    "no backup, as a share of qemu-nbd",
                    lone.median / plain.median,
                    target,
                ) & at_least("one backup", mirrored.median / plain.median, target)
            });
            results == [true; 5]
        })
    })
}

/// Each request needs a node of its own, and there are enough to fill every cache several times.
fn memory(stage: &Stage, backup: Option<u32>) -> bool {
    let attached = attach(stage, "");
    for flags in [
        "--rw=randwrite --bs=4k --io_size=400m",
        "--rw=randread --bs=4k --io_size=400m",
        "--rw=rw --bs=32m --io_size=1g",
    ] {
        fio(
            stage,
            &attached.uri(),
            &format!("{flags} --size=1t --iodepth=16 --norandommap"),
        );
    }
    let peak = |(member, id): (&str, u32)| {
        let kib = status_field(id, "VmHWM")
            .trim_end_matches(" kB")
            .parse::<f64>();
        at_most(member, kib.expect("Linux gives it") / 1024.0, 256.0)
    };
    peak(("the primary", attached.running.child.id()))
        & backup.is_none_or(|id| peak(("the backup", id)))
}

/// The kill comes in the middle of writes and flushes, and the primary's copy then leaves the page cache.
fn crash(stage: &Stage, gib: u32, rounds: usize) -> bool {
    let mut attached = attach(stage, "");
    fio(
        stage,
        &attached.uri(),
        &format!("--rw=write --bs=1m --iodepth=8 --size={gib}g --end_fsync=1"),
    );
    let mut times = Vec::new();
    for _ in 0..rounds {
        let flags = format!(
            "--rw=randwrite --bs=4k --iodepth=16 --fsync=4000 --size={gib}g --time_based --runtime=60"
        );
        let (script, folder) = (
            format!("! {}", fio_command(&attached.uri(), &flags)),
            stage.folder(),
        );
        thread::scope(|scope| {
            scope.spawn(|| shell(&Stage::at(folder), &script));
            thread::sleep(Duration::from_secs(2));
            attached.running.child.kill().expect("it runs");
        });
        shell(
            stage,
            "sync data/*; dd if=\"$(echo data/*)\" iflag=nocache count=0",
        );
        times.push(timed(|| {
            attached = attach(stage, "");
            attached
                .client()
                .read(u64::from(gib) << 29, 4096)
                .expect("it is whole");
        }));
    }
    println!("  {:.3}", Spread::of(times.iter().copied()));
    at_most("the longest", times.into_iter().fold(0.0, f64::max), 2.0)
}

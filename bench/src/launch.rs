//! What `jumpjack run` and its options add to a bare boot, and what shared RAM adds to a start.

use std::num::NonZeroUsize;
use std::process::Command;

use jumpjack_tests::{Running, Stage, VhostBackEnd, busybox_folder, kernel, output_of, programs};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};
use serde_json::{Value, json};

use crate::host::{Clock, Host, is_second_half, with_guests};
use crate::rounds::{Spread, interleave, verdict};
use crate::stopwatch::{self, Case, MEMORY_MIB, marking_file};
use crate::whole_boot::{config, rebooting_initrd};

/// What `run` may add to a bare boot, in percent.
const TARGET: f64 = 15.0;
const STARTS: usize = 50;
/// The first has the target.
const OPTIONS: [&str; 4] = [
    "",
    "-e A=b -w /a -u 1 --timeout 1h",
    "-v folder:/a",
    "--network user",
];

#[derive(clap::Args)]
pub struct Options {
    /// Boots of each case
    #[arg(long, value_name = "N", default_value = "5")]
    boots: NonZeroUsize,
}

/// Returns whether the target is met.
pub fn run(options: &Options) -> bool {
    if !is_second_half() {
        Stage::here(time_shared_ram);
    }
    let set_up = |stage: &Stage| {
        stage.write("initrd", rebooting_initrd());
        let mut tar = Command::new("tar");
        output_of(
            tar.arg("-cf")
                .arg(stage.path("image"))
                .arg("-C")
                .arg(busybox_folder())
                .arg("."),
        );
    };
    with_guests(Clock::Instructions, set_up, |stage, host| {
        count(stage, host, options.boots.get())
    })
}

fn with_drives(mut config: Value, drives: Value) -> String {
    config["drives"] = drives;
    config.to_string()
}

fn file_drive(id: &str) -> Value {
    json!({"drive_id": id, "path_on_host": "disk", "is_root_device": false, "is_read_only": true})
}

/// A vhost-user drive shares the RAM as a folder does, and its server outlives a monitor.
fn time_shared_ram(stage: &Stage) {
    stage.write("microvm", marking_file(&kernel("microvm")));
    stage.write("initrd", rebooting_initrd());
    ["disk", "served"]
        .iter()
        .for_each(|name| stage.blank_disk(name, 1));
    let back_end = VhostBackEnd::start(&stage.path("served"), false);
    let cases = [
        ("private", file_drive("a")),
        ("shared", back_end.drive("a")),
    ]
    .map(|(name, drive)| {
        stage.write(name, with_drives(config(), json!([drive])));
        Case::new(&programs().monitor, &["--no-api", "--config-file", name])
    });
    let timings = stopwatch::time(&cases.each_ref(), STARTS, stage.folder());
    println!("To the first guest instruction, native, in ms: median (quartiles) of {STARTS} runs");
    for (name, timing) in ["Private RAM", "Shared RAM"].iter().zip(timings) {
        println!("  {name:<44}{}", timing.wall);
    }
}

fn count(stage: &Stage, host: Host, boots: usize) -> bool {
    std::fs::write("/sys/kernel/mm/transparent_hugepage/enabled", "always")
        .expect("it is the emulated host's");
    // The launcher does not wait for all that it starts.
    set_child_subreaper(Some(getpid())).expect("any process may be one");
    std::fs::create_dir(stage.path("folder")).expect("the stage is writable");
    stage.blank_disk("disk", 1);
    stage.write("bare", config().to_string());
    let mut with_vsock = config();
    with_vsock["vsock"] = json!({"guest_cid": 3, "uds_path": "vsock"});
    stage.write(
        "devices",
        with_drives(with_vsock, json!([file_drive("a"), file_drive("b")])),
    );

    let (monitor, launcher) = (&programs().monitor, &programs().launcher);
    let bare = [
        ("A bare boot", "bare"),
        ("The same with run's two drives and vsock", "devices"),
    ];
    let bare = bare.map(|(label, file)| {
        (
            label.to_owned(),
            monitor,
            format!("--no-api --config-file {file}"),
        )
    });
    let runs = OPTIONS.map(|options| {
        let words =
            format!("run --kernel microvm --memory {MEMORY_MIB} --rootfs image {options} -- true");
        (format!("run {options}"), launcher, words)
    });
    let cases: Vec<_> = bare.into_iter().chain(runs).collect();
    let counts = interleave(&cases, 1, boots, |(_, program, words), _| {
        millions_of(stage, Command::new(program).args(words.split_whitespace()))
    });
    let medians: Vec<_> = counts.into_iter().map(|it| Spread::of(it).median).collect();
    let added = |millions: f64| (millions / medians[0] - 1.0) * 100.0;
    println!(
        "\nMillions of instructions in all processes, {host}, with 1 vCPU and {MEMORY_MIB} MiB"
    );
    for ((label, ..), &millions) in cases.iter().zip(&medians) {
        println!("  {label:<44}{millions:>6.1}{:>+8.1}%", added(millions));
    }
    let is_met = added(medians[2]) <= TARGET;
    println!(
        "  run adds {:.1}%{}",
        added(medians[2]),
        verdict(TARGET, is_met)
    );
    is_met
}

/// Counts until the last of its descendants has ended.
fn millions_of(stage: &Stage, command: &mut Command) -> f64 {
    let _ = std::fs::remove_file(stage.path("vsock"));
    command.env("TMPDIR", stage.folder());
    let before = childrens_milliseconds();
    let mut running = Running::spawn(stage, "", command);
    // Polling for its end would take turns from it.
    crate::watch::await_exit(&running.child);
    let has_ended = running.child.try_wait().is_ok_and(|it| it.is_some());
    assert!(
        has_ended,
        "{command:?} hangs; see \"If it freezes\" in docs/emulated-host.md"
    );
    let outcome = running.outcome();
    assert_eq!(outcome.status, Some(0), "{command:?}: {outcome}");
    while wait(WaitOptions::empty()).is_ok() {}
    childrens_milliseconds() - before
}

fn childrens_milliseconds() -> f64 {
    // SAFETY: all zeros is a valid rusage, and the call only fills it in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let milliseconds = |time: libc::timeval| time.tv_sec as f64 * 1e3 + time.tv_usec as f64 / 1e3;
    milliseconds(usage.ru_utime) + milliseconds(usage.ru_stime)
}

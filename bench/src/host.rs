//! Takes a benchmark to a host that can boot Linux, and there into a network of its own.

use std::env;
use std::process::Command;

use jumpjack_tests::{Stage, busybox_folder, is_native, kernel, programs, with_network};

/// Set for the second half of a benchmark: this program, started again on that host.
const STAGE_VARIABLE: &str = "JUMPJACK_BENCH_STAGE";
/// Set too if that is the emulated host.
const EMULATED_VARIABLE: &str = "JUMPJACK_BENCH_EMULATED";

/// The name of `src/guest`'s program, beside this one and on a stage.
pub const GUEST_PROGRAM: &str = "jumpjack-bench-guest";

/// What time means on the emulated host.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Clock {
    /// A nanosecond for each instruction, however busy the real host is; a guest may hang
    Instructions,
    /// The real host's time
    Wall,
}

/// Where a figure was taken. It is shown as the figure's label.
#[derive(Clone, Copy, PartialEq)]
pub enum Host {
    Native,
    Emulated(Clock),
}

impl std::fmt::Display for Host {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(match self {
            Self::Native => "native",
            Self::Emulated(Clock::Wall) => "emulated",
            Self::Emulated(Clock::Instructions) => "emulated at 1 ns an instruction",
        })
    }
}

pub fn is_second_half() -> bool {
    env::var_os(STAGE_VARIABLE).is_some()
}

pub fn is_emulated_half() -> bool {
    env::var_os(EMULATED_VARIABLE).is_some()
}

/// Calls `work` with a new stage on a tmpfs, so that no disk and no shared folder is measured.
pub fn in_memory<T>(work: impl FnOnce(&Stage) -> T) -> T {
    let folder = tempfile::tempdir_in("/dev/shm").expect("/dev/shm is writable");
    work(&Stage::at(folder.path()))
}

/// Calls `set_up` here. Calls `measure` where guests boot, with a stage that has the same files.
/// Only the emulated host counts instructions. Returns what `measure` does: whether the targets are met.
pub fn with_guests(
    clock: Clock,
    set_up: impl FnOnce(&Stage),
    measure: impl FnOnce(&Stage, Host) -> bool + Send,
) -> bool {
    with_guests_on(1, clock, set_up, measure)
}

/// As [`with_guests`]. An emulated host has so many `cpus`.
pub fn with_guests_on(
    cpus: u8,
    clock: Clock,
    set_up: impl FnOnce(&Stage),
    measure: impl FnOnce(&Stage, Host) -> bool + Send,
) -> bool {
    if let Some(files) = env::var_os(STAGE_VARIABLE) {
        let host = if is_emulated_half() {
            Host::Emulated(clock)
        } else {
            Host::Native
        };
        return in_memory(|stage| {
            for file in std::fs::read_dir(files)
                .expect("the stage is there")
                .flatten()
            {
                stage.link(&file.file_name().to_string_lossy(), file.path());
            }
            in_own_network(|| measure(stage, host))
        });
    }
    Stage::here(|stage| {
        let this = env::current_exe().expect("this program has a path");
        stage.link("busybox", busybox_folder().join("bin/busybox"));
        stage.link("microvm", kernel("microvm"));
        stage.link(GUEST_PROGRAM, this.with_file_name(GUEST_PROGRAM));
        set_up(stage);
        let mut command = if clock == Clock::Wall && is_native() {
            as_root()
        } else {
            emulated(cpus, clock)
        };
        let status = (command.arg(this).args(env::args_os().skip(1)))
            .current_dir(stage.folder())
            .env(STAGE_VARIABLE, stage.folder())
            .env("JUMPJACK_PROGRAMS", &programs().folder)
            .status();
        match status.expect("the second half starts").code() {
            Some(code @ (0 | 1)) => code == 0,
            code => panic!("the benchmark broke off, with status {code:?}"),
        }
    })
}

fn in_own_network(work: impl FnOnce() -> bool + Send) -> bool {
    let mut result = false;
    // `with_network` is for a thread other than the first.
    std::thread::scope(|scope| {
        scope.spawn(|| with_network(|| result = work()));
    });
    result
}

/// Root of a user namespace is enough to make a network namespace.
fn as_root() -> Command {
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    command
}

pub fn emulated(cpus: u8, clock: Clock) -> Command {
    let flag = (clock == Clock::Instructions).then_some("--count-instructions");
    // With `always`, all of a guest's RAM would get huge pages, advised or not.
    let script = r#"echo madvise >/sys/kernel/mm/transparent_hugepage/enabled && exec "$0" "$@""#;
    let mut command = Command::new(&programs().launcher);
    command
        .arg("emulate")
        .args(flag)
        .args((cpus > 1).then(|| format!("--cpus={cpus}")))
        .args(["--", "sh", "-c", script]);
    command.env(EMULATED_VARIABLE, "yes");
    command
}

//! `jumpjack doctor --self-test`: real guests on this host, and a report for a bug tracker.
//!
//! The report names the processor and the versions. It has no host name, no path of the user's and
//! no seed, and its guests end with it.

mod guest;

use std::ffi::OsString;
use std::fs;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use guest::{DRIVE, Guest, KERNEL, OUTPUT, Place};
use jumpjack_base::TempFolder;
use jumpjack_error::{Error, Result, printable};
use jumpjack_init::self_test::{
    CHECK_REGISTERS, COPY_ON_DRIVE, COUNT_PROCESSORS, DATA_BYTES, HASH_LAYOUT, HOLD_REGISTERS,
    READ_CLOCKS,
};
use jumpjack_rando::prepare::Facts;

use crate::emulated::{HandOff, Task};
use crate::{initramfs, kvm, places};

const VCPU_COUNTS: [u8; 2] = [1, 4];
/// How long a guest stays in its snapshot. A clock that misses this is off by more than the slack.
const GAP: Duration = Duration::from_secs(3);
const SLACK: Duration = Duration::from_secs(1);
/// Early in its boot Linux counts timer ticks, and on a slow host loses some.
const BOOT_SLACK: Duration = Duration::from_secs(60);
/// Room on the emulated host for a guest, its drive and its snapshot.
const EMULATED_MIB: u32 = 768;
const SHOWN_LINES: usize = 30;

/// Exits with 0 if every check passes.
pub fn run() -> Result<u8> {
    let (kernel, monitor) = (places::GUEST_KERNEL.find()?, places::monitor()?);
    let folder = TempFolder::new()?;
    symlink(&kernel, folder.path().join(KERNEL))?;
    initramfs::write_for_self_test(folder.path())?;
    match kvm::check() {
        Ok(()) => run_guests(monitor.into(), folder.path()),
        Err(reason) if kvm::is_emulated() => Err(reason),
        Err(reason) => {
            let mut hand_off = HandOff::announce(&reason, EMULATED_MIB);
            hand_off.host.needed_files = vec![kernel, monitor.clone()];
            hand_off.run(Task::SelfTest, &monitor.into_os_string(), &folder)
        }
    }
}

/// `folder` holds the kernel and the initramfs.
pub fn run_guests(monitor: OsString, folder: &Path) -> Result<u8> {
    let place = Place {
        monitor: monitor.as_ref(),
        folder,
        runtime: crate::runtime()?,
    };
    describe_host(Facts::read(&folder.join(KERNEL))?.release)?;
    let (mut layouts, mut has_failed) = (Vec::new(), false);
    for vcpus in VCPU_COUNTS {
        let plural = if vcpus == 1 { "" } else { "s" };
        writeln!(io::stdout(), "\nA guest with {vcpus} vCPU{plural}")?;
        if check_guest(&place, vcpus, &mut layouts).is_err() {
            has_failed = true;
            show_output(folder)?;
        }
    }
    let verdict = if has_failed {
        "A check failed. Please report it, with all of the above."
    } else {
        "Every check passed."
    };
    writeln!(io::stdout(), "\n{verdict}")?;
    Ok(has_failed.into())
}

fn describe_host(guest_release: Option<String>) -> Result<()> {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let cpuinfo = read("/proc/cpuinfo");
    let [name, family, model, stepping, microcode] =
        ["model name", "cpu family", "model", "stepping", "microcode"].map(|wanted| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            (fields.find(|(name, _)| name.trim() == wanted)).map_or("unknown", |it| it.1.trim())
        });
    let hardware = if kvm::is_emulated() {
        "emulated, so this says nothing about the real processor"
    } else if cpuinfo.split_whitespace().any(|flag| flag == "hypervisor") {
        "a virtual machine, so the guests are nested"
    } else {
        "bare metal"
    };
    let clock = read("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    let uname = rustix::system::uname();
    let release = uname.release().to_string_lossy();
    let processor = format!(
        "{name} (family {family}, model {model}, stepping {stepping}, microcode {microcode})"
    );
    let host_kernel = format!("{release}, on the clock {}", clock.trim());
    for (subject, fact) in [
        ("jumpjack", env!("CARGO_PKG_VERSION")),
        ("processor", &processor),
        ("hardware", hardware),
        ("host kernel", &host_kernel),
        (
            "guest kernel",
            guest_release.as_deref().unwrap_or("unknown"),
        ),
    ] {
        writeln!(io::stdout(), "{subject:<13} {}", printable(fact))?;
    }
    Ok(())
}

/// Runs one check, and prints its line.
fn check<T>(subject: &str, work: impl FnOnce() -> Result<(T, String)>) -> Result<T> {
    let (verdict, words, result) = match work() {
        Ok((value, fact)) => ("ok", fact, Ok(value)),
        Err(error) => ("FAILED", error.in_one_line(), Err(error)),
    };
    let words = printable(&words);
    writeln!(io::stdout(), "{verdict:<6} {subject:<10} {words}")?;
    result
}

fn expect(is_right: bool, fact: String, fault: &str) -> Result<((), String)> {
    is_right
        .then_some(((), fact))
        .ok_or_else(|| Error::new(fault))
}

/// Stops at the first check that fails. `layouts` has those of the guests before.
fn check_guest(place: &Place, vcpus: u8, layouts: &mut Vec<String>) -> Result<()> {
    // No run of it repeats at a power of two, so a misplaced block shows.
    let data: Vec<u8> = (0..=250).cycle().take(DATA_BYTES).collect();
    let mut guest = check("boot", || {
        fs::write(
            place.folder.join(DRIVE),
            [&data[..], &vec![0; DATA_BYTES]].concat(),
        )?;
        let mut guest = Guest::boot(place, vcpus)?;
        match guest.ask(COUNT_PROCESSORS)? {
            count if count == vcpus.to_string() => Ok((guest, "every vCPU runs".into())),
            count => Err(Error::new(format!("only {count} vCPUs run"))),
        }
    })?;
    // The snapshot comes first, since some hosts mishandle the TSC of a guest in its first second.
    let (mut guest, before) = check("snapshot", || {
        guest.ask(HOLD_REGISTERS)?;
        let mut guest = guest.moved(Duration::ZERO)?;
        let before = Clocks::read(&mut guest)?;
        Ok((
            (guest.moved(GAP)?, before),
            "taken and restored, twice".into(),
        ))
    })?;
    check("clocks", || Clocks::read(&mut guest)?.follow(&before))?;
    check("registers", || {
        let names = guest.ask(CHECK_REGISTERS)?;
        let fact = format!("{names} registers are as before, and the TSCs run on in step");
        Ok(((), fact))
    })?;
    check("layout", || {
        let layout = guest.ask(HASH_LAYOUT)?;
        let is_new = !layouts.contains(&layout);
        layouts.push(layout);
        let fact = "functions are shuffled, in an order that no guest above has";
        let fault = "another guest has the same order of functions";
        expect(is_new, fact.into(), fault)
    })?;
    let moved = format!("{} MiB each way", DATA_BYTES >> 20);
    check("drive", || {
        guest.ask(COPY_ON_DRIVE)?;
        let drive = fs::read(place.folder.join(DRIVE))?;
        let is_copied = drive == data.repeat(2);
        expect(is_copied, moved.clone(), "the data has changed")
    })?;
    check("vsock", || {
        expect(guest.echo(&data)? == data, moved, "the data has changed")
    })
}

/// The guest's clocks, and the host's just before and after they were read.
struct Clocks {
    source: String,
    /// The monotonic clock and the time of day, in seconds.
    seconds: [f64; 2],
    host: Range<Instant>,
}

impl Clocks {
    fn read(guest: &mut Guest) -> Result<Self> {
        let (start, answer, end) = (Instant::now(), guest.ask(READ_CLOCKS)?, Instant::now());
        let seconds = |nanos: &str| Some(Duration::from_nanos(nanos.parse().ok()?).as_secs_f64());
        let parse = || match answer.split(' ').collect::<Vec<_>>()[..] {
            [source, monotonic, time_of_day] => Some(Self {
                source: source.into(),
                seconds: [seconds(monotonic)?, seconds(time_of_day)?],
                host: start..end,
            }),
            _ => None,
        };
        parse().ok_or_else(|| Error::new(format!("{answer:?} is not a clock and two times")))
    }

    /// Checks that as much time has passed since `before` in the guest as on the host.
    fn follow(&self, before: &Self) -> Result<((), String)> {
        let least = self.host.start - before.host.end;
        let most = self.host.end - before.host.start;
        let possible = least.saturating_sub(SLACK).as_secs_f64()..(most + SLACK).as_secs_f64();
        for passed in [0, 1].map(|clock| self.seconds[clock] - before.seconds[clock]) {
            if !possible.contains(&passed) {
                return Err(Error::new(format!(
                    "{} went on by {passed:.2} s across the snapshot, and the host's clock by {least:.2?}",
                    self.source
                )));
            }
        }
        let today = SystemTime::UNIX_EPOCH.elapsed().map_err(Error::new)?;
        let offset = self.seconds[1] - today.as_secs_f64();
        let source = &self.source;
        let fact = format!("{source} has kept up with the host across the snapshot");
        let fault = format!("the time of day is {offset:.0} s from the host's");
        expect(offset.abs() < BOOT_SLACK.as_secs_f64(), fact, &fault)
    }
}

fn show_output(folder: &Path) -> Result<()> {
    let output = fs::read(folder.join(OUTPUT)).unwrap_or_default();
    let text = String::from_utf8_lossy(&output);
    let lines: Vec<_> = text.lines().collect();
    for line in &lines[lines.len().saturating_sub(SHOWN_LINES)..] {
        writeln!(io::stdout(), "    {}", printable(line))?;
    }
    Ok(())
}

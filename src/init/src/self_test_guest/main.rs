//! The only process of a guest of `jumpjack doctor --self-test`. It is a program of its own so that
//! init, which every boot copies, carries none of it.

mod registers;

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::process::ExitCode;
use std::thread;
use std::time::Duration;

use jumpjack_init::self_test::{
    CHECK_REGISTERS, COPY_ON_DRIVE, COUNT_PROCESSORS, DATA_BYTES, ECHO, HASH_LAYOUT,
    HOLD_REGISTERS, READ_CLOCKS,
};
use jumpjack_init::vsock;
use rustix::mount::{MountFlags, mount};
use rustix::thread::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};

use registers::Holders;

fn main() -> ExitCode {
    // Anywhere else, this program would write to a disk.
    if std::process::id() != 1 {
        eprintln!("this program only runs in a guest of jumpjack doctor --self-test");
    } else if let Err(error) = run() {
        eprintln!("the self-test's guest failed: {error}");
    }
    ExitCode::FAILURE
}

fn run() -> io::Result<()> {
    for (kind, folder) in [("proc", "/proc"), ("sysfs", "/sys"), ("devtmpfs", "/dev")] {
        fs::create_dir_all(folder)?;
        mount(kind, folder, kind, MountFlags::empty(), None)?;
    }
    let mut holders = None;
    loop {
        // The host gives up on a guest that stays away.
        let _ = vsock::connect().and_then(|host| serve(host, &mut holders));
        thread::sleep(Duration::from_millis(10));
    }
}

fn serve(mut host: File, holders: &mut Option<Holders>) -> io::Result<()> {
    loop {
        let mut request = [0];
        host.read_exact(&mut request)?;
        let answer = match request[0] {
            COUNT_PROCESSORS => count_processors(),
            HASH_LAYOUT => hash_layout(),
            READ_CLOCKS => read_clocks(),
            HOLD_REGISTERS => Holders::start().map(|started| {
                *holders = Some(started);
                String::new()
            }),
            CHECK_REGISTERS => (holders.take().ok_or(io::ErrorKind::InvalidInput)?).finish(),
            COPY_ON_DRIVE => copy_on_drive().map(|()| String::new()),
            ECHO => echo(&mut host).map(|()| String::new()),
            _ => Err(io::ErrorKind::InvalidInput.into()),
        };
        let line = answer.map_or_else(|why| format!("failed {why}\n"), |it| format!("ok {it}\n"));
        host.write_all(line.as_bytes())?;
    }
}

fn processors() -> io::Result<std::ops::Range<usize>> {
    Ok(0..sched_getaffinity(None)?.count() as usize)
}

/// Moves the calling thread to one processor for good.
fn pin_to(processor: usize) -> io::Result<()> {
    let mut only = CpuSet::new();
    only.set(processor);
    Ok(sched_setaffinity(None, &only)?)
}

fn count_processors() -> io::Result<String> {
    let runs_on = |&processor: &usize| {
        let visit = move || pin_to(processor).is_ok() && sched_getcpu() == processor;
        thread::spawn(visit).join().unwrap_or(false)
    };
    Ok(processors()?.filter(runs_on).count().to_string())
}

fn hash_layout() -> io::Result<String> {
    let mut hasher = DefaultHasher::new();
    // The list is in address order. The addresses are left out, since they change without a shuffle.
    for line in fs::read_to_string("/proc/kallsyms")?.lines() {
        line.split(' ').nth(2).hash(&mut hasher);
    }
    Ok(hasher.finish().to_string())
}

fn read_clocks() -> io::Result<String> {
    let source =
        fs::read_to_string("/sys/devices/system/clocksource/clocksource0/current_clocksource")?;
    let [monotonic, time_of_day] = [ClockId::Monotonic, ClockId::Realtime]
        .map(clock_gettime)
        .map(|time| time.tv_sec * 1_000_000_000 + time.tv_nsec);
    Ok(format!("{} {monotonic} {time_of_day}", source.trim()))
}

fn copy_on_drive() -> io::Result<()> {
    let drive = File::options().read(true).write(true).open("/dev/vda")?;
    let mut data = vec![0; DATA_BYTES];
    drive.read_exact_at(&mut data, 0)?;
    drive.write_all_at(&data, DATA_BYTES as u64)?;
    drive.sync_all()
}

fn echo(host: &mut File) -> io::Result<()> {
    let mut data = vec![0; DATA_BYTES];
    host.read_exact(&mut data)?;
    host.write_all(&data)
}

//! Timing any monitor from its start to its guest's first instruction.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use jumpjack_bench::MARK;
use jumpjack_rando::{BzImage, Format, InputFile};
use jumpjack_tests::Api;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde_json::Value;

use crate::rounds::{Spread, interleave};
use crate::watch;

pub const MEMORY_MIB: u64 = 256;
/// Writes the mark to the serial port and halts, in 32-bit and 64-bit mode alike.
pub const FIRST_INSTRUCTIONS: [u8; 8] = [0x66, 0xba, 0xf8, 0x03, 0xb0, MARK, 0xee, 0xf4];
/// The type of Xen's note that gives the PVH entry, which other monitors prefer.
const PVH_ENTRY: u32 = 18;
const BZIMAGE_ENTRY_64: usize = 0x200;
pub const SOCKET: &str = "api";
/// What a platform may spend on a network between the settings and the start.
pub const PAUSE: Duration = Duration::from_millis(30);
pub const WARM_UPS: usize = 3;
const PATIENCE: Duration = Duration::from_secs(60);

pub fn size(value: u64) -> usize {
    value.try_into().expect("usize is 64 bits wide")
}

/// Stops the clock from a process that stands in for a monitor.
pub fn print_mark() {
    let mut output = std::io::stdout();
    (output.write_all(&[MARK]).and_then(|()| output.flush())).expect("the stopwatch is listening");
}

/// As [`marking`], for a vmlinux or a bzImage.
pub fn marking_file(path: &Path) -> Vec<u8> {
    let file = InputFile::open(path).unwrap_or_else(|error| panic!("{error}"));
    let mut kernel = std::fs::read(path).expect("it has just opened");
    if Format::read(&file).is_ok_and(|format| format == Format::Elf) {
        return marking(kernel);
    }
    let image = BzImage::read(&file).unwrap_or_else(|error| panic!("{error}"));
    kernel[size(image.body()) + BZIMAGE_ENTRY_64..][..FIRST_INSTRUCTIONS.len()]
        .copy_from_slice(&FIRST_INSTRUCTIONS);
    kernel
}

/// A kernel whose every entry point writes the mark.
pub fn marking(mut kernel: Vec<u8>) -> Vec<u8> {
    let elf = Elf::parse(&kernel).expect("the kernel is an ELF file");
    let notes = elf
        .iter_note_headers(&kernel)
        .into_iter()
        .flatten()
        .flatten();
    let pvh = notes
        .filter(|note| note.name == "Xen" && note.n_type == PVH_ENTRY)
        .filter_map(|note| note.desc.first_chunk().copied());
    let position = |address: u64| {
        let mut segments = elf
            .program_headers
            .iter()
            .filter(|program| program.p_type == PT_LOAD);
        let segment = segments.find(|segment| {
            (segment.p_paddr..segment.p_paddr + segment.p_filesz).contains(&address)
        });
        segment
            .map(|segment| size(segment.p_offset + address - segment.p_paddr))
            .expect("an entry point is loaded")
    };
    let positions: Vec<usize> = pvh
        .map(|bytes| u32::from_le_bytes(bytes).into())
        .chain([elf.entry])
        .map(position)
        .collect();
    for at in positions {
        kernel[at..at + FIRST_INSTRUCTIONS.len()].copy_from_slice(&FIRST_INSTRUCTIONS);
    }
    kernel
}

/// A command that prints the mark, and its conditions.
pub struct Case {
    pub program: PathBuf,
    pub arguments: Vec<OsString>,
    pub huge_pages: bool,
    pub one_core: bool,
    /// How many are started together. The clock stops when the last has printed the mark.
    pub at_once: usize,
    /// Settings to put through the API at [`SOCKET`]. The clock then starts with `InstanceStart`.
    pub settings: Option<Value>,
}

impl Case {
    pub fn new(program: &Path, arguments: &[&str]) -> Self {
        Self {
            program: program.into(),
            arguments: arguments.iter().map(Into::into).collect(),
            huge_pages: true,
            one_core: false,
            at_once: 1,
            settings: None,
        }
    }
}

/// In milliseconds.
pub struct Timing {
    pub wall: Spread,
    /// For each process.
    pub cpu: Spread,
}

pub fn time(cases: &[&Case], runs: usize, folder: &Path) -> Vec<Timing> {
    let all_cores = sched_getaffinity(None).expect("the cores are known");
    let mut one_core = CpuSet::new();
    one_core.set(
        (0..CpuSet::MAX_CPU)
            .find(|&core| all_cores.is_set(core))
            .expect("there is a core"),
    );

    let times = interleave(cases, WARM_UPS, runs, |case, _| {
        crate::allow_huge_pages(case.huge_pages);
        sched_setaffinity(None, if case.one_core { &one_core } else { &all_cores })
            .expect("these cores were ours");
        once(case, folder)
    });
    sched_setaffinity(None, &all_cores).expect("these cores were ours");
    let timing = |times: Vec<[Duration; 2]>| {
        let [wall, cpu] =
            [0, 1].map(|at| Spread::of(times.iter().map(|it| it[at].as_secs_f64() * 1e3)));
        Timing { wall, cpu }
    };
    times.into_iter().map(timing).collect()
}

/// The time on the wall and on the processors.
fn once(case: &Case, folder: &Path) -> [Duration; 2] {
    let start = || {
        let mut command = Command::new(&case.program);
        command.args(&case.arguments).current_dir(folder);
        let (socket, mut connection) = (folder.join(SOCKET), None);
        let _ = case
            .settings
            .as_ref()
            .map(|_| std::fs::remove_file(&socket));
        let watched = watch::after(MARK, &mut command, PATIENCE, |child| {
            let settings = case.settings.as_ref()?;
            let connection = connection.insert(watch::connect(&socket, child)?);
            Api::at(&socket).configure(settings);
            std::thread::sleep(PAUSE);
            let body = r#"{"action_type": "InstanceStart"}"#;
            let request = format!(
                "PUT /actions HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}",
                body.len()
            );
            let started = Instant::now();
            connection
                .write_all(request.as_bytes())
                .expect("the monitor takes a request");
            Some(started)
        });
        (
            watched.unwrap_or_else(|error| panic!("{command:?}: {error}")),
            Instant::now(),
        )
    };
    if case.at_once == 1 {
        let (watched, _) = start();
        return [watched.took, watched.cpu_time];
    }
    let started = Instant::now();
    // None is closed until all have started.
    let all: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> = (0..case.at_once).map(|_| scope.spawn(start)).collect();
        let join = |thread: std::thread::ScopedJoinHandle<_>| thread.join().expect("it has run");
        threads.into_iter().map(join).collect()
    });
    let last = all.iter().map(|(_, at)| *at).max().unwrap_or(started);
    let cpu: Duration = all.iter().map(|(watched, _)| watched.cpu_time).sum();
    [last - started, cpu.div_f64(all.len() as f64)]
}

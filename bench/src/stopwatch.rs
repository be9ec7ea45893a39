//! Timing any monitor from its start to its guest's first instruction.

use std::ffi::OsString;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Instant;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::rounds::{Spread, interleave};

pub const MARK: u8 = 1;
pub const MEMORY_MIB: u64 = 256;
/// Writes the mark to the serial port and halts, in 32-bit and 64-bit mode alike.
const FIRST_INSTRUCTIONS: [u8; 8] = [0x66, 0xba, 0xf8, 0x03, 0xb0, MARK, 0xee, 0xf4];
/// The type of Xen's note that gives the PVH entry, which other monitors prefer.
const PVH_ENTRY: u32 = 18;
pub const WARM_UPS: usize = 3;

pub fn size(value: u64) -> usize {
    value.try_into().expect("usize is 64 bits wide")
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
}

/// Milliseconds, for each case.
pub fn time(cases: &[&Case], runs: usize, folder: &Path) -> Vec<Spread> {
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
    times.into_iter().map(Spread::of).collect()
}

fn once(case: &Case, folder: &Path) -> f64 {
    let mut command = Command::new(&case.program);
    command
        .args(&case.arguments)
        .current_dir(folder)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let started = Instant::now();
    let mut child = command
        .spawn()
        .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let (mut output, mut bytes) = (child.stdout.take().expect("it is piped"), [0; 4096]);
    let has_run = loop {
        match output.read(&mut bytes).expect("a pipe reads") {
            0 => break false,
            length if bytes[..length].contains(&MARK) => break true,
            _ => {}
        }
    };
    let took = started.elapsed();
    child.kill().expect("it is our child");
    let log = child.wait_with_output().expect("it is our child").stderr;
    assert!(
        has_run,
        "the guest of {command:?} never ran:\n{}",
        String::from_utf8_lossy(&log)
    );
    took.as_secs_f64() * 1e3
}

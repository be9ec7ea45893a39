//! The floor under any loader that copies: a process that only reads a kernel's non-zero pages into
//! huge pages, on as many threads as the monitor uses.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;

use goblin::elf::Elf;
use goblin::elf::program_header::PT_LOAD;
use jumpjack_base::spawn_beside;
use memmap2::{Advice, MmapMut};

use crate::stopwatch::{MEMORY_MIB, print_mark, size};

const PAGE: usize = 4096;
const HUGE_PAGE: usize = 2 << 20;
const MAX_THREADS: usize = 4;

/// A place in the file, an address and a length. No run crosses into another huge page.
type Run = (usize, usize, usize);

/// What [`run`] is to copy, worked out beforehand.
pub fn plan(kernel: &[u8]) -> String {
    let elf = Elf::parse(kernel).expect("the kernel is an ELF file");
    let mut runs: Vec<Run> = Vec::new();
    for segment in elf.program_headers.iter().filter(|it| it.p_type == PT_LOAD) {
        let pages = kernel[segment.file_range()].chunks(PAGE).enumerate();
        for (number, page) in pages.filter(|(_, page)| page.iter().any(|&byte| byte != 0)) {
            let [from, to] = [segment.p_offset, segment.p_paddr].map(|at| size(at) + number * PAGE);
            match runs.last_mut() {
                Some(run) if (run.0 + run.2, run.1 + run.2) == (from, to) && to % HUGE_PAGE > 0 => {
                    run.2 += page.len();
                }
                _ => runs.push((from, to, page.len())),
            }
        }
    }
    serde_json::to_string(&runs).expect("they are numbers")
}

pub fn run(kernel: &Path, plan: &Path) {
    let file = File::open(kernel).expect("the kernel opens");
    let runs: Vec<Run> =
        serde_json::from_slice(&fs::read(plan).expect("it opens")).expect("a plan");
    let mut mapping = MmapMut::map_anon(size(MEMORY_MIB << 20)).expect("there is memory");
    // A host without huge pages refuses the advice.
    let _ = mapping.advise(Advice::HugePage);
    let start = mapping.as_ptr().align_offset(HUGE_PAGE);
    let queue = Mutex::new(mapping[start..].chunks_mut(HUGE_PAGE).enumerate());
    let next = || queue.lock().expect("nothing panics under it").next();
    let work = || {
        while let Some((number, page)) = next() {
            for &(from, to, length) in runs.iter().filter(|run| run.1 / HUGE_PAGE == number) {
                let bytes = &mut page[to % HUGE_PAGE..][..length];
                // A fault inside the read would stall the other threads.
                *std::hint::black_box(&mut bytes[0]) = 0;
                file.read_exact_at(bytes, from as u64).expect("it is whole");
            }
        }
    };
    let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count() as usize);
    std::thread::scope(|scope| {
        for _ in 1..cores.min(MAX_THREADS) {
            spawn_beside(scope, work).expect("a thread starts");
        }
        work();
    });
    print_mark();
}

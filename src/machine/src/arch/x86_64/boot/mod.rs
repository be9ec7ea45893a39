//! The boot protocols: all that is in memory when the first vCPU starts.

mod acpi;
mod bzimage;
mod command_line;
mod long_mode;
mod mp_table;
mod own_words;
mod params;
mod pvh;
mod randomization;
mod vmlinux;

use jumpjack_base::{InputFile, MIB, PhysAddr, PhysRange};
use jumpjack_error::{Error, Result};
use jumpjack_rando::{
    CommandLine, Entropy, Format, FreeRam, GuestRam, Kernel, Layout, Mode, SLOT_SIZE, Traits,
};
use jumpjack_telemetry::trace::Trace;
use linux_loader::bootparam::setup_header;
pub(crate) use long_mode::{CODE_SEGMENT, DATA_SEGMENT, GDT_LIMIT, TASK_SEGMENT};
use own_words::OwnWords;
use pvh::PvhKernel;
use randomization::Notes;

use super::diagnosis::BootNeeds;
use super::memory_map::VirtioSlot;
use crate::memory::FreshMemory;
use crate::{BootSource, MemoryMap, Root, Topology};

/// The machine, as the kernel is told of it.
pub(crate) struct Platform {
    pub topology: Topology,
    /// Those on MMIO.
    pub devices: Vec<VirtioSlot>,
    pub has_pci: bool,
    /// The root file system, and whether it is read-only.
    pub root: Option<(Root, bool)>,
    pub traits: Traits,
}

/// How the first vCPU enters a kernel.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Linux64,
    Pvh,
}

/// A kernel that is in memory.
pub(crate) struct Loaded {
    pub entry: PhysAddr,
    pub protocol: Protocol,
    pub mode: Mode,
    pub notes: Notes,
    /// Unless the kernel's own loader chooses it.
    pub layout: Option<(Layout, Entropy)>,
    /// Without the words that describe the machine.
    line: CommandLine,
    header: setup_header,
    kernel: PhysRange,
    initrd: Option<PhysRange>,
    /// Freeing them takes time, so it waits until the guest runs.
    _tables: Option<Kernel>,
}

/// Puts the kernel and the initrd in memory. Neither depends on the machine's devices.
pub(crate) fn load(
    source: &BootSource,
    map: MemoryMap,
    memory: &mut FreshMemory,
    threads: usize,
    trace: &Trace,
) -> Result<Loaded> {
    let mut source = source.try_clone()?;
    source.check_arguments()?;
    let line = source.command_line();
    let words = OwnWords::of(&line)?;
    source.least_randomization = source.least_randomization.max(words.least_randomization);
    source.expose_symbols |= words.expose_symbols;
    let loaded = match Format::read(&source.kernel)? {
        Format::Elf => match PvhKernel::find(&source.kernel) {
            Some(kernel) => kernel.load(&source, line, map, memory)?,
            None => vmlinux::load(source, line, map, memory, threads, trace)?,
        },
        Format::BzImage => bzimage::load(&source, line, map, memory, trace)?,
    };
    trace.time("boot data", || {
        match loaded.protocol {
            Protocol::Linux64 => {
                params::write(&loaded, map, memory)?;
                long_mode::write_tables(&loaded.kernel, memory);
            }
            Protocol::Pvh => pvh::write_start_info(&loaded, map, memory),
        }
        foresee_first_writes(&loaded, map, memory);
        Ok(loaded)
    })
}

/// Tells a loaded kernel of its machine, and returns what it will look for there.
pub(crate) fn describe(
    platform: &Platform,
    loaded: &Loaded,
    memory: &mut FreshMemory,
) -> Result<BootNeeds> {
    let mut line = loaded.line.clone();
    command_line::describe(platform, &mut line);
    command_line::write(&line, memory)?;
    mp_table::write(platform.topology, memory);
    acpi::write(platform, memory);
    Ok(BootNeeds::of(&line))
}

/// Linux begins by filling its `.bss`, and a table at the top of RAM with 64 bytes for each page. In
/// huge pages those take hardly more of the host's memory, and save it over a thousand faults.
fn foresee_first_writes(loaded: &Loaded, map: MemoryMap, memory: &mut FreshMemory) {
    let mut free = map.free_ram();
    free.reserve(loaded.kernel.clone());
    loaded.initrd.iter().for_each(|it| free.reserve(it.clone()));
    let table = free.take_highest(map.mib() * MIB / 64 + SLOT_SIZE, PhysAddr(u64::MAX));
    // The kernel's last huge page is only partly used.
    let image = (loaded.layout.is_some())
        .then(|| loaded.kernel.start..PhysAddr(loaded.kernel.end.0 - SLOT_SIZE));
    table
        .into_iter()
        .chain(image)
        .for_each(|range| memory.will_fill(range));
}

/// Puts the initrd at the top of the free RAM below `limit`, out of the kernel's way.
fn load_initrd(
    file: &InputFile,
    free: &mut FreeRam,
    limit: PhysAddr,
    map: MemoryMap,
    memory: &mut FreshMemory,
) -> Result<PhysRange> {
    let name = file.path().display();
    if file.size() == 0 {
        return Err(Error::new(format!("the initrd \"{name}\" is empty"))
            .help("make it again, or leave it out"));
    }
    let Some(range) = free.take_highest(file.size(), limit) else {
        let (size, has, limit) = (file.size().div_ceil(MIB), map.mib(), limit.0 / MIB);
        return Err(Error::new(format!("the initrd \"{name}\" of {size} MiB does not fit in the guest's {has} MiB of memory"))
            .help(format!("give the guest more memory or a smaller initrd, which must lie below {limit} MiB; large files can go on a drive")));
    };
    read_into(file, 0, &range, memory)?;
    Ok(range)
}

/// Fills `range`, which is free RAM, from `position` in the file.
fn read_into(
    file: &InputFile,
    position: u64,
    range: &PhysRange,
    memory: &mut FreshMemory,
) -> Result<()> {
    memory.will_fill(range.clone());
    file.read_at(
        memory.bytes_mut(range.clone()).expect("free RAM is RAM"),
        position,
    )
}

/// The start of the message for a kernel that finds no room.
fn does_not_fit(kernel: &std::path::Path, initrd: Option<&InputFile>, map: MemoryMap) -> String {
    let beside = initrd.map(|file| {
        format!(
            " beside the initrd \"{}\" of {} MiB",
            file.path().display(),
            file.size().div_ceil(MIB)
        )
    });
    format!(
        "\"{}\" does not fit in the guest's {} MiB of memory{}",
        kernel.display(),
        map.mib(),
        beside.unwrap_or_default()
    )
}

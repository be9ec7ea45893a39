//! Loading an uncompressed kernel, which the monitor randomizes.

use jumpjack_error::{Error, Result};
use jumpjack_rando::{
    CommandLine, Entropy, ErrorKind, KASLR_FLAG, Kernel, Layout, Mode, SLOT_SIZE, Seed, Step,
    Watcher,
};
use jumpjack_telemetry::trace::Trace;
use linux_loader::bootparam::setup_header;

use super::randomization::{Request, Shortfall};
use super::{Loaded, Protocol, command_line, does_not_fit, load_initrd};
use crate::arch::memory_map::DEVICE_HOLE;
use crate::memory::FreshMemory;
use crate::{BootSource, MemoryMap, to_u32};

const LOADED_HIGH: u8 = 1;

pub(super) fn load(
    source: BootSource,
    mut line: CommandLine,
    map: MemoryMap,
    memory: &mut FreshMemory,
    threads: usize,
    trace: &Trace,
) -> Result<Loaded> {
    let request = Request::new(&source, line.has_flag("nokaslr"))?;
    let path = source.kernel.path().to_owned();
    let kernel = trace.time("open", || {
        Kernel::read(source.kernel, source.table.as_ref(), request.limit())
    })?;
    let allows = kernel.mode();
    let shortfall = if allows == Mode::None && request.least < Mode::Fgkaslr {
        Shortfall::NO_TABLE
    } else {
        Shortfall::NO_PLAN
    };
    let (mode, notes) = request.grant(&path, allows, shortfall)?;
    if mode == Mode::Fgkaslr && !source.expose_symbols {
        line.hide_symbols();
    }

    let mut free = map.free_ram();
    free.obey(&line);
    let initrd = source
        .initrd
        .as_ref()
        .map(|file| {
            trace.time("initrd", || {
                load_initrd(file, &mut free, DEVICE_HOLE.start, map, memory)
            })
        })
        .transpose()?;
    let seed = source.seed.map_or_else(Seed::from_os, Ok)?;
    let layout = trace.time("choose", || Layout::choose(&kernel, &free, &seed));
    let layout = layout.map_err(|error| match error.kind() {
        ErrorKind::NoRoom { .. } => {
            Error::from(error).context(does_not_fit(&path, source.initrd.as_ref(), map))
        }
        _ => error.into(),
    })?;
    assert_eq!(
        kernel.mode(),
        mode,
        "the guest gets the mode that is reported"
    );
    let watch = |step: Step, started| trace.ended(step.name(), started);
    let watcher = trace.is_on().then_some(&watch as Watcher);
    let entry = kernel.load_on_threads(&layout, memory, threads, watcher)?;

    // A vmlinux has no setup header, so this one says what a bzImage's loader would have left.
    let header = setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x20f,
        loadflags: LOADED_HIGH | if mode > Mode::None { KASLR_FLAG } else { 0 },
        kernel_alignment: to_u32(SLOT_SIZE),
        cmdline_size: command_line::MAX_LENGTH,
        ..Default::default()
    };
    Ok(Loaded {
        entry,
        protocol: Protocol::Linux64,
        mode,
        notes,
        line,
        header,
        kernel: layout.range(),
        layout: Some((layout, Entropy::of(&kernel, &free))),
        initrd,
        _tables: Some(kernel),
    })
}

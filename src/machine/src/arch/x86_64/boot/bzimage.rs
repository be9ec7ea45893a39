//! Loading a bzImage, which unpacks and randomizes itself.

use jumpjack_base::{InputFile, MIB, PhysAddr};
use jumpjack_error::{Error, Result};
use jumpjack_rando::{BzImage, CommandLine, Mode};
use jumpjack_telemetry::trace::Trace;
use linux_loader::bootparam::setup_header;
use vm_memory::ByteValued;

use super::randomization::{Notes, Request, Shortfall};
use super::{Loaded, Protocol, does_not_fit, load_initrd, read_into};
use crate::arch::memory_map::{DEVICE_HOLE, HIGH_MEMORY};
use crate::memory::FreshMemory;
use crate::{BootSource, MemoryMap};

const HEADER_POSITION: u64 = 0x1f1;
const ENTRY_64: u64 = 0x200;
/// The loader takes `nokaslr` from anywhere on the line. The kernel proper does not know the word
/// and would hand it to init as an argument, but it skips a quoted parameter of an absent module.
const NOKASLR_FOR_THE_LOADER: &str = "jumpjack.loader=\" nokaslr \"";

pub(super) fn load(
    source: &BootSource,
    mut line: CommandLine,
    map: MemoryMap,
    memory: &mut FreshMemory,
    trace: &Trace,
) -> Result<Loaded> {
    let file = &source.kernel;
    let image = trace.time("open", || BzImage::read(file))?;
    let (mode, notes) = choose_mode(source, &image, &mut line)?;
    let header = read_header(file)?;

    // The loader moves itself to the preferred address or above, and unpacks the kernel there.
    let body = HIGH_MEMORY..HIGH_MEMORY + (file.size() - image.body());
    let unpacked = PhysAddr(header.pref_address)
        .max(HIGH_MEMORY)
        .align_up(u64::from(header.kernel_alignment).max(1));
    let kernel = HIGH_MEMORY..body.end.max(unpacked + header.init_size.into());
    let mut free = map.free_ram();
    if !free.holds(&kernel) {
        let needs = kernel.end.0.div_ceil(MIB);
        return Err(Error::new(format!("it needs {needs} MiB to unpack itself"))
            .context(does_not_fit(file.path(), None, map))
            .help("give the guest more memory"));
    }
    free.reserve(kernel.clone());
    free.obey(&line);
    let limit = DEVICE_HOLE
        .start
        .min(PhysAddr(u64::from(header.initrd_addr_max) + 1));
    let initrd = source
        .initrd
        .as_ref()
        .map(|file| {
            trace.time("initrd", || {
                load_initrd(file, &mut free, limit, map, memory)
            })
        })
        .transpose()?;
    trace.time("copy", || read_into(file, image.body(), &body, memory))?;
    Ok(Loaded {
        entry: body.start + ENTRY_64,
        protocol: Protocol::Linux64,
        mode,
        notes,
        line,
        layout: None,
        header,
        kernel,
        initrd,
        _tables: None,
    })
}

fn choose_mode(
    source: &BootSource,
    image: &BzImage,
    line: &mut CommandLine,
) -> Result<(Mode, Notes)> {
    let path = source.kernel.path();
    for (field, is_given) in [
        ("randomization_seed", source.seed.is_some()),
        ("relocs_path", source.table.is_some()),
    ] {
        if is_given {
            return Err(Error::new(format!(
                "{field} cannot apply to \"{}\": it is a bzImage, which its own loader randomizes",
                path.display()
            ))
            .help("prepare it with `jumpjack kernel prepare`, and boot the result"));
        }
    }
    // Unlike the kernel proper, the loader knows neither quotes nor `--`.
    let has_nokaslr = line
        .as_str()
        .split(|character| character <= ' ')
        .any(|word| word == "nokaslr");
    let (allows, shortfall) = if image.randomizes_itself() {
        (Mode::Kaslr, Shortfall::OWN_LOADER)
    } else {
        (Mode::None, Shortfall::FIXED_LOADER)
    };
    let granted = Request::new(source, has_nokaslr)?.grant(path, allows, shortfall)?;
    if source.randomization == Some(Mode::None) && !has_nokaslr {
        line.add(NOKASLR_FOR_THE_LOADER);
    }
    Ok(granted)
}

fn read_header(file: &InputFile) -> Result<setup_header> {
    let mut header = setup_header::default();
    file.read_at(header.as_mut_slice(), HEADER_POSITION)?;
    // The jump at 0x200 leads past the header; in an older one, what follows is code.
    let length = 0x202 - 0x1f1 + usize::from(header.jump >> 8);
    header
        .as_mut_slice()
        .iter_mut()
        .skip(length)
        .for_each(|byte| *byte = 0);
    Ok(header)
}

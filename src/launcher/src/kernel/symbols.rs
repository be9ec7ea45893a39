//! `jumpjack kernel symbols`.

use std::path::PathBuf;

use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_base::{GIB, InputFile, PhysAddr};
use jumpjack_error::{Error, Result, printable};
use jumpjack_rando::prepare::Symbols;
use jumpjack_rando::{FreeRam, Kernel, Layout, Mode};

use crate::output::{print, refuse_to_replace};
use crate::seed::SeedOptions;

#[derive(clap::Args)]
pub struct Arguments {
    /// The prepared kernel that was booted [default: the one that `run` boots]
    kernel: Option<PathBuf>,
    #[command(flatten)]
    seed: SeedOptions,
    /// The mode that it was booted in [default: the strongest that it allows]
    #[arg(long, value_name = "MODE", value_parser = ["auto", "kaslr", "fgkaslr"])]
    randomization: Option<String>,
    /// The System.map of a kernel that is stripped of its symbols, as distributions' are
    #[arg(long, value_name = "FILE")]
    system_map: Option<PathBuf>,
    /// Also write an ELF file with this layout's code and symbols, for gdb
    #[arg(long, value_name = "FILE")]
    elf: Option<PathBuf>,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let seed = arguments.seed.given()?.ok_or_else(|| {
        Error::new("the boot's seed is missing")
            .help("give --seed or --seed-file; `jumpjack run --show-seed` prints it")
    })?;
    let wanted: Option<Mode> = (arguments.randomization.as_ref()).and_then(|it| it.parse().ok());
    let booted = super::named_or_default(arguments.kernel.as_deref())?;
    let file = InputFile::open(&booted)?;
    let kernel = Kernel::read(file, None, wanted.unwrap_or(Mode::Fgkaslr))?;
    let needed = wanted.unwrap_or(Mode::Kaslr);
    if kernel.mode() < needed {
        return Err(Error::new(format!("\"{}\" is not prepared for {needed}", booted.display()))
            .help("give the prepared kernel that was booted; `jumpjack kernel prepare` makes the same one again"));
    }
    // Virtual addresses do not depend on the guest's memory.
    let ram = FreeRam::new([PhysAddr(0)..PhysAddr(2 * GIB)]);
    let layout = Layout::choose(&kernel, &ram, &seed)?;
    let read = |path| InputFile::open(path)?.text(MAX_MAP_MIB);
    let system_map = arguments.system_map.as_ref().map(read).transpose()?;
    let symbols = Symbols::new(&kernel, &layout, system_map.as_deref())?;

    if let Some(path) = &arguments.elf {
        let mut inputs = arguments.system_map.iter().chain([&booted]);
        inputs.try_for_each(|input| refuse_to_replace(path, input))?;
        write_atomically(path, &symbols.elf()?, PRIVATE)?;
    }
    let lines = symbols.list().into_iter().map(|symbol| {
        let name = printable(&symbol.name);
        format!("{:016x} {} {name}\n", symbol.address, symbol.kind)
    });
    print(&lines.collect::<String>())
}

const MAX_MAP_MIB: u64 = 256;

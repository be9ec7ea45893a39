//! `jumpjack kernel inspect`.

use std::path::PathBuf;

use jumpjack_base::{InputFile, MIB, MemorySize};
use jumpjack_error::Result;
use jumpjack_machine::MemoryMap;
use jumpjack_rando::prepare::{Census, Facts, OPTIONS, Options, prepare};
use jumpjack_rando::{BzImage, Entropy, Format, Kernel, Mode};

use crate::output::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// A prepared kernel, a vmlinux or a bzImage
    kernel: PathBuf,
    /// The vmlinux.relocs of a vmlinux
    #[arg(long, value_name = "FILE")]
    relocs: Option<PathBuf>,
    /// The guest memory to count physical bases in
    #[arg(long, value_name = "SIZE", default_value = "256")]
    memory: MemorySize,
}

/// Labelled lines, lined up.
#[derive(Default)]
struct Report(String);

impl Report {
    fn line(&mut self, label: &str, text: impl AsRef<str>) {
        self.0 += &format!("{label:<16}{}\n", text.as_ref());
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let memory = MemoryMap::new(arguments.memory.mib.into())?;
    let facts = Facts::read(&arguments.kernel)?;
    let mut report = Report::default();
    report.line("release", facts.release.as_deref().unwrap_or("unknown"));
    let kernel = open(arguments, &mut report)?;
    match &kernel {
        Some(kernel) if kernel.mode() > Mode::None => entropy(kernel, memory, &mut report),
        _ => report.line("entropy", "0 bits"),
    }
    if let Some(census) = kernel.as_ref().and_then(Census::of) {
        fixed_text(&census, &mut report);
    }
    lacking_options(&facts, &mut report);
    print(&report.0)
}

/// Says what the file is and allows, and returns the kernel that the monitor would randomize.
fn open(arguments: &Arguments, report: &mut Report) -> Result<Option<Kernel>> {
    let file = InputFile::open(&arguments.kernel)?;
    if Format::read(&file)? == Format::BzImage {
        report.line("format", "bzImage");
        if !BzImage::read(&file)?.randomizes_itself() {
            report.line("allows", "none: it was built without CONFIG_RANDOMIZE_BASE");
            return Ok(None);
        }
        report.line(
            "allows",
            "kaslr: by its own loader or, faster, after `jumpjack kernel prepare`",
        );
        return prepared(arguments).map(Some);
    }
    let kernel = Kernel::read(file, None, Mode::Fgkaslr)?;
    report.line(
        "format",
        if kernel.is_prepared() {
            "prepared vmlinux"
        } else {
            "vmlinux"
        },
    );
    let kernel = if arguments.relocs.is_some() {
        prepared(arguments)?
    } else {
        kernel
    };
    report.line("allows", match kernel.mode() {
        Mode::None => "none: it has no relocation table; give one with --relocs, or prepare its bzImage or build folder",
        Mode::Kaslr => "kaslr; fgkaslr needs a kernel prepared from its build folder",
        Mode::Fgkaslr => "kaslr, fgkaslr",
    });
    Ok(Some(kernel))
}

fn prepared(arguments: &Arguments) -> Result<Kernel> {
    let mut options = Options::default();
    options.table = arguments.relocs.clone();
    let folder = jumpjack_base::TempFolder::new()?;
    Ok(Kernel::open(folder.write(
        "kernel",
        &prepare(&arguments.kernel, &options)?,
    )?)?)
}

fn entropy(kernel: &Kernel, memory: MemoryMap, report: &mut Report) {
    let (entropy, mib) = (Entropy::of(kernel, &memory.free_ram()), memory.mib());
    let (size, floor) = (kernel.footprint() / MIB, kernel.link_address().0 / MIB);
    let sites = kernel.slid_sites();
    let text = format!("{size} MiB in memory, at or above {floor} MiB; {sites} relocations");
    report.line("size", text);
    let (bits, slots) = (entropy.slide_bits(), entropy.slides);
    report.line("virtual base", format!("{bits:.1} bits ({slots} slots)"));
    let text = match (entropy.physical_bases, entropy.physical_bits()) {
        (0, _) => format!("0 bits: it does not fit in {mib} MiB"),
        (slots, bits) => format!("{bits:.1} bits ({slots} slots in {mib} MiB)"),
    };
    report.line("physical base", text);
    if kernel.mode() == Mode::Fgkaslr {
        let (bits, units) = (entropy.order_bits(), entropy.shuffled_units);
        let sites = kernel.shuffled_sites();
        let text = format!("{bits:.0} bits ({units} pieces of text; {sites} sites)");
        report.line("function order", text);
    }
}

fn fixed_text(census: &Census, report: &mut Report) {
    let (fixed, code) = (census.fixed(), census.code);
    let share = |bytes: u64| format!("{:.2}%", 100.0 * bytes as f64 / f64::from(code.max(1)));
    let text = format!("{fixed} of {code} bytes ({})", share(fixed));
    report.line("fixed text", text);
    let reasons = [
        (census.boot, "boot code, which holds the entry point"),
        (
            census.entry,
            "entry code, which page table isolation maps into every process",
        ),
        (
            census.pinned_thunks,
            "return thunks that a CPU mitigation needs at exact addresses",
        ),
        (
            census.behind_entry,
            "other code that this kernel links behind the entry code",
        ),
    ];
    for (bytes, reason) in reasons.into_iter().filter(|&(bytes, _)| bytes > 0) {
        report.line("", format!("{bytes:>7}  {reason}"));
    }
    let (blocks, part) = (census.in_blocks, share(census.in_blocks.into()));
    let text = format!("{blocks} bytes ({part}): assembly files, and ranges such as .sched.text");
    report.line("moved in blocks", text);
}

fn lacking_options(facts: &Facts, report: &mut Report) {
    let mut lacking = OPTIONS
        .iter()
        .filter(|option| !facts.built_in.contains(option))
        .peekable();
    if lacking.peek().is_none() {
        return report.line("lacks", "nothing");
    }
    report.line("lacks", "these options, or has them only as modules:");
    for option in lacking {
        report.line("", format!("{}, for {}", option.name, option.needed_for));
    }
}

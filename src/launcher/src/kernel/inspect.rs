//! `jumpjack kernel inspect`, and its report in words.

use std::path::PathBuf;

use jumpjack_base::{MIB, MemorySize};
use jumpjack_error::Result;
use jumpjack_machine::MemoryMap;
use jumpjack_rando::Mode;

use super::inspection::{Bases, FileFormat, FunctionOrder, Inspection, LackingOption, Text};
use crate::json;
use crate::output::print;

#[derive(clap::Args)]
pub struct Arguments {
    /// A prepared kernel, a vmlinux or a bzImage [default: the one that `run` boots]
    kernel: Option<PathBuf>,
    /// The vmlinux.relocs of a vmlinux
    #[arg(long, value_name = "FILE", requires = "kernel")]
    relocs: Option<PathBuf>,
    /// The guest memory to count physical bases in
    #[arg(long, value_name = "SIZE", default_value = "256")]
    memory: MemorySize,
    /// Print one JSON object, for programs
    #[arg(long)]
    json: bool,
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
    let path = super::named_or_default(arguments.kernel.as_deref())?;
    let found = Inspection::of(&path, arguments.relocs.as_deref(), memory)?;
    if arguments.json {
        return json::print(&found);
    }
    let mut report = Report::default();
    report.line("release", found.release.as_deref().unwrap_or("unknown"));
    format_and_modes(&found, &mut report);
    match &found.bases {
        Some(it) => bases(it, found.memory_mib, &mut report),
        None => report.line("entropy", "0 bits"),
    }
    if let Some(FunctionOrder {
        pieces,
        sites,
        bits,
    }) = found.function_order
    {
        let text = format!("{bits:.0} bits ({pieces} pieces of text; {sites} sites)");
        report.line("function order", text);
    }
    if let Some(text) = &found.text {
        fixed_text(text, &mut report);
    }
    lacking_options(&found.lacks, &mut report);
    print(&report.0)
}

fn format_and_modes(found: &Inspection, report: &mut Report) {
    let format = match found.format {
        FileFormat::BzImage => "bzImage",
        FileFormat::Vmlinux => "vmlinux",
        FileFormat::Prepared => "prepared vmlinux",
    };
    report.line("format", format);
    report.line("allows", match (found.format, found.allows) {
        (FileFormat::BzImage, Mode::None) => "none: it was built without CONFIG_RANDOMIZE_BASE",
        (FileFormat::BzImage, _) => "kaslr: by its own loader or, faster, after `jumpjack kernel prepare`",
        (_, Mode::None) => "none: it has no relocation table; give one with --relocs, or prepare its bzImage or build folder",
        (_, Mode::Kaslr) => "kaslr; fgkaslr needs a kernel prepared from its build folder",
        (_, Mode::Fgkaslr) => "kaslr, fgkaslr",
    });
}

fn bases(bases: &Bases, mib: u64, report: &mut Report) {
    let (size, floor) = (bases.size_bytes / MIB, bases.lowest_address / MIB);
    let sites = bases.relocations;
    let text = format!("{size} MiB in memory, at or above {floor} MiB; {sites} relocations");
    report.line("size", text);
    let (bits, slots) = (bases.virtual_bits, bases.virtual_slots);
    report.line("virtual base", format!("{bits:.1} bits ({slots} slots)"));
    let text = match (bases.physical_slots, bases.physical_bits) {
        (0, _) => format!("0 bits: it does not fit in {mib} MiB"),
        (slots, bits) => format!("{bits:.1} bits ({slots} slots in {mib} MiB)"),
    };
    report.line("physical base", text);
}

fn fixed_text(text: &Text, report: &mut Report) {
    let (fixed, code) = (text.fixed_bytes, text.total_bytes);
    let share = |bytes: u64| format!("{:.2}%", 100.0 * bytes as f64 / f64::from(code.max(1)));
    let words = format!("{fixed} of {code} bytes ({})", share(fixed));
    report.line("fixed text", words);
    let reasons = [
        (text.boot_bytes, "boot code, which holds the entry point"),
        (
            text.entry_bytes,
            "entry code, which page table isolation maps into every process",
        ),
        (
            text.pinned_thunk_bytes,
            "return thunks that a CPU mitigation needs at exact addresses",
        ),
        (
            text.behind_entry_bytes,
            "other code that this kernel links behind the entry code",
        ),
    ];
    for (bytes, reason) in reasons.into_iter().filter(|&(bytes, _)| bytes > 0) {
        report.line("", format!("{bytes:>7}  {reason}"));
    }
    let blocks = text.moved_in_blocks_bytes;
    let part = share(blocks.into());
    let words = format!("{blocks} bytes ({part}): assembly files, and ranges such as .sched.text");
    report.line("moved in blocks", words);
}

fn lacking_options(lacks: &[LackingOption], report: &mut Report) {
    if lacks.is_empty() {
        return report.line("lacks", "nothing");
    }
    report.line("lacks", "these options, or has them only as modules:");
    for LackingOption { option, needed_for } in lacks {
        report.line("", format!("{option}, for {needed_for}"));
    }
}

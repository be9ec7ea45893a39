//! Everything slow or doubtful, done once: unpacking, checking, and planning a shuffle.
//!
//! ```
//! use jumpjack_rando::prepare::{Options, prepare};
//! use jumpjack_rando::{Kernel, Mode};
//!
//! # let folder = tempfile::tempdir()?;
//! # let (vmlinuz, output) = (folder.path().join("vmlinuz"), folder.path().join("prepared"));
//! # use jumpjack_rando::sample::{Sample, bzimage};
//! # std::fs::write(&vmlinuz, bzimage(&Sample::new().payload()))?;
//! std::fs::write(&output, prepare(&vmlinuz, &Options::default())?)?;
//! assert_eq!(Kernel::open(&output)?.mode(), Mode::Kaslr);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod census;
mod contents;
pub(crate) mod elf_writer;
mod facts;
pub(crate) mod functions;
mod gaps;
mod symbols;
mod unpack;
mod vmlinux;

use std::path::{Path, PathBuf};

pub use census::Census;
pub(crate) use contents::assemble;
pub use facts::{ConfigOption, Facts, OPTIONS};
pub use symbols::{Symbol, Symbols};
pub use unpack::unpack;
pub(crate) use vmlinux::Vmlinux;

use crate::InputFile;
use crate::buffer::Buffer;
use crate::error::{ErrorKind, Result};
use crate::file::KernelFile;
use crate::section::Section;
use crate::table::{Misfits, Table};

/// Where a kernel build leaves its table.
const TABLE_IN_BUILD: &str = "arch/x86/boot/compressed/vmlinux.relocs";

/// How to prepare a kernel.
#[derive(Debug, Default, Clone)]
#[non_exhaustive]
pub struct Options {
    /// The `vmlinux.relocs` of a vmlinux, if it is not beside it or where the build left it.
    pub table: Option<PathBuf>,
    /// Leave the functions of a build folder's kernel in their order.
    pub kaslr_only: bool,
}

/// Returns the bytes of a prepared kernel. `input` is a bzImage or a vmlinux, which get KASLR, or
/// the folder that a kernel was built in, which gets function shuffling too.
pub fn prepare(input: &Path, options: &Options) -> Result<Vec<u8>> {
    let build_folder = input.is_dir().then_some(input);
    let path = build_folder.map_or_else(|| input.to_owned(), linked_in);
    let prepare = || {
        let kernel = Vmlinux::open(&path)?;
        let section = Section::find(kernel.file.as_slice(), &kernel.image)?;
        let old = section.map(|section| contents::read_back(&kernel, &section));
        let (old_table, old_plan) = old.transpose()?.unzip();
        let table = find_table(&kernel, old_table, &path, options)?;
        let plan = match build_folder {
            _ if options.kaslr_only => None,
            Some(folder) => Some(functions::plan(folder, &kernel)?),
            None => old_plan.flatten(),
        };
        assemble(&kernel, &table, plan.as_ref())
    };
    prepare().map_err(|error| error.about(&path))
}

/// Newer builds strip the relocations from `vmlinux`, and keep what the linker wrote beside it.
fn linked_in(build_folder: &Path) -> PathBuf {
    let unstripped = build_folder.join("vmlinux.unstripped");
    if unstripped.exists() {
        unstripped
    } else {
        build_folder.join("vmlinux")
    }
}

fn find_table(
    kernel: &Vmlinux,
    own: Option<Table>,
    path: &Path,
    options: &Options,
) -> Result<Table> {
    let from_file = |path: &Path| {
        let file = InputFile::open(path)?;
        proven(
            kernel,
            Table::read(&file, &kernel.image, kernel.file.as_slice())?,
        )
        .map_err(|error| file.blame(error))
    };
    if let Some(path) = &options.table {
        return from_file(path);
    }
    if let Some(table) = own {
        return proven(kernel, table);
    }
    if !kernel.appended().is_empty() {
        return table_from_bytes(kernel, kernel.appended());
    }
    let nearby = [
        path.with_added_extension("relocs"),
        path.with_file_name(TABLE_IN_BUILD),
    ];
    match nearby
        .iter()
        .find(|table| !kernel.was_packed && table.exists())
    {
        Some(table) => from_file(table),
        None => Err(ErrorKind::NoTable.into()),
    }
}

pub(crate) fn table_from_bytes(kernel: &Vmlinux, bytes: &[u8]) -> Result<Table> {
    let words = Buffer::holding(bytes)?;
    proven(
        kernel,
        Table::parse(words, &kernel.image, kernel.file.as_slice())?,
    )
}

/// Holds every site against the bytes there, and the bytes against the sites, so that no boot has to.
fn proven(kernel: &Vmlinux, table: Table) -> Result<Table> {
    Misfits::among(table.sites(), &kernel.image, &kernel.loaded, 0).judge(table.len())?;
    gaps::check(kernel, &table)?;
    Ok(table)
}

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
pub(crate) mod elf_writer;
mod facts;
pub(crate) mod functions;
mod gaps;
mod symbols;
mod unpack;
mod vmlinux;

use std::path::{Path, PathBuf};

use zerocopy::{FromBytes, IntoBytes};

pub use census::Census;
pub use facts::{ConfigOption, Facts, OPTIONS};
pub use symbols::{Symbol, Symbols};
pub use unpack::unpack;
pub(crate) use vmlinux::Vmlinux;

use crate::InputFile;
use crate::address::Slide;
use crate::buffer::Buffer;
use crate::bytes::word;
use crate::error::{ErrorKind, Result};
use crate::file::KernelFile;
use crate::kernel::MAX_ZERO_RUNS;
use crate::section::{self, Part, Section};
use crate::shuffle::{PLAN_ARRAYS, Places, SymbolEncoding};
use crate::table::Table;

/// Where a kernel build leaves its table.
const TABLE_IN_BUILD: &str = "arch/x86/boot/compressed/vmlinux.relocs";
/// Shorter runs of zeros are copied like anything else.
const SHORTEST_ZERO_RUN: usize = 128 << 10;
const PAGE: usize = 4096;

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
        let old_section = Section::find(kernel.file.as_slice(), &kernel.image)?;
        let table = find_table(&kernel, old_section.as_ref(), &path, options)?;
        let plan = match (build_folder, old_section) {
            _ if options.kaslr_only => Vec::new(),
            (Some(folder), _) => functions::plan(folder, &kernel)?,
            (None, Some(section)) if section.has(Part::Functions) => {
                let (words, arrays) =
                    section.read::<PLAN_ARRAYS>(kernel.file.as_slice(), Part::Functions)?;
                arrays.map(|array| words.words()[array].to_vec()).into()
            }
            (None, _) => Vec::new(),
        };
        assemble(&kernel, &table, &plan)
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

/// The oldest format that can hold `plan`, so that older releases boot all that they are able to.
fn format_of(plan: &[&[u32]]) -> u32 {
    let places = plan
        .first()
        .and_then(|it| Places::ref_from_bytes(it.as_bytes()).ok());
    if places.is_some_and(|it| it.symbol_encoding == SymbolEncoding::FromRow as u32) {
        2
    } else {
        1
    }
}

pub(crate) fn assemble(kernel: &Vmlinux, table: &Table, plan: &[Vec<u32>]) -> Result<Vec<u8>> {
    let lists = table.lists();
    let plan: Vec<&[u32]> = plan.iter().map(Vec::as_slice).collect();
    let section = section::encode(
        format_of(&plan),
        [
            &[lists.wide, lists.inverse, lists.narrow, &zero_runs(kernel)],
            &plan,
        ],
    );
    elf_writer::with_section(kernel, &section)
}

fn find_table(
    kernel: &Vmlinux,
    section: Option<&Section>,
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
    if let Some(section) = section {
        let (words, [wide, inverse, narrow, _]) =
            section.read(kernel.file.as_slice(), Part::Bases)?;
        return proven(
            kernel,
            Table::new(words, [wide, inverse, narrow], &kernel.image)?,
        );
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
    let mut words = Buffer::new(bytes.len())?;
    words.copy_from_slice(bytes);
    proven(
        kernel,
        Table::parse(words, &kernel.image, kernel.file.as_slice())?,
    )
}

/// Holds every site against the bytes there, and the bytes against the sites, so that no boot has to.
fn proven(kernel: &Vmlinux, table: Table) -> Result<Table> {
    let everywhere = |_| 0..kernel.loaded.len();
    table
        .apply(
            &kernel.image,
            Slide(0),
            &mut kernel.loaded.clone(),
            0,
            everywhere,
        )
        .judge(table.len())?;
    gaps::check(kernel, &table)?;
    Ok(table)
}

/// Start and end offsets of the long runs of zero pages, which a boot need not copy.
fn zero_runs(kernel: &Vmlinux) -> Vec<u32> {
    let mut runs: Vec<[usize; 2]> = Vec::new();
    for (start, page) in (0..).step_by(PAGE).zip(kernel.loaded.chunks(PAGE)) {
        let end = start + page.len();
        if page.iter().any(|&byte| byte != 0) || (start..end).contains(&kernel.image.entry) {
            continue;
        }
        match runs.last_mut() {
            Some([_, last_end]) if *last_end == start => *last_end = end,
            _ => runs.push([start, end]),
        }
    }
    runs.retain(|[start, end]| end - start >= SHORTEST_ZERO_RUN);
    runs.into_iter()
        .take(MAX_ZERO_RUNS)
        .flatten()
        .map(word)
        .collect()
}

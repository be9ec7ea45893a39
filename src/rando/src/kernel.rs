//! A kernel that has been read and checked.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::InputFile;
use crate::PhysAddr;
use crate::address::SLOT_SIZE;
use crate::error::{Error, ErrorKind, Result};
use crate::file::Format;
use crate::file::KernelFile;
use crate::image::{Extent, Image, without};
use crate::section::{Part, Section};
use crate::shuffle::Plan;
use crate::table::Table;

/// No real kernel has nearly so many runs of zeros; the limit bounds the work of skipping them.
pub(crate) const MAX_ZERO_RUNS: usize = 256;

/// How much of a layout is random, from weakest to strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Mode {
    /// The kernel runs where it was linked.
    None,
    /// A random virtual slide and physical base.
    Kaslr,
    /// Those, and a random order of functions.
    Fgkaslr,
}

impl fmt::Display for Mode {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::None => "none",
            Self::Kaslr => "kaslr",
            Self::Fgkaslr => "fgkaslr",
        })
    }
}

impl FromStr for Mode {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut modes = [Self::None, Self::Kaslr, Self::Fgkaslr].into_iter();
        modes
            .find(|mode| mode.to_string() == text)
            .ok_or_else(|| ErrorKind::BadMode(text.into()).into())
    }
}

/// An uncompressed kernel, with every place to be patched known to lie inside it.
#[derive(Debug)]
pub struct Kernel {
    pub(crate) file: InputFile,
    pub(crate) image: Image,
    /// The segments, less what is known to be zero.
    pub(crate) extents: Vec<Extent>,
    pub(crate) table: Option<Table>,
    /// Set where the table came in a file of its own, and has yet to be held against the code.
    pub(crate) unproven_table: Option<PathBuf>,
    pub(crate) plan: Option<Plan>,
    section: Option<Section>,
}

impl Kernel {
    /// Opens a vmlinux, prepared or not, for the strongest randomization that it allows.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::read(InputFile::open(path)?, None, Mode::Fgkaslr)
    }

    /// Reads a vmlinux and, if given, its `vmlinux.relocs`, for no more randomization than `limit`.
    /// The kernel may allow less: a caller that needs a certain mode checks [`Kernel::mode`].
    ///
    /// ```
    /// use jumpjack_rando::{InputFile, Kernel, Mode};
    ///
    /// # let folder = tempfile::tempdir()?;
    /// # let (vmlinux, relocs) = (folder.path().join("vmlinux"), folder.path().join("relocs"));
    /// # let sample = jumpjack_rando::sample::Sample::new();
    /// # std::fs::write(&vmlinux, sample.elf())?;
    /// # std::fs::write(&relocs, sample.table())?;
    /// let table = InputFile::open(relocs)?;
    /// let kernel = Kernel::read(InputFile::open(vmlinux)?, Some(&table), Mode::Fgkaslr)?;
    /// assert_eq!(kernel.mode(), Mode::Kaslr);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn read(file: InputFile, table: Option<&InputFile>, limit: Mode) -> Result<Self> {
        let path = file.path().to_owned();
        Self::parse(file, table, limit).map_err(|error| error.about(&path))
    }

    fn parse(file: InputFile, table_file: Option<&InputFile>, limit: Mode) -> Result<Self> {
        if Format::read(&file)? == Format::BzImage {
            return Err(ErrorKind::StillPacked.into());
        }
        let image = Image::read(&file)?;
        let section = Section::find(&file, &image)?;
        let mut kernel = Self {
            extents: without(
                &image.segments,
                image.blank_sections().into_iter().take(MAX_ZERO_RUNS),
            ),
            table: None,
            unproven_table: None,
            plan: None,
            section: None,
            file,
            image,
        };
        if let Some(section) = &section {
            kernel.read_bases(section, limit)?;
        }
        kernel.section = section;
        if limit >= Mode::Fgkaslr {
            kernel.allow_shuffling()?;
        }
        if let Some(table_file) = table_file.filter(|_| limit > Mode::None) {
            kernel.read_table(table_file)?;
        }
        Ok(kernel)
    }

    fn read_bases(&mut self, section: &Section, limit: Mode) -> Result<()> {
        let (words, [wide, inverse, narrow, zero_runs]) = section.read(&self.file, Part::Bases)?;
        let (zero_runs, _) = words.words()[zero_runs].as_chunks::<2>();
        let zero_runs = zero_runs
            .iter()
            .take(MAX_ZERO_RUNS)
            .map(|&[start, end]| start as usize..end as usize);
        self.extents = without(&self.image.segments, zero_runs);
        if limit >= Mode::Kaslr {
            let table = Table::new(words, [wide, inverse, narrow], &self.image);
            self.table = Some(
                table.map_err(|_| ErrorKind::BadSection("it lists places outside the kernel"))?,
            );
        }
        Ok(())
    }

    /// Raises a limit of [`Mode::Kaslr`] to [`Mode::Fgkaslr`], if the kernel was prepared for that.
    ///
    /// This is most of the work of opening a kernel, and a seed gives the same bases with it as
    /// without. So a monitor can choose those first, and get the memory ready meanwhile.
    pub fn allow_shuffling(&mut self) -> Result<()> {
        if self.mode() == Mode::Kaslr
            && self.is_shuffleable()
            && let Some(section) = &self.section
        {
            let read = section.read(&self.file, Part::Functions);
            let plan = read.and_then(|(words, arrays)| Plan::new(words, arrays, &self.image));
            self.plan = Some(plan.map_err(|error| self.file.blame(error))?);
        }
        Ok(())
    }

    /// Whether it was prepared for [`Mode::Fgkaslr`], whatever limit it was read with.
    pub fn is_shuffleable(&self) -> bool {
        self.section
            .as_ref()
            .is_some_and(|it| it.has(Part::Functions))
    }

    fn read_table(&mut self, file: &InputFile) -> Result<()> {
        let table = Table::read(file, &self.image, &self.file)?;
        match &self.table {
            Some(own) if own.lists() == table.lists() => {}
            Some(_) => {
                return Err(file.blame(ErrorKind::ForeignTable(
                    "the kernel is prepared, and has a different table in it".into(),
                )));
            }
            None => {
                self.table = Some(table);
                self.unproven_table = Some(file.path().to_owned());
            }
        }
        Ok(())
    }

    /// The randomization that its layouts get.
    pub fn mode(&self) -> Mode {
        match (&self.table, &self.plan) {
            (None, _) => Mode::None,
            (Some(_), None) => Mode::Kaslr,
            (Some(_), Some(_)) => Mode::Fgkaslr,
        }
    }

    /// Whether `jumpjack kernel prepare` wrote this file.
    pub fn is_prepared(&self) -> bool {
        self.section.is_some()
    }

    /// The physical address that it was linked for, and the lowest that it is put at.
    pub fn link_address(&self) -> PhysAddr {
        self.image.link_address
    }

    /// The bytes of RAM that it takes, in whole slots.
    pub fn footprint(&self) -> u64 {
        (self.image.size as u64).next_multiple_of(SLOT_SIZE)
    }

    /// How many places the slide changes.
    pub fn slid_sites(&self) -> usize {
        self.table.as_ref().map_or(0, Table::len)
    }

    /// How many places a new order of functions changes, the rebuilt tables aside.
    pub fn shuffled_sites(&self) -> usize {
        self.plan.as_ref().map_or(0, |plan| plan.sites().len())
    }
}

//! A kernel that has been read and checked.

use std::fmt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use crate::address::SLOT_SIZE;
use crate::error::{Error, ErrorKind, Result};
use crate::file::{Format, KernelFile};
use crate::image::Image;
use crate::index::Index;
use crate::pieces::{self, MAX_RUNS, Piece, Run};
use crate::section::{Part, Section};
use crate::shuffle::Plan;
use crate::table::Table;
use crate::{InputFile, PhysAddr};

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

/// An uncompressed kernel whose headers are sound.
#[derive(Debug)]
pub struct Kernel {
    pub(crate) file: InputFile,
    pub(crate) image: Image,
    /// All of the segments, in ascending order.
    pub(crate) pieces: Vec<Piece>,
    /// Nothing, if the kernel is not to be randomized.
    pub(crate) relocations: Option<Relocations>,
    /// Set where the table came in a file of its own, and has yet to be held against the code.
    pub(crate) unproven_table: Option<PathBuf>,
    pub(crate) plan: Option<Plan>,
    is_prepared: bool,
}

/// Where a kernel's sites are.
#[derive(Debug)]
pub(crate) enum Relocations {
    /// In memory: in this table, and in the plan.
    Listed(Table),
    /// In the file, piece by piece.
    Indexed(Index),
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
        let plan = (section.as_ref())
            .filter(|section| limit >= Mode::Fgkaslr && section.has(Part::Functions))
            .map(|section| Plan::read(&file, section, &image))
            .transpose()?;
        let given = (table_file.filter(|_| limit > Mode::None))
            .map(|given| Table::read(given, &image, &file).map(|table| (given, table)))
            .transpose()?;
        let agree_with = |own: &Table| match &given {
            Some((given, table)) if table.sites().slid() != own.sites().slid() => {
                Err(given.blame(ErrorKind::ForeignTable(
                    "the kernel is prepared, and has a different table in it".into(),
                )))
            }
            _ => Ok(()),
        };
        let cut = |runs: &[Run], table: Option<&Table>| {
            let sites = table.map(|table| table.sites_with(plan.as_ref()));
            pieces::cut(&image, runs, plan.as_ref(), sites.unwrap_or_default())
        };

        let mut unproven_table = None;
        let (pieces, relocations) = match &section {
            Some(section) if section.is_indexed() => {
                let (index, pieces) = Index::read(&file, section, &image)?;
                if given.is_some() {
                    agree_with(&index.join(&file, &image)?.0)?;
                }
                (pieces, Some(Relocations::Indexed(index)))
            }
            Some(section) => {
                let (table, runs) = section.listed_bases(&file, &image)?;
                agree_with(&table)?;
                (cut(&runs, Some(&table)), Some(Relocations::Listed(table)))
            }
            None => {
                let blank = image.blank_sections().into_iter().take(MAX_RUNS);
                let runs: Vec<Run> = blank.map(|offsets| (offsets, 0)).collect();
                let (given, table) = given.unzip();
                unproven_table = given.map(|given| given.path().to_owned());
                (cut(&runs, table.as_ref()), table.map(Relocations::Listed))
            }
        };
        let mut rebuilt = plan.iter().flat_map(Plan::rebuilt_ranges);
        if rebuilt.any(|(offsets, _)| pieces::making_up(&pieces, &offsets).is_none()) {
            return Err(ErrorKind::BadSection("its index does not fit its plan").into());
        }
        Ok(Self {
            relocations: relocations.filter(|_| limit > Mode::None),
            is_prepared: section.is_some(),
            file,
            image,
            pieces,
            unproven_table,
            plan,
        })
    }

    /// The randomization that its layouts get.
    pub fn mode(&self) -> Mode {
        match (&self.relocations, &self.plan) {
            (None, _) => Mode::None,
            (Some(_), None) => Mode::Kaslr,
            (Some(_), Some(_)) => Mode::Fgkaslr,
        }
    }

    /// Whether `jumpjack kernel prepare` wrote this file.
    pub fn is_prepared(&self) -> bool {
        self.is_prepared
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
        match &self.relocations {
            None => 0,
            Some(Relocations::Listed(table)) => table.len(),
            Some(Relocations::Indexed(index)) => index.count(0..3),
        }
    }

    /// How many places a new order of functions changes, the rebuilt tables aside.
    pub fn shuffled_sites(&self) -> usize {
        match (&self.plan, &self.relocations) {
            (None, _) => 0,
            (Some(_), Some(Relocations::Indexed(index))) => index.count(3..4),
            (Some(plan), _) => plan.sites().len(),
        }
    }
}

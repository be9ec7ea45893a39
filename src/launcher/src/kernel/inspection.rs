//! What `jumpjack kernel inspect` finds. These are also its JSON fields, which docs/kernels.md lists.

use std::path::Path;

use jumpjack_base::{InputFile, TempFolder};
use jumpjack_error::Result;
use jumpjack_machine::MemoryMap;
use jumpjack_rando::prepare::{Census, Facts, OPTIONS, Options, prepare};
use jumpjack_rando::{BzImage, Entropy, Format, Kernel, Mode};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct Inspection {
    pub path: String,
    pub release: Option<String>,
    pub format: FileFormat,
    /// The strongest mode.
    #[serde(serialize_with = "by_name")]
    pub allows: Mode,
    pub memory_mib: u64,
    pub bases: Option<Bases>,
    pub function_order: Option<FunctionOrder>,
    pub text: Option<Text>,
    pub lacks: Vec<LackingOption>,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    BzImage,
    Vmlinux,
    Prepared,
}

#[derive(Serialize)]
pub struct Bases {
    pub size_bytes: u64,
    pub lowest_address: u64,
    pub relocations: usize,
    pub virtual_slots: u32,
    pub virtual_bits: f64,
    pub physical_slots: u32,
    pub physical_bits: f64,
}

#[derive(Serialize)]
pub struct FunctionOrder {
    pub pieces: usize,
    pub sites: usize,
    pub bits: f64,
}

#[derive(Serialize)]
pub struct Text {
    pub total_bytes: u32,
    pub fixed_bytes: u64,
    pub boot_bytes: u32,
    pub entry_bytes: u32,
    pub pinned_thunk_bytes: u32,
    pub behind_entry_bytes: u32,
    pub moved_in_blocks_bytes: u32,
}

#[derive(Serialize)]
pub struct LackingOption {
    pub option: &'static str,
    pub needed_for: &'static str,
}

impl Inspection {
    pub fn of(path: &Path, relocs: Option<&Path>, memory: MemoryMap) -> Result<Self> {
        let facts = Facts::read(path)?;
        let (format, kernel) = open(path, relocs)?;
        let allowing = |mode| kernel.as_ref().filter(|it| it.mode() >= mode);
        let entropy = |kernel| Entropy::of(kernel, &memory.free_ram());
        let lacking = OPTIONS.iter().filter(|it| !facts.built_in.contains(it));
        let lacking = lacking.map(|option| LackingOption {
            option: option.name,
            needed_for: option.needed_for,
        });
        Ok(Self {
            path: path.to_string_lossy().into(),
            lacks: lacking.collect(),
            release: facts.release,
            format,
            allows: kernel.as_ref().map_or(Mode::None, Kernel::mode),
            memory_mib: memory.mib(),
            bases: allowing(Mode::Kaslr).map(|it| bases(it, entropy(it))),
            function_order: allowing(Mode::Fgkaslr).map(|it| function_order(it, entropy(it))),
            text: kernel.as_ref().and_then(Census::of).map(|it| text(&it)),
        })
    }
}

fn by_name<S: Serializer>(mode: &Mode, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(mode)
}

/// Says what the file is, and returns the kernel that the monitor would randomize.
fn open(path: &Path, relocs: Option<&Path>) -> Result<(FileFormat, Option<Kernel>)> {
    let file = InputFile::open(path)?;
    if Format::read(&file)? == Format::BzImage {
        let is_relocatable = BzImage::read(&file)?.randomizes_itself();
        let kernel = is_relocatable.then(|| prepared(path, relocs));
        return Ok((FileFormat::BzImage, kernel.transpose()?));
    }
    let kernel = Kernel::read(file, None, Mode::Fgkaslr)?;
    let format = match kernel.is_prepared() {
        true => FileFormat::Prepared,
        false => FileFormat::Vmlinux,
    };
    let kernel = relocs.map_or(Ok(kernel), |_| prepared(path, relocs))?;
    Ok((format, Some(kernel)))
}

fn prepared(path: &Path, relocs: Option<&Path>) -> Result<Kernel> {
    let mut options = Options::default();
    options.table = relocs.map(Into::into);
    let folder = TempFolder::new()?;
    let file = folder.write("kernel", &prepare(path, &options)?)?;
    Ok(Kernel::open(file)?)
}

fn bases(kernel: &Kernel, entropy: Entropy) -> Bases {
    Bases {
        size_bytes: kernel.footprint(),
        lowest_address: kernel.link_address().0,
        relocations: kernel.slid_sites(),
        virtual_slots: entropy.slides,
        virtual_bits: entropy.slide_bits(),
        physical_slots: entropy.physical_bases,
        physical_bits: entropy.physical_bits(),
    }
}

fn function_order(kernel: &Kernel, entropy: Entropy) -> FunctionOrder {
    FunctionOrder {
        pieces: entropy.shuffled_units,
        sites: kernel.shuffled_sites(),
        bits: entropy.order_bits(),
    }
}

fn text(census: &Census) -> Text {
    Text {
        total_bytes: census.code,
        fixed_bytes: census.fixed(),
        boot_bytes: census.boot,
        entry_bytes: census.entry,
        pinned_thunk_bytes: census.pinned_thunks,
        behind_entry_bytes: census.behind_entry,
        moved_in_blocks_bytes: census.in_blocks,
    }
}

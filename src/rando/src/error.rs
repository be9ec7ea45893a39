//! Everything that can be wrong with a kernel, its table or the memory given to it.

use std::path::{Path, PathBuf};
use std::{fmt, io};

/// A result of this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A cause, and the file that it concerns. No error holds a seed or a chosen address.
#[derive(Debug)]
pub struct Error {
    file: Option<PathBuf>,
    kind: ErrorKind,
}

/// The cause of an [`Error`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message is its variant's description")]
pub enum ErrorKind {
    #[error("{0}")]
    Io(#[from] io::Error),
    /// It names its file itself.
    #[error("{0}")]
    Input(#[from] jumpjack_error::Error),
    #[error("{what} is larger than the limit of {limit_mib} MiB")]
    TooLarge { what: &'static str, limit_mib: u64 },
    #[error("reading it takes {needs_mib} MiB of memory, which this process cannot get")]
    OutOfMemory { needs_mib: u64 },
    #[error("it is {0}, not a Linux kernel")]
    NotAKernel(&'static str),
    #[error("it is built for {0}, not x86-64")]
    ForeignArchitecture(String),
    #[error("it is cut short: it has {has} bytes and needs {needs}")]
    Cut { has: u64, needs: u64 },
    #[error("it is damaged: {0}")]
    Damaged(String),
    #[error("it is a bzImage, whose kernel is still packed")]
    StillPacked,
    #[error("its boot protocol {0} has no 64-bit entry")]
    OldBootProtocol(String),
    #[error("it has no relocation table")]
    NoTable,
    #[error("it is not a whole relocation table: {0}")]
    BadTable(&'static str),
    #[error(
        "it is not a whole relocation table: its list of {list} sites leaves out a run of them, from offset {from:#x} of the kernel"
    )]
    MissingSites { list: &'static str, from: usize },
    #[error("it is the relocation table of another kernel: {0}")]
    ForeignTable(String),
    #[error(
        "it is an fgkaslr table of the paper's patched Linux, with PC-relative sites in its list of inverse ones"
    )]
    PatchedLinuxTable,
    #[error("what `jumpjack kernel prepare` added to it is damaged: {0}")]
    BadSection(&'static str),
    #[error("it was prepared in format {found}, and this release reads up to format {known}")]
    NewerSection { found: u32, known: u32 },
    #[error("its functions cannot be shuffled: {0}")]
    NotShuffleable(String),
    #[error(
        "the kernel needs {size_mib} MiB of free RAM in one piece at or above {floor_mib} MiB, and the guest has none"
    )]
    NoRoom { size_mib: u64, floor_mib: u64 },
    #[error("the layout was chosen for another kernel or other memory")]
    ForeignLayout,
    #[error("it is stripped of its symbols")]
    NoSymbols,
    #[error("it is not this kernel's System.map: {0}")]
    BadSystemMap(String),
    #[error("a seed is 64 hex digits, and this one {0}")]
    BadSeed(String),
    #[error("\"{0}\" is not a kind of randomization")]
    BadMode(String),
}

impl Error {
    /// The cause.
    pub fn kind(&self) -> &ErrorKind {
        &self.kind
    }

    /// The way out.
    pub fn help(&self) -> &str {
        use ErrorKind as Kind;
        match &self.kind {
            Kind::Input(error) => error.way_out().unwrap_or_default(),
            Kind::Io(_) => "check the path and its permissions",
            Kind::TooLarge { .. } => "check that this is the right file",
            Kind::OutOfMemory { .. } => {
                "check that this is the right file, or raise the limit on memory"
            }
            Kind::NotAKernel(_) | Kind::ForeignArchitecture(_) | Kind::OldBootProtocol(_) => {
                "give an x86-64 vmlinux or bzImage; kernels/build makes one"
            }
            Kind::Cut { .. } | Kind::Damaged(_) => "copy, download or build the kernel again",
            Kind::StillPacked => "unpack it with `jumpjack kernel prepare`",
            Kind::NoTable => {
                "build the kernel with CONFIG_RANDOMIZE_BASE=y, and give its bzImage, or its vmlinux \
                 with arch/x86/boot/compressed/vmlinux.relocs"
            }
            Kind::BadTable(_) | Kind::MissingSites { .. } | Kind::ForeignTable(_) => {
                "use arch/x86/boot/compressed/vmlinux.relocs from the build that made this kernel"
            }
            Kind::PatchedLinuxTable => {
                "use the paper's kaslr kernel and table, or build a shuffleable kernel with kernels/build"
            }
            Kind::BadSection(_) => "prepare the original kernel again",
            Kind::NewerSection { .. } => {
                "upgrade jumpjack, or prepare the original kernel with this release"
            }
            Kind::NotShuffleable(_) => {
                "use --kaslr-only to randomize the bases alone, or build a kernel with kernels/build"
            }
            Kind::NoRoom { .. } => {
                "give the guest more memory, a smaller initrd, or a looser mem= or memmap="
            }
            Kind::ForeignLayout => "choose the layout for this kernel, within this memory",
            Kind::NoSymbols | Kind::BadSystemMap(_) => {
                "give the System.map of this kernel's build with --system-map; Debian's is in the -dbg package"
            }
            Kind::BadSeed(_) => "make one with `openssl rand -hex 32`",
            Kind::BadMode(_) => "use auto, none, kaslr or fgkaslr",
        }
    }

    /// Names the file, unless the error already names one.
    #[must_use]
    pub(crate) fn about(mut self, file: &Path) -> Self {
        if !matches!(self.kind, ErrorKind::Input(_)) {
            self.file.get_or_insert_with(|| file.to_owned());
        }
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(file) = &self.file {
            write!(formatter, "cannot use \"{}\": ", file.display())?;
        }
        self.kind.fmt(formatter)
    }
}

impl std::error::Error for Error {}

impl<K: Into<ErrorKind>> From<K> for Error {
    fn from(kind: K) -> Self {
        Self {
            file: None,
            kind: kind.into(),
        }
    }
}

impl From<Error> for jumpjack_error::Error {
    fn from(error: Error) -> Self {
        use jumpjack_error::ErrorKind as Kind;
        let kind = match &error.kind {
            ErrorKind::Input(error) => error.kind(),
            ErrorKind::Io(error) => error.kind().into(),
            ErrorKind::OutOfMemory { .. } | ErrorKind::NoRoom { .. } => Kind::Exhausted,
            ErrorKind::NewerSection { .. } => Kind::Unsupported,
            _ => Kind::Invalid,
        };
        Self::new(&error).help(error.help()).with_kind(kind)
    }
}

pub(crate) fn damaged(how: impl fmt::Display) -> Error {
    ErrorKind::Damaged(how.to_string()).into()
}

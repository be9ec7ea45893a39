//! What a machine is made of. Files are open, and values cannot be out of range.

use std::path::PathBuf;

use jumpjack_error::{Error, Result};
use jumpjack_rando::{InputFile, Mode, Seed};

use crate::{BlockBackend, CacheMode, MemoryMap};

const MAX_VCPUS: u8 = 32;
const DEFAULT_MEMORY_MIB: u64 = 128;

/// Everything that [`Machine::start`](crate::Machine::start) needs.
#[non_exhaustive]
pub struct MachineConfig {
    /// The kernel.
    pub boot: BootSource,
    /// The vCPUs.
    pub topology: Topology,
    /// The RAM.
    pub memory: MemoryMap,
    /// The root drive becomes `/dev/vda`, and the others follow in this order.
    pub drives: Vec<Drive>,
    /// The socket device.
    pub vsock: Option<Vsock>,
    /// Whether the guest can have the time since the start logged.
    pub boot_timer: bool,
}

impl MachineConfig {
    /// One vCPU, 128 MiB and no virtio devices.
    pub fn new(boot: BootSource) -> Self {
        Self {
            boot,
            topology: Topology {
                vcpus: 1,
                threads_per_core: 1,
            },
            memory: MemoryMap::new(DEFAULT_MEMORY_MIB).expect("the default is in range"),
            drives: Vec::new(),
            vsock: None,
            boot_timer: false,
        }
    }
}

/// The kernel, and how it is randomized.
#[derive(Debug)]
#[non_exhaustive]
pub struct BootSource {
    /// A vmlinux, prepared or not, or a bzImage.
    pub kernel: InputFile,
    /// The `vmlinux.relocs` of a vmlinux that is not prepared.
    pub table: Option<InputFile>,
    /// The initial RAM disk.
    pub initrd: Option<InputFile>,
    /// The kernel command line, in place of the default one.
    pub arguments: Option<String>,
    /// A mode that the boot must have. Without one, it gets the strongest that the kernel allows.
    pub randomization: Option<Mode>,
    /// Reproduces a layout. Without one, the operating system gives it.
    pub seed: Option<Seed>,
    /// Keeps `/proc/kallsyms` in a guest whose functions are shuffled.
    pub expose_symbols: bool,
}

impl BootSource {
    /// `kernel`, with every default.
    pub fn new(kernel: InputFile) -> Self {
        Self {
            kernel,
            table: None,
            initrd: None,
            arguments: None,
            randomization: None,
            seed: None,
            expose_symbols: false,
        }
    }
}

/// The vCPUs, all in one package.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Topology {
    pub(crate) vcpus: u8,
    pub(crate) threads_per_core: u8,
}

impl Topology {
    /// With `smt`, the vCPUs are paired into cores.
    pub fn new(vcpus: u64, smt: bool) -> Result<Self> {
        let Some(vcpus) = u8::try_from(vcpus)
            .ok()
            .filter(|count| (1..=MAX_VCPUS).contains(count))
        else {
            return Err(Error::new(format!("a guest cannot have {vcpus} vCPUs"))
                .help(format!("give it from 1 to {MAX_VCPUS}")));
        };
        let threads_per_core = if smt && vcpus > 1 { 2 } else { 1 };
        if !vcpus.is_multiple_of(threads_per_core) {
            return Err(
                Error::new(format!("{vcpus} vCPUs cannot be paired into cores"))
                    .help("use 1 or an even number, or turn smt off"),
            );
        }
        Ok(Self {
            vcpus,
            threads_per_core,
        })
    }
}

/// A virtio block device.
#[non_exhaustive]
pub struct Drive {
    /// Names the drive in logs, and is its serial number in the guest.
    pub id: String,
    /// Where its bytes are.
    pub backend: Box<dyn BlockBackend>,
    /// Whether the guest can flush.
    pub cache: CacheMode,
    /// Set on the drive that holds the root file system.
    pub root: Option<Root>,
}

impl Drive {
    /// A drive that is not the root, and that the guest cannot flush.
    pub fn new(id: impl Into<String>, backend: impl BlockBackend + 'static) -> Self {
        Self {
            id: id.into(),
            backend: Box::new(backend),
            cache: CacheMode::Unsafe,
            root: None,
        }
    }
}

/// Where on its drive the root file system is. The value is one word of the kernel command line.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Root(pub(crate) String);

impl Root {
    /// The whole drive.
    pub fn whole_drive() -> Self {
        Self("/dev/vda".into())
    }

    /// The partition with this id.
    pub fn partition(uuid: &str) -> Result<Self> {
        let is_allowed =
            |character: char| character.is_ascii_alphanumeric() || "-/=".contains(character);
        if uuid.is_empty() || !uuid.chars().all(is_allowed) {
            return Err(Error::new(format!("\"{uuid}\" is not a partition id"))
                .help("give the PARTUUID that blkid shows"));
        }
        Ok(Self(format!("PARTUUID={uuid}")))
    }
}

/// A virtio socket device whose host side is Unix sockets.
#[derive(Debug, Clone)]
pub struct Vsock {
    pub(crate) guest_cid: u32,
    pub(crate) path: PathBuf,
}

impl Vsock {
    /// The monitor listens on `path`. A guest's connection to port P goes to `path` followed by `_P`.
    pub fn new(guest_cid: u32, path: impl Into<PathBuf>) -> Result<Self> {
        if !(3..u32::MAX).contains(&guest_cid) {
            return Err(
                Error::new(format!("the vsock address {guest_cid} is reserved"))
                    .help("give the guest an address of 3 or more"),
            );
        }
        Ok(Self {
            guest_cid,
            path: path.into(),
        })
    }
}

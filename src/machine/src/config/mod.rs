//! What a machine is made of. Files are open, and values cannot be out of range.
//!
//! A machine shares the files with its configuration, so a start that fails can be tried again.

mod boot;
mod devices;
mod memory_hotplug;

pub use boot::BootSource;
pub use devices::{
    Balloon, CacheMode, Drive, Entropy, Interface, MacAddress, Pmem, Root, SharedFolder, Vsock,
};
use jumpjack_base::{MIB, PhysRange};
use jumpjack_error::{Error, Result};
use jumpjack_telemetry::trace::Trace;
pub use memory_hotplug::MemoryHotplug;

use crate::{Confine, CpuTemplate, MemoryMap};

const MAX_VCPUS: u8 = 32;
const DEFAULT_MEMORY_MIB: u64 = 128;

/// A machine, apart from what runs on it.
#[derive(Clone)]
#[non_exhaustive]
pub struct MachineConfig {
    /// The vCPUs.
    pub topology: Topology,
    /// Changes to what the vCPUs claim to be.
    pub cpu_template: CpuTemplate,
    /// The RAM.
    pub memory: MemoryMap,
    /// What backs the RAM.
    pub huge_pages: HugePages,
    /// Whether writes to RAM are logged, which makes diff snapshots exact.
    pub track_dirty_pages: bool,
    /// The root drive becomes `/dev/vda`, and the others follow in this order.
    pub drives: Vec<Drive>,
    /// They become `eth0` and so on, in this order.
    pub interfaces: Vec<Interface>,
    /// The socket device.
    pub vsock: Option<Vsock>,
    /// The source of random bytes.
    pub entropy: Option<Entropy>,
    /// The memory balloon.
    pub balloon: Option<Balloon>,
    /// They become `/dev/pmem0` and so on, in this order.
    pub pmem: Vec<Pmem>,
    /// The guest mounts each by its tag.
    pub shared_folders: Vec<SharedFolder>,
    /// Memory that can be added after the boot.
    pub memory_hotplug: Option<MemoryHotplug>,
    /// Whether the virtio devices are on PCI, and not on MMIO. A snapshot has its own say in that.
    pub pci: bool,
    /// Whether its owner may plug devices into a machine with PCI, which takes more rights.
    pub allows_hot_plug: bool,
    /// Whether the guest can have the time since the start logged.
    pub boot_timer: bool,
    /// Takes timestamps of the phases of the start, and of the guest's markers.
    pub trace: Trace,
    /// Called once on each of the machine's threads, and last on the one that starts it. The guest
    /// runs only once every call has succeeded.
    pub confine: Option<Confine>,
    /// Called if the machine has failed and its owner does not notice, because it waits for a page
    /// that will never come. Only the end of the process frees it.
    pub on_stuck: fn(Error),
}

impl Default for MachineConfig {
    /// One vCPU, 128 MiB and no virtio devices.
    fn default() -> Self {
        Self {
            topology: Topology {
                vcpus: 1,
                threads_per_core: 1,
            },
            cpu_template: CpuTemplate::default(),
            memory: MemoryMap::new(DEFAULT_MEMORY_MIB).expect("the default is in range"),
            huge_pages: HugePages::ForLoading,
            track_dirty_pages: false,
            drives: Vec::new(),
            interfaces: Vec::new(),
            vsock: None,
            entropy: None,
            balloon: None,
            pmem: Vec::new(),
            shared_folders: Vec::new(),
            memory_hotplug: None,
            pci: false,
            allows_hot_plug: false,
            boot_timer: false,
            trace: Trace::default(),
            confine: None,
            on_stuck: drop,
        }
    }
}

impl MachineConfig {
    /// Whether another process serves one of its devices, and so must be able to map its RAM.
    pub(crate) fn shares_memory(&self) -> bool {
        !self.shared_folders.is_empty()
            || (self.drives.iter()).any(|drive| drive.storage.back_end().is_some())
    }

    pub(crate) fn hot_range(&self) -> Option<PhysRange> {
        let shape = self.memory_hotplug?;
        let start = self.memory.after_ram().align_up(shape.block);
        Some(start..start + shape.total)
    }

    /// The size of its memory file, which has room for hot-pluggable memory too.
    pub(crate) fn whole_mib(&self) -> u64 {
        self.memory.mib() + self.memory_hotplug.map_or(0, |it| it.total / MIB)
    }
}

/// Where a guest's RAM has pages of 2 MiB.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum HugePages {
    /// Only where a boot fills the RAM anyway, and only if the host has transparent huge pages.
    ForLoading,
    /// Everywhere, as far as the host's transparent huge pages go.
    Transparent,
    /// Everywhere, from the host's pool of reserved ones.
    Reserved,
}

impl HugePages {
    /// Fails unless `memory` is a whole number of such pages.
    pub fn check(self, memory: MemoryMap) -> Result<()> {
        if self != Self::ForLoading && !memory.mib().is_multiple_of(2) {
            let size = memory.mib();
            return Err(
                Error::new(format!("{size} MiB is not a whole number of huge pages"))
                    .help("give the guest an even number of MiB"),
            );
        }
        Ok(())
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

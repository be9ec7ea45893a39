//! A microVM on KVM: its memory, boot protocol, vCPUs and devices.
//!
//! ```no_run
//! use jumpjack_machine::{BootSource, Console, Exit, Machine, MachineConfig};
//! use jumpjack_base::InputFile;
//!
//! let source = BootSource::new(InputFile::open("microvm.prepared")?);
//! let machine = Machine::start(&MachineConfig::default(), &source, Console::standard_streams()?)?;
//! assert_eq!(machine.wait()?, Exit::Reboot);
//! # Ok::<(), jumpjack_error::Error>(())
//! ```

mod arch;
mod bus;
mod config;
mod console;
mod deadline;
mod exit;
mod file_lock;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gate;
mod irq;
mod kick;
mod kvm;
mod limiter;
mod log_budget;
mod machine;
mod memory;
mod metrics;
mod pci;
mod randomization;
mod snapshot;
mod socket;
mod sparse;
mod virtio;
mod wakeup;

use std::io;
use std::sync::{Mutex, MutexGuard, TryLockError};

pub use arch::cpu::{BitChange, CpuTemplate, LeafChange, StaticTemplate};
pub use arch::memory_map::MemoryMap;
pub use config::{
    Balloon, BootSource, CacheMode, Drive, Entropy, HugePages, Interface, MacAddress,
    MachineConfig, MemoryHotplug, Pmem, Root, SharedFolder, Topology, Vsock,
};
pub use console::Console;
pub use exit::Exit;
pub use file_lock::{Access, FileLock};
use jumpjack_base::lock;
use jumpjack_error::{Context, Result};
pub use limiter::{RateLimit, TokenBucket};
pub use machine::{Confine, HeadStart, Machine, Pluggable, ThreadKind};
pub use metrics::Metrics;
pub use randomization::{EntropyBits, Randomization};
use rustix::rand::{GetRandomFlags, getrandom};
pub use snapshot::{
    MemorySource, SNAPSHOT_VERSION, Snapshot, SnapshotKind, check_snapshot, describe_snapshot_file,
    merge_diffs, snapshot_version,
};
pub use socket::listen;
pub use virtio::balloon::{BalloonStatistics, HintingStatus};
pub use virtio::block::{IoRing, Storage};
pub use virtio::net::Link;
pub use virtio::pmem::PmemFile;
pub use wakeup::{Wakeup, wait};

/// Fresh bytes from the operating system.
fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    const { assert!(N <= 256, "Linux may cut a longer request short") };
    let mut bytes = [0; N];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes[..], GetRandomFlags::empty()));
    filled
        .map_err(io::Error::from)
        .context(|| "cannot get random bytes")?;
    Ok(bytes)
}

/// The result of a C function that returns a negative number for an error.
fn check_call(result: i32) -> io::Result<i32> {
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result)
    }
}

/// As [`lock`], unless another thread holds it.
fn try_lock<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    match mutex.try_lock() {
        Ok(guard) => Some(guard),
        Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) => None,
    }
}

/// Converts an offset or a size in guest memory.
fn to_usize(value: u64) -> usize {
    usize::try_from(value).expect("usize is 64 bits wide")
}

/// Converts the address or size of something that lies below 4 GiB.
fn to_u32(value: u64) -> u32 {
    u32::try_from(value).expect("it lies below 4 GiB")
}

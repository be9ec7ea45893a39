//! A microVM on KVM: its memory, boot protocol, vCPUs and devices.
//!
//! ```no_run
//! use jumpjack_machine::{BootSource, Console, Exit, Machine, MachineConfig};
//! use jumpjack_rando::InputFile;
//!
//! let config = MachineConfig::new(BootSource::new(InputFile::open("microvm.prepared")?));
//! let mut machine = Machine::start(config, Console::standard_streams()?)?;
//! assert_eq!(machine.wait()?, Exit::Reboot);
//! # Ok::<(), jumpjack_error::Error>(())
//! ```

mod boot;
mod config;
mod cpu;
mod devices;
mod exit;
mod kvm;
mod machine;
mod memory;
mod memory_map;

pub use config::{BootSource, Drive, MachineConfig, Root, Topology, Vsock};
pub use devices::serial::Console;
pub use devices::virtio::block::{BlockBackend, CacheMode, FileBackend};
pub use devices::virtio::buffers::Buffers;
pub use exit::Exit;
pub use machine::Machine;
pub use memory_map::MemoryMap;

/// Locks a mutex. A panic in one thread ends the machine, so poison has nothing to protect.
fn lock<T: ?Sized>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex
        .lock()
        .unwrap_or_else(std::sync::PoisonError::into_inner)
}

/// Converts an offset or a size in guest memory.
fn to_usize(value: u64) -> usize {
    usize::try_from(value).expect("usize is 64 bits wide")
}

/// Converts the address or size of something that lies below 4 GiB.
fn to_u32(value: u64) -> u32 {
    u32::try_from(value).expect("it lies below 4 GiB")
}

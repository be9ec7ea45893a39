//! Gives an x86-64 Linux kernel a new layout as a monitor loads it: a virtual slide, a physical
//! base and, where the kernel was prepared for it, a new order of functions.
//!
//! Nothing here knows of KVM. A monitor opens a [`Kernel`], says which RAM is [free](FreeRam),
//! chooses a [`Layout`] and loads the kernel into its own [`GuestRam`]:
//!
//! ```
//! use jumpjack_rando::{CommandLine, FreeRam, Kernel, Layout, MIB, PhysAddr, Seed};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("kernel");
//! # std::fs::write(&path, jumpjack_rando::sample::Sample::new().prepared())?;
//! let kernel = Kernel::open(&path)?;
//!
//! let mut free_ram = FreeRam::new([PhysAddr(MIB)..PhysAddr(128 * MIB)]);
//! free_ram.obey(&CommandLine::new("console=ttyS0 mem=96M"));
//! let initrd = free_ram.take_highest(4 * MIB, PhysAddr(2048 * MIB)).expect("it fits");
//!
//! let layout = Layout::choose(&kernel, &free_ram, &Seed::from_os()?)?;
//! let mut memory = vec![0_u8; 128 << 20];
//! let entry = kernel.load(&layout, memory.as_mut_slice())?;
//!
//! assert!(layout.range().contains(&entry) && layout.range().end <= initrd.start);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! # What is left to the monitor
//!
//! - Jump to the entry point in long mode, with `rsi` pointing at `boot_params`. Map
//!   [`Layout::range`] one to one as well as the boot structures; it can lie anywhere in RAM.
//!   The PVH entry will not do, since the kernel then makes up `boot_params` of its own.
//! - Set [`KASLR_FLAG`] in `loadflags` unless the mode is [`Mode::None`], and show RDRAND in CPUID.
//!   The guest then randomizes its direct map, vmalloc area and modules too.
//! - Under [`Mode::Fgkaslr`], hide `/proc/kallsyms`, whose order gives the layout away:
//!   see [`CommandLine::hide_symbols`].
//! - Keep seeds and addresses out of logs. Their `Debug` forms show nothing.
//! - After loading, drop the seed and the layout, and wipe the memory and the stack that held them.
#![forbid(unsafe_code)]

mod address;
mod buffer;
mod bytes;
mod bzimage;
mod cmdline;
mod error;
mod file;
mod free_ram;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod image;
mod index;
mod kernel;
mod layout;
mod load;
mod pieces;
#[cfg(feature = "prepare")]
pub mod prepare;
#[cfg(feature = "sample")]
pub mod sample;
mod section;
mod seed;
mod shuffle;
mod sites;
mod table;
mod traits;
mod watch;

pub use address::{SLOT_SIZE, Slide};
pub use bzimage::BzImage;
pub use cmdline::CommandLine;
pub use error::{Error, ErrorKind, Result};
pub use file::Format;
pub use free_ram::FreeRam;
// The types that this crate's own functions take.
pub use jumpjack_base::{GIB, InputFile, MIB, PhysAddr, PhysRange};
pub use kernel::{Kernel, Mode};
pub use layout::{Entropy, Layout, Move};
pub use load::GuestRam;
pub use seed::Seed;
pub use traits::Traits;
pub use watch::{Step, Watcher};

/// The bit of `boot_params.hdr.loadflags` that tells Linux it has been randomized.
pub const KASLR_FLAG: u8 = 1 << 1;

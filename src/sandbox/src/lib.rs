//! The one way to start a microVM and talk to its init.
//!
//! A [`VmConfig`] describes the guest, and a [`Cell`] is where its monitor runs: a folder or a jail.
//! [`Vm::boot`] starts the monitor, and [`Vm::connect`] gives the [`Connection`] to init, over which
//! processes are started. These need a tokio runtime. A [`Session`] brings its own, and makes one
//! process behave as a local command. Where KVM cannot boot Linux, a
//! [`HandOff`](emulated::HandOff) continues the work on the emulated host.
#![deny(unsafe_code)]

pub mod api;
mod cell;
#[expect(unsafe_code, reason = "it runs code between fork and exec")]
pub mod child;
mod config;
mod connection;
pub mod drives;
pub mod emulated;
pub mod folders;
mod helper;
pub mod initramfs;
pub mod kernel;
pub mod kvm;
pub mod network;
mod output;
pub mod places;
mod root_watch;
mod scratch;
pub mod self_test;
mod server_socket;
mod session;
pub mod terminal;
pub mod verified;
mod vm;
pub mod volume;

pub use cell::{Cell, Cells, HeldFile, Jailer, has_landlock};
pub use config::{Console, VmConfig};
pub use connection::{Connection, Event, GuestProcess};
pub use helper::{Helper, failure_of};
pub use jumpjack_init::protocol;
pub use root_watch::RootWatch;
pub use scratch::{Scratch, ScratchFolder, ScratchSize};
pub use session::{Forward, PortPair, Session, TimeLimit, await_stop};
pub use vm::{Exit, Vm, raise_file_limit, runtime, use_one_arena};

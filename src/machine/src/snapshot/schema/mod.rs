//! The body of a state file, as plain data. Nothing here runs, and what runs is converted to and from
//! these types, so no other change to the code can change the format.
//!
//! To change a type here: raise [`VERSION`], add a step to `migrations`, and store a snapshot of the
//! new format beside the others in the tests. KVM's structures are stored as their bytes.

mod migrations;
pub(crate) mod pci;
pub(crate) mod virtio;
pub(crate) mod x86_64;

use std::time::Duration;

pub(super) use migrations::migrate;
use serde::{Deserialize, Serialize};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The format of the state files that this release writes.
pub const VERSION: u32 = 4;

#[derive(Serialize, Deserialize)]
pub(crate) struct State {
    /// The settings, in the API's own JSON.
    pub setup: serde_json::Value,
    pub stamp: Stamp,
    pub randomization: Randomization,
    pub vm: x86_64::Vm,
    pub vcpus: Vec<x86_64::Vcpu>,
    pub devices: x86_64::LegacyDevices,
    /// Set if the virtio devices are on PCI.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pci: Option<pci::Bus>,
    pub virtio: Vec<virtio::Attached>,
    /// Set for a diff in a file of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub chain: Option<Chain>,
    /// The memory files that the journal completes. With none, the journal holds all of the RAM.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub journal_bases: Vec<Stamp>,
}

/// The random name of a snapshot, which both of its files have.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub(crate) struct Stamp(pub [u8; 16]);

/// A whole snapshot, and the diffs since.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Chain {
    pub origin: Stamp,
    /// How many diffs follow the origin.
    pub length: u32,
    /// In ascending order. They follow the JSON in the file.
    #[serde(skip)]
    pub sums: Vec<PageSum>,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PageSum {
    pub number: U32,
    pub checksum: U32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Randomization {
    pub mode: Mode,
    pub entropy_bits: Option<EntropyBits>,
    pub load_time: Duration,
    pub fingerprint: Option<[u8; 16]>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Mode {
    None,
    Kaslr,
    Fgkaslr,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct EntropyBits {
    pub virtual_base: f64,
    pub physical_base: f64,
    pub function_order: f64,
}

//! The state of the PCI bus, and of what every function has.

use serde::{Deserialize, Serialize};

/// The last four have a bit for each slot.
#[derive(Serialize, Deserialize)]
pub(crate) struct Bus {
    pub config_address: u32,
    /// The guest is yet to be told that it has a device there.
    pub inserted: u32,
    /// The guest is yet to be asked to eject it.
    pub to_eject: u32,
    /// The host has asked for it back.
    pub wanted: u32,
    /// The guest has given it back.
    pub ejected: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Msix {
    pub table: Vec<[u32; 4]>,
    /// A bit for each vector.
    pub pending: u32,
}

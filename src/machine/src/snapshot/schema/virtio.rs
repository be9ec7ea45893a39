//! The state of a virtio device. No request is in flight in a snapshot.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct Attached {
    /// The device's name on the bus, such as `vsock` or `block rootfs`.
    pub id: String,
    pub core: Core,
    pub transport: Transport,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Core {
    pub status: u32,
    pub driver_features: u64,
    pub config_generation: u32,
    pub queues: Vec<Queue>,
    pub device: Device,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Queue {
    pub size: u16,
    pub ready: bool,
    /// Of the descriptor table, the available ring and the used ring.
    pub addresses: [u64; 3],
    pub next_available: u16,
    pub next_used: u16,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Transport {
    Mmio(Mmio),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Mmio {
    /// It decides the address of the registers, and the interrupt line.
    pub slot: u8,
    pub device_features_select: u32,
    pub driver_features_select: u32,
    pub queue_select: u32,
    pub interrupt_status: u32,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Device {
    Balloon(Box<Balloon>),
    Block(Limiter),
    Entropy(Limiter),
    /// For receiving, and for transmitting.
    Net([Limiter; 2]),
    /// The last port that a connection from the host was given.
    Vsock(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Balloon {
    pub actual_pages: u32,
    /// The statistics, by their tags.
    pub figures: [Option<u64>; 16],
}

/// For bytes, and for operations.
pub(crate) type Limiter = [Bucket; 2];

#[derive(Serialize, Deserialize)]
pub(crate) struct Bucket {
    /// How much of the one-time burst is spent.
    pub burst: u64,
    /// The time until the bucket is full again.
    pub debt_ns: u64,
}

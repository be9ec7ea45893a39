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
    Pci(Pci),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pci {
    /// Its device number on the bus.
    pub slot: u8,
    pub config_space: Vec<u8>,
    pub msix: super::pci::Msix,
    /// The vector for configuration changes, and then that of each queue.
    pub vectors: Vec<u16>,
    /// Of the device's features, of the driver's, and of a queue.
    pub selects: [u32; 3],
    pub interrupt_status: u8,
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
    Memory(Memory),
    /// For receiving, and for transmitting.
    Net([Limiter; 2]),
    Pmem(Pmem),
    /// A vhost-user drive's configuration space.
    Vhost(Vec<u8>),
    Volume(Volume),
    /// The last port that a connection from the host was given.
    Vsock(u32),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Balloon {
    pub actual_pages: u32,
    /// The statistics, by their tags.
    pub figures: [Option<u64>; 16],
    /// The id of the last run of free page hinting, or 0.
    #[serde(default)]
    pub last_hinting_run: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Memory {
    pub requested_bytes: u64,
    /// A bit for each block.
    pub plugged: Vec<u64>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pmem {
    /// Its guest address, and its bytes.
    pub start: u64,
    pub size: u64,
    pub limiter: Limiter,
}

/// A drive whose NBD server gives leases.
#[derive(Serialize, Deserialize)]
pub(crate) struct Volume {
    pub limiter: Limiter,
    /// Of its contents.
    pub version: [u8; 16],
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

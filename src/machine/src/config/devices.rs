//! The virtio devices that a machine can be given.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;

use jumpjack_error::{Error, Result};

use crate::virtio::vhost::{BackEnd, TAG_SIZE};
use crate::virtio::vsock::Endpoint;
use crate::{HugePages, IoRing, Link, MemoryMap, PmemFile, RateLimit, Storage};

/// A virtio block device.
#[derive(Clone)]
#[non_exhaustive]
pub struct Drive {
    /// Names the drive in logs, and is its serial number in the guest.
    pub id: String,
    /// Where its bytes are.
    pub storage: Storage,
    /// Whether the guest can flush.
    pub cache: CacheMode,
    /// Whether its file is left unlocked, so that other guests can write to it too.
    pub is_shared: bool,
    /// Set on the drive that holds the root file system.
    pub root: Option<Root>,
    /// On bytes and requests, reads and writes together.
    pub limit: RateLimit,
    /// With one, a file gets many requests at a time.
    pub ring: Option<IoRing>,
}

impl Drive {
    /// A drive that is not the root, honours flushes, and is locked.
    pub fn new(id: impl Into<String>, storage: Storage) -> Self {
        Self {
            id: id.into(),
            storage,
            cache: CacheMode::Writeback,
            is_shared: false,
            root: None,
            limit: RateLimit::default(),
            ring: None,
        }
    }
}

/// A virtio-pmem device: a file that is mapped into the guest.
#[derive(Clone)]
#[non_exhaustive]
pub struct Pmem {
    /// Names the device in logs and metrics.
    pub id: String,
    /// Where its bytes are.
    pub file: Arc<PmemFile>,
    /// Whether its file is left unlocked, so that other guests can write to it too.
    pub is_shared: bool,
    /// Whether it holds the root file system.
    pub is_root: bool,
    /// On flushes, each of which costs the whole size in bytes.
    pub limit: RateLimit,
}

impl Pmem {
    /// One that is not the root, and is locked.
    pub fn new(id: impl Into<String>, file: PmemFile) -> Self {
        Self {
            id: id.into(),
            file: Arc::new(file),
            is_shared: false,
            is_root: false,
            limit: RateLimit::default(),
        }
    }
}

/// A virtio-fs device: a folder that a vhost-user back end serves.
#[derive(Clone)]
pub struct SharedFolder {
    pub(crate) tag: String,
    pub(crate) back_end: Arc<BackEnd>,
}

impl SharedFolder {
    /// Connects to the back end at `socket`. The guest mounts the folder by `tag`.
    pub fn connect(tag: &str, socket: &Path) -> Result<Self> {
        if !(1..=TAG_SIZE).contains(&tag.len()) || tag.bytes().any(|it| it.is_ascii_control()) {
            return Err(Error::new("its id cannot be a mount tag").help(format!(
                "use from 1 to {TAG_SIZE} bytes, without control characters"
            )));
        }
        Ok(Self {
            tag: tag.into(),
            back_end: Arc::new(BackEnd::connect(socket, Some(tag))?),
        })
    }
}

/// Whether a guest can make its writes durable.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CacheMode {
    /// No flush is offered. Writes survive the monitor, but not a crash of the host.
    Unsafe,
    /// A flush returns once the data is on the host's disk.
    Writeback,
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

/// A virtio network device.
#[derive(Clone)]
#[non_exhaustive]
pub struct Interface {
    /// Names the interface in logs and metrics.
    pub id: String,
    /// The host's end.
    pub link: Arc<Link>,
    /// Without one, the guest makes one up.
    pub mac: Option<MacAddress>,
    /// The largest packet that the guest is told to send.
    pub mtu: Option<u16>,
    /// On bytes and frames to the guest.
    pub receive_limit: RateLimit,
    /// On bytes and frames from the guest.
    pub transmit_limit: RateLimit,
    /// The metadata service, if this interface reaches it.
    pub mmds: Option<Arc<jumpjack_mmds::Service>>,
}

impl Interface {
    /// An interface with no limits and no metadata service.
    pub fn new(id: impl Into<String>, link: Arc<Link>) -> Self {
        Self {
            id: id.into(),
            link,
            mac: None,
            mtu: None,
            receive_limit: RateLimit::default(),
            transmit_limit: RateLimit::default(),
            mmds: None,
        }
    }
}

/// An Ethernet address. Parse one from six pairs of hex digits.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MacAddress(pub [u8; 6]);

impl FromStr for MacAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let byte = |pair: &str| {
            let is_pair = pair.len() == 2 && pair.bytes().all(|digit| digit.is_ascii_hexdigit());
            u8::from_str_radix(pair, 16).ok().filter(|_| is_pair)
        };
        let bytes: Option<Vec<u8>> = text.split(':').map(byte).collect();
        bytes
            .and_then(|bytes| bytes.try_into().ok())
            .map(Self)
            .ok_or_else(|| {
                Error::new(format!("\"{text}\" is not a MAC address"))
                    .help("write it like 06:00:ac:10:00:02")
            })
    }
}

/// A virtio socket device whose host side is Unix sockets.
#[derive(Clone)]
pub struct Vsock {
    pub(crate) guest_cid: u32,
    pub(crate) endpoint: Arc<Endpoint>,
}

impl Vsock {
    /// Listens on `path`. A guest's connection to port P goes to `path` followed by `_P`.
    pub fn new(guest_cid: u32, path: impl Into<PathBuf>) -> Result<Self> {
        Ok(Self {
            guest_cid: check_cid(guest_cid)?,
            endpoint: Arc::new(Endpoint::bind(path.into())?),
        })
    }

    /// The same socket, with another address for the guest.
    pub fn with_guest_cid(&self, guest_cid: u32) -> Result<Self> {
        Ok(Self {
            guest_cid: check_cid(guest_cid)?,
            endpoint: self.endpoint.clone(),
        })
    }
}

fn check_cid(guest_cid: u32) -> Result<u32> {
    if !(3..u32::MAX).contains(&guest_cid) {
        return Err(
            Error::new(format!("the vsock address {guest_cid} is reserved"))
                .help("use a guest_cid of 3 or more"),
        );
    }
    Ok(guest_cid)
}

/// A virtio device that gives the guest the host's random bytes.
#[derive(Debug, Default, Clone, Copy)]
#[non_exhaustive]
pub struct Entropy {
    /// On bytes and requests.
    pub limit: RateLimit,
}

/// A virtio device through which the guest gives memory back.
#[derive(Debug, Default, Clone, Copy)]
#[non_exhaustive]
pub struct Balloon {
    /// How much the guest is asked to give up.
    pub target_mib: u32,
    /// Whether the guest may take memory back when it runs out.
    pub deflate_on_oom: bool,
    /// How often the guest is asked for statistics; 0 for a balloon that has none.
    pub statistics_interval_s: u16,
    /// Whether the host can ask the guest for its free pages.
    pub free_page_hinting: bool,
    /// Whether the guest reports its free pages, which then go back to the host too.
    pub free_page_reporting: bool,
}

impl Balloon {
    /// Fails unless a balloon of `target_mib` fits in `memory`, and can free it.
    pub fn check(target_mib: u32, memory: MemoryMap, pages: HugePages) -> Result<()> {
        if target_mib > 0 && pages == HugePages::Reserved {
            return Err(Error::new(
                "a balloon takes pages of 4 KiB, and cannot free huge pages of 2 MiB",
            )
            .help("set amount_mib to 0, or use \"huge_pages\": \"Transparent\""));
        }
        if u64::from(target_mib) > memory.mib() {
            let size = memory.mib();
            return Err(Error::new(format!(
                "a balloon of {target_mib} MiB does not fit in the guest's {size} MiB of memory"
            ))
            .help("make amount_mib smaller, or mem_size_mib larger"));
        }
        Ok(())
    }
}

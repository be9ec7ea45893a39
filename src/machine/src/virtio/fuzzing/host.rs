//! The host's side of a fuzzed device: its disk, its wire or its sockets.

use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::sync::{Arc, Mutex};

use arbitrary::{Result, Unstructured};
use jumpjack_mmds::{Service, Settings, Store, Version};
use jumpjack_rando::fuzzing::MemoryFile;
use tempfile::TempDir;

use super::requests::{MMDS, SERVICE_PORT};
use super::{Kind, LENGTHS};
use crate::virtio::Device;
use crate::virtio::balloon::BalloonDevice;
use crate::virtio::block::Block;
use crate::virtio::entropy::EntropyDevice;
use crate::virtio::mem::MemDevice;
use crate::virtio::net::Net;
use crate::virtio::pmem::PmemDevice;
use crate::virtio::test_driver::{Driver, RAM, machine};
use crate::virtio::vsock::VsockDevice;
use crate::*;

const DISK: [u8; 8192] = [7; 8192];

pub(super) struct Host {
    pub kind: Kind,
    /// Each bit is one of the device's settings.
    settings: u8,
    end: End,
}

enum End {
    Nothing,
    Disk(MemoryFile),
    Wire(Arc<Link>, UnixDatagram),
    Sockets {
        device: Vsock,
        service: UnixListener,
        streams: Vec<UnixStream>,
        folder: TempDir,
    },
}

impl Host {
    pub fn new(kind: Kind, settings: u8) -> Self {
        let end = match kind {
            Kind::Block | Kind::Uring | Kind::Pmem => End::Disk(MemoryFile::new(&DISK)),
            Kind::Net => {
                let (tap, wire) = Link::pair();
                End::Wire(Arc::new(tap), wire)
            }
            Kind::Vsock => {
                let folder = tempfile::tempdir().unwrap();
                End::Sockets {
                    device: Vsock::new(3, folder.path().join("vsock")).unwrap(),
                    service: listen(&folder.path().join(format!("vsock_{SERVICE_PORT}"))).unwrap(),
                    streams: Vec::new(),
                    folder,
                }
            }
            Kind::Entropy | Kind::Balloon | Kind::Memory => End::Nothing,
        };
        Self {
            kind,
            settings,
            end,
        }
    }

    fn has(&self, bit: u8) -> bool {
        self.settings >> bit & 1 != 0
    }

    fn machine(&self) -> MachineConfig {
        let memory_hotplug = MemoryHotplug::new(256, 2, 128)
            .ok()
            .filter(|_| self.kind == Kind::Memory);
        MachineConfig {
            memory_hotplug,
            ..machine()
        }
    }

    pub fn driver(&self) -> Driver {
        Driver::of(&self.machine(), self.device(), 0)
    }

    pub fn device(&self) -> Box<dyn Device> {
        let bucket = |size| {
            Some(TokenBucket {
                size,
                refill_ms: 1 << 30,
                one_time_burst: 2,
            })
            .filter(|_| self.has(0))
        };
        let limit = RateLimit {
            bandwidth: bucket(5000),
            ops: bucket(4),
        };
        match &self.end {
            End::Disk(file) if self.kind == Kind::Pmem => {
                let pmem = Pmem::new("pmem", PmemFile::open(&file.path(), self.has(1)).unwrap());
                Box::new(PmemDevice::new(Pmem { limit, ..pmem }))
            }
            End::Nothing if self.kind == Kind::Memory => {
                let machine = self.machine();
                let mut device = MemDevice::new(
                    machine.hot_range().unwrap().start,
                    machine.memory_hotplug.unwrap(),
                );
                device.request_mib(u32::from(self.settings) & !1).unwrap();
                Box::new(device)
            }
            End::Disk(file) => {
                let mut drive =
                    Drive::new("disk", Storage::open(&file.path(), self.has(1)).unwrap());
                drive.limit = limit;
                drive.ring = (self.kind == Kind::Uring).then(|| IoRing::new().unwrap());
                drive.cache = if self.has(2) {
                    CacheMode::Writeback
                } else {
                    CacheMode::Unsafe
                };
                Box::new(Block::new(drive))
            }
            End::Wire(tap, _) => {
                let mut interface = Interface::new("eth0", tap.clone());
                (interface.receive_limit, interface.transmit_limit) = (limit, limit);
                let version = if self.has(1) {
                    Version::V2
                } else {
                    Version::V1
                };
                let settings = Settings::new(version, Some(MMDS.into()), self.has(2)).unwrap();
                let mut store = Store::new(1000);
                store
                    .put(serde_json::json!({"a": {"b": "c", "d": [1]}}))
                    .unwrap();
                let service = Service::new(settings, Arc::new(Mutex::new(store))).unwrap();
                interface.mmds = (!self.has(3)).then(|| Arc::new(service));
                Box::new(Net::new(interface))
            }
            End::Sockets { device, .. } => Box::new(VsockDevice::new(device.clone()).unwrap()),
            End::Nothing if self.kind == Kind::Entropy => {
                Box::new(EntropyDevice::new(Entropy { limit }))
            }
            End::Nothing => {
                let balloon = Balloon {
                    target_mib: 1,
                    deflate_on_oom: self.has(0),
                    statistics_interval_s: self.has(1).into(),
                    free_page_reporting: self.has(2),
                    free_page_hinting: self.has(3),
                };
                let memory = MemoryMap::new(RAM >> 20).unwrap();
                let mut device =
                    BalloonDevice::new(balloon, memory, HugePages::ForLoading).unwrap();
                assert_eq!(device.start_hinting(self.has(4)).is_ok(), self.has(3));
                Box::new(device)
            }
        }
    }

    /// Any of these calls may fail, as they would for a real host.
    pub fn act(&mut self, input: &mut Unstructured) -> Result<()> {
        let mut bytes = vec![1; *input.choose(&LENGTHS)?];
        match &mut self.end {
            End::Nothing | End::Disk(_) => {}
            End::Wire(_, wire) if input.arbitrary()? => _ = wire.send(&bytes),
            End::Wire(_, wire) => _ = wire.recv(&mut bytes),
            End::Sockets {
                service,
                streams,
                folder,
                ..
            } => {
                let (action, chosen) = (
                    input.int_in_range(0..=6)?,
                    input.choose_index(streams.len()).ok(),
                );
                match (action, chosen) {
                    (0, Some(at)) => _ = streams[at].write(&bytes),
                    (1, Some(at)) => _ = streams[at].read(&mut bytes),
                    (2, Some(at)) => {
                        _ = streams[at].shutdown(*input.choose(&[Shutdown::Read, Shutdown::Write])?)
                    }
                    (3, Some(at)) => _ = streams.swap_remove(at),
                    (4, _) => streams.extend(service.accept().map(|(stream, _)| stream)),
                    _ => {
                        let mut stream = UnixStream::connect(folder.path().join("vsock")).unwrap();
                        let line = if input.ratio(3, 4)? {
                            b"CONNECT 1\n"
                        } else {
                            input.arbitrary::<&[u8]>()?
                        };
                        let _ = stream.write(&line[..line.len().min(64)]);
                        streams.push(stream);
                    }
                }
                streams
                    .last()
                    .inspect(|stream| stream.set_nonblocking(true).unwrap());
            }
        }
        Ok(())
    }

    pub fn assert_unharmed(&self) {
        if let End::Disk(file) = &self.end {
            let bytes = std::fs::read(file.path()).unwrap();
            assert_eq!(bytes.len(), DISK.len(), "the disk keeps its size");
            assert!(
                !self.has(1) || bytes == DISK,
                "a read-only disk keeps its bytes"
            );
        }
    }
}

//! A virtio driver for the puppet, which checks nothing that it is told to send.

use jumpjack_tests::Transport;

use crate::puppet::{Access, Order, Puppet, soon};

pub const QUEUE_SIZE: u16 = 256;
/// Free RAM, up to 16 MiB.
pub const SCRATCH: u64 = 0x80_0000;

// A descriptor's flags.
pub const NEXT: u16 = 1;
pub const WRITABLE: u16 = 2;
pub const INDIRECT: u16 = 4;

// Registers, as MMIO has them.
pub const QUEUE_SELECT: u32 = 0x30;
pub const QUEUE_LENGTH: u32 = 0x38;
pub const QUEUE_READY: u32 = 0x44;
pub const NOTIFY: u32 = 0x50;
pub const STATUS: u32 = 0x70;
pub const RING_ADDRESSES: [u32; 3] = [0x80, 0x90, 0xa0];

const RUNNING: u32 = 15;
const NEEDS_RESET: u32 = 64;
const INDIRECT_DESCRIPTORS: u32 = 1 << 28;
const FLUSH: u32 = 1 << 9;

/// In the order of their slots.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Balloon,
    Block,
    /// A second drive, which is on an io_uring or a vhost-user back end.
    SecondBlock,
    Net,
    Pmem,
    Vsock,
    Entropy,
    Memory,
    /// A shared folder, which a fully equipped guest lacks.
    Folder,
}

pub const KINDS: [Kind; 8] = [
    Kind::Balloon,
    Kind::Block,
    Kind::SecondBlock,
    Kind::Net,
    Kind::Pmem,
    Kind::Vsock,
    Kind::Entropy,
    Kind::Memory,
];
/// Where `GET /vm/config` has each of those.
const PLACES: [&str; 8] = [
    "/balloon",
    "/drives/0",
    "/drives/1",
    "/network-interfaces/0",
    "/pmem/0",
    "/vsock",
    "/entropy",
    "/memory-hotplug",
];

/// Has the next access to port 0xcfc reach a register of a PCI device.
pub fn select_config(slot: u32, offset: u32) -> Order {
    Access::OutputDword.at(0xcf8, 1 << 31 | slot << 11 | offset)
}

/// An address, a length, flags and the next one's number.
#[derive(Clone, Copy)]
pub struct Descriptor(pub u64, pub u32, pub u16, pub u16);

pub fn table(descriptors: &[Descriptor]) -> Vec<u8> {
    let bytes = |&Descriptor(address, length, flags, next): &Descriptor| {
        let rest = u64::from(length) | u64::from(flags) << 32 | u64::from(next) << 48;
        [address, rest].map(u64::to_le_bytes).concat()
    };
    descriptors.iter().flat_map(bytes).collect()
}

pub struct Driver<'a> {
    pub puppet: &'a Puppet<'a>,
    pub kind: Kind,
    number: u32,
    offered: [u16; 3],
}

impl<'a> Driver<'a> {
    pub fn start(puppet: &'a Puppet<'a>, kind: Kind) -> Self {
        let config = puppet.monitor.api.get("/vm/config").ok();
        let is_there = |place: &&&str| config.pointer(place).is_some_and(|it| !it.is_null());
        let number = PLACES[..kind as usize].iter().filter(is_there).count();
        Self::start_at(puppet, kind, number.try_into().unwrap())
    }

    /// For the device that has `number` others before it.
    pub fn start_at(puppet: &'a Puppet<'a>, kind: Kind, number: u32) -> Self {
        let mut driver = Self {
            puppet,
            kind,
            number,
            offered: [0; 3],
        };
        if puppet.transport == Transport::Pci {
            let set = |offset, value| {
                [
                    select_config(number + 1, offset),
                    Access::OutputDword.at(0xcfc, value),
                ]
            };
            puppet.run(&[set(0x10, driver.base()), set(0x04, 6)].concat());
        }
        driver.restart();
        driver
    }

    fn base(&self) -> u32 {
        match self.puppet.transport {
            Transport::Mmio => 0xc000_1000 + 0x1000 * self.number,
            Transport::Pci => 0xc010_4000 + 0x4000 * self.number,
        }
    }

    /// Where the transport has what MMIO has at `offset`, and how that is written.
    fn place(&self, offset: u32) -> (u32, Access) {
        let (offset, access) = match offset {
            _ if self.puppet.transport == Transport::Mmio => (offset, Access::Write),
            0x10 => (0x04, Access::Write),
            0x20 => (0x0c, Access::Write),
            0x24 => (0x08, Access::Write),
            QUEUE_SELECT => (0x16, Access::WriteWord),
            QUEUE_LENGTH => (0x18, Access::WriteWord),
            QUEUE_READY => (0x1c, Access::WriteWord),
            NOTIFY => (0x1000, Access::WriteWord),
            STATUS => (0x14, Access::WriteByte),
            address => (
                0x20 + (address - 0x80) / 0x10 * 8 + address % 0x10,
                Access::Write,
            ),
        };
        (self.base() + offset, access)
    }

    pub fn register(&self, offset: u32) -> u32 {
        self.place(offset).0
    }

    pub fn set(&self, offset: u32, value: u32) -> Order {
        let (address, access) = self.place(offset);
        access.at(address, value)
    }

    fn get(&self, offset: u32) -> u32 {
        self.puppet.run(&[match self.place(offset) {
            (address, Access::WriteByte) => Access::ReadByte.at(address, 0),
            (address, _) => Access::Read.at(address, 0),
        }])
    }

    /// Of the descriptors, the available ring and the used ring.
    fn rings(&self, queue: u8) -> [u32; 3] {
        let start = 0x40_0000 + 0x1_0000 * self.kind as u32 + 0x4000 * u32::from(queue);
        [start, start + 0x1000, start + 0x2000]
    }

    /// All of a start but its last step.
    pub fn set_up(&self) -> Vec<Order> {
        let features = self.get(0x10) & INDIRECT_DESCRIPTORS;
        let flush = if self.kind == Kind::Block {
            self.get(0x10) & FLUSH
        } else {
            0
        };
        let greeting = [
            (STATUS, 0),
            (STATUS, 3),
            (0x20, features | flush),
            (0x24, 1),
            (0x20, 1),
            (STATUS, 11),
        ];
        let mut settings = greeting.to_vec();
        for queue in 0..3 {
            settings.extend([
                (QUEUE_SELECT, queue.into()),
                (QUEUE_LENGTH, QUEUE_SIZE.into()),
            ]);
            settings.extend(RING_ADDRESSES.into_iter().zip(self.rings(queue)));
            settings.push((QUEUE_READY, 1));
        }
        settings
            .iter()
            .map(|&(at, value)| self.set(at, value))
            .collect()
    }

    pub fn restart(&mut self) {
        self.puppet.run(&self.set_up());
        self.puppet.store(self.rings(0)[0].into(), &[0; 0xc000]);
        self.offered = [0; 3];
        self.go();
        assert_eq!(self.get(STATUS), RUNNING, "{:?}", self.kind);
    }

    pub fn go(&self) {
        self.puppet.run(&[self.set(STATUS, RUNNING)]);
    }

    pub fn describe(&self, queue: u8, descriptors: &[Descriptor]) {
        self.puppet
            .store(self.rings(queue)[0].into(), &table(descriptors));
    }

    /// Makes the chains at `heads` available, and gives the orders that tell the device.
    pub fn stage(&mut self, queue: u8, heads: impl IntoIterator<Item = u16>) -> [Order; 2] {
        let (ring, offered) = (self.rings(queue)[1], &mut self.offered[usize::from(queue)]);
        for head in heads {
            let place = u64::from(ring) + 4 + 2 * u64::from(*offered % QUEUE_SIZE);
            self.puppet.store(place, &head.to_le_bytes());
            *offered = offered.wrapping_add(1);
        }
        let publish = Access::Write.at(ring, u32::from(*offered) << 16);
        [publish, self.set(NOTIFY, queue.into())]
    }

    pub fn offer(&mut self, queue: u8, heads: impl IntoIterator<Item = u16>) {
        self.puppet.run(&self.stage(queue, heads));
    }

    pub fn answered(&self, queue: u8) -> u16 {
        (self.puppet.word(self.rings(queue)[2].into()) >> 16)
            .try_into()
            .unwrap()
    }

    #[track_caller]
    pub fn await_answers(&self, queue: u8) {
        let offered = self.offered[usize::from(queue)];
        soon("the device has answered", || {
            self.answered(queue) == offered
        });
    }

    #[track_caller]
    pub fn await_stop(&self) {
        soon("the device is stopped", || {
            self.get(STATUS) & NEEDS_RESET != 0
        });
    }

    /// The queue whose requests are served as they come.
    pub fn requests(&self) -> u8 {
        matches!(self.kind, Kind::Net | Kind::Vsock).into()
    }

    /// Sends each of `packets` in a buffer of its own, and waits until all are taken.
    pub fn send(&mut self, packets: &[Vec<u8>]) {
        for batch in packets.chunks(64) {
            let place = |(number, packet): (u64, &Vec<u8>)| {
                let address = SCRATCH + (number << 16) + number * 0x1000;
                self.puppet.store(address, packet);
                Descriptor(address, packet.len().try_into().unwrap(), 0, 0)
            };
            self.describe(1, &(0..).zip(batch).map(place).collect::<Vec<_>>());
            self.offer(1, (0..).take(batch.len()));
            self.await_answers(1);
        }
    }

    /// Gives the device one buffer, and waits for the packet that it puts there.
    pub fn receive(&mut self) -> Vec<u8> {
        const BUFFER: u64 = SCRATCH + 0x60_0000;
        self.describe(0, &[Descriptor(BUFFER, 70_000, WRITABLE, 0)]);
        let entry = u64::from(self.rings(0)[2]) + 4 + 8 * u64::from(self.offered[0] % QUEUE_SIZE);
        self.offer(0, [0]);
        self.await_answers(0);
        self.puppet
            .load(BUFFER, self.puppet.word(entry + 4) as usize)
    }

    /// Describes a request of a block device, and gives the address of its status.
    pub fn block_request(&self, kind: u32, sector: u64, data: Descriptor) -> u64 {
        let status = SCRATCH + 16;
        self.puppet.store(
            SCRATCH,
            &[kind.into(), sector, u64::MAX]
                .map(u64::to_le_bytes)
                .concat(),
        );
        let data = Descriptor(data.0, data.1, data.2 | NEXT, 2);
        let chain = [
            Descriptor(SCRATCH, 16, NEXT, 1),
            data,
            Descriptor(status, 1, WRITABLE, 0),
        ];
        self.describe(0, &chain);
        status
    }

    /// Sends a sound request, which must be answered.
    #[track_caller]
    pub fn assert_works(&mut self) {
        let queue = self.requests();
        self.puppet.store(SCRATCH, &[0; 128]);
        match self.kind {
            Kind::Block | Kind::SecondBlock => {
                self.block_request(0, 0, Descriptor(SCRATCH + 512, 512, WRITABLE, 0));
            }
            Kind::Entropy => self.describe(queue, &[Descriptor(SCRATCH + 64, 64, WRITABLE, 0)]),
            Kind::Pmem | Kind::Memory => self.describe(
                queue,
                &[
                    Descriptor(SCRATCH, 24, NEXT, 1),
                    Descriptor(SCRATCH + 64, 10, WRITABLE, 0),
                ],
            ),
            _ => self.describe(queue, &[Descriptor(SCRATCH, 128, 0, 0)]),
        }
        self.offer(queue, [0]);
        self.await_answers(queue);
        assert_eq!(self.puppet.load(SCRATCH + 16, 1), [0], "{:?}", self.kind);
    }
}

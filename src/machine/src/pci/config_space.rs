//! A function's 256 bytes of configuration space, with a type 0 header.

use zerocopy::IntoBytes;

const SIZE: usize = 256;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION: usize = 0x08;
const BAR_0: usize = 0x10;
const SUBSYSTEM: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
const INTERRUPT_LINE: usize = 0x3c;
const FIRST_CAPABILITY: usize = 0x40;

const MEMORY_SPACE: u16 = 1 << 1;
const BUS_MASTER: u16 = 1 << 2;
const INTERRUPT_DISABLE: u16 = 1 << 10;
const HAS_CAPABILITIES: u16 = 1 << 4;

pub(crate) struct Identity {
    pub vendor: u16,
    pub device: u16,
    /// The base class and the subclass.
    pub class: u16,
}

pub(crate) struct ConfigSpace {
    bytes: [u8; SIZE],
    /// The bits that the guest can change.
    writable: [u8; SIZE],
    /// Where the pointer to the next capability goes, and where that capability does.
    next: (usize, usize),
}

impl ConfigSpace {
    pub fn new(identity: Identity) -> Self {
        let mut space = Self {
            bytes: [0; SIZE],
            writable: [0; SIZE],
            next: (CAPABILITIES, FIRST_CAPABILITY),
        };
        let ids = [identity.vendor, identity.device];
        space.set(0, ids.as_bytes());
        space.set(SUBSYSTEM, ids.as_bytes());
        space.set(REVISION, [1, identity.class].as_bytes());
        space.allow(
            COMMAND,
            (MEMORY_SPACE | BUS_MASTER | INTERRUPT_DISABLE).as_bytes(),
        );
        space.allow(INTERRUPT_LINE, &[0xff]);
        space
    }

    /// Gives it a 32-bit memory BAR, whose size is a power of two.
    pub fn add_bar(&mut self, address: u32, size: u32) {
        self.set(BAR_0, address.as_bytes());
        self.allow(BAR_0, (!(size - 1)).as_bytes());
    }

    /// `body` follows the id and the next pointer. Returns the capability's offset.
    pub fn add_capability(&mut self, id: u8, body: &[u8]) -> usize {
        let (link, offset) = self.next;
        self.bytes[link] = offset.try_into().expect("they all fit");
        self.set(offset, &[&[id, 0], body].concat());
        self.set(STATUS, HAS_CAPABILITIES.as_bytes());
        self.next = (offset + 1, (offset + 2 + body.len()).next_multiple_of(4));
        offset
    }

    pub fn allow(&mut self, offset: usize, mask: &[u8]) {
        self.writable[offset..][..mask.len()].copy_from_slice(mask);
    }

    fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn read(&self, offset: usize, data: &mut [u8]) {
        data.copy_from_slice(&self.bytes[offset..][..data.len()]);
    }

    pub fn dword(&self, offset: usize) -> u32 {
        let mut value = 0_u32;
        self.read(offset, value.as_mut_bytes());
        value
    }

    /// What lies past the end is ignored.
    pub fn write(&mut self, offset: usize, data: &[u8]) {
        let places = self.bytes.iter_mut().zip(self.writable).skip(offset);
        for ((byte, mask), value) in places.zip(data) {
            *byte = *byte & !mask | value & mask;
        }
    }

    /// Where the BAR is, while the function answers there.
    pub fn bar(&self) -> Option<u32> {
        let is_on = self.dword(COMMAND) & u32::from(MEMORY_SPACE) != 0;
        Some(self.dword(BAR_0)).filter(|&address| is_on && address != 0)
    }

    pub fn save(&self) -> Vec<u8> {
        self.bytes.into()
    }
}

//! The header of a vsock packet.

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub(super) const HOST_CID: u64 = 2;
pub(super) const STREAM: u16 = 1;

pub(super) const REQUEST: u16 = 1;
pub(super) const RESPONSE: u16 = 2;
pub(super) const RESET: u16 = 3;
pub(super) const SHUTDOWN: u16 = 4;
pub(super) const DATA: u16 = 5;
pub(super) const CREDIT_UPDATE: u16 = 6;
pub(super) const CREDIT_REQUEST: u16 = 7;

// The flags of a shutdown.
pub(super) const NO_MORE_RECEIVING: u32 = 1;
pub(super) const NO_MORE_SENDING: u32 = 2;
pub(super) const CLOSED: u32 = NO_MORE_RECEIVING | NO_MORE_SENDING;

#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C, packed)]
pub(super) struct Header {
    pub source_cid: u64,
    pub destination_cid: u64,
    pub source_port: u32,
    pub destination_port: u32,
    pub length: u32,
    pub kind: u16,
    pub operation: u16,
    pub flags: u32,
    /// How many bytes the sender can hold for this connection.
    pub capacity: u32,
    /// How many bytes it has passed on, in all, wrapping.
    pub forwarded: u32,
}

/// What tells one connection from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Ports {
    pub host: u32,
    pub guest: u32,
}

impl Header {
    /// A packet to the guest, whose address the device fills in.
    pub fn to_guest(ports: Ports, operation: u16) -> Self {
        Self {
            source_cid: HOST_CID,
            source_port: ports.host,
            destination_port: ports.guest,
            kind: STREAM,
            operation,
            ..Self::default()
        }
    }

    /// Of a packet from the guest.
    pub fn ports(&self) -> Ports {
        Ports {
            host: self.destination_port,
            guest: self.source_port,
        }
    }
}

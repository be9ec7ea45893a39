//! smoltcp, driven one IP packet at a time.

use std::net::Ipv4Addr;
use std::time::Duration;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Checksum, Device, DeviceCapabilities, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{Socket, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{HardwareAddress, IpCidr};

use crate::ethernet::MAX_PACKET_BYTES;

pub const RECEIVE_BYTES: usize = 4096;
const SEND_BYTES: usize = 8192;

/// A TCP stack with a single socket. Times are on the service's clock.
pub struct Endpoint {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
}

impl Endpoint {
    /// An endpoint whose socket is closed, and which therefore resets whatever it is sent.
    pub fn closed(address: Ipv4Addr, now: Duration) -> Self {
        let mut config = Config::new(HardwareAddress::Ip);
        // Sequence numbers need only differ from an earlier connection's: the link is private.
        config.random_seed = now.subsec_nanos().into();
        let mut interface = Interface::new(config, &mut Wire::default(), instant(now));
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(address.into(), 32)]));

        let buffer = |bytes| SocketBuffer::new(vec![0; bytes]);
        let mut socket = Socket::new(buffer(RECEIVE_BYTES), buffer(SEND_BYTES));
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        let mut sockets = SocketSet::new(Vec::with_capacity(1));
        let handle = sockets.add(socket);
        Self {
            interface,
            sockets,
            handle,
        }
    }

    pub fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Makes this the guest's end of a connection.
    #[cfg(test)]
    pub fn connect(&mut self, server: (Ipv4Addr, u16), own_port: u16) {
        let socket: &mut Socket = self.sockets.get_mut(self.handle);
        socket
            .connect(self.interface.context(), server, own_port)
            .unwrap();
    }

    /// Takes a packet, and returns the one that answers it at once.
    pub fn receive(&mut self, packet: &[u8], now: Duration) -> Option<Vec<u8>> {
        let mut wire = Wire {
            incoming: Some(packet),
            outgoing: None,
        };
        self.interface
            .poll_ingress_single(instant(now), &mut wire, &mut self.sockets);
        wire.outgoing
    }

    /// Runs the timers, and returns the next packet to send.
    pub fn next_packet(&mut self, now: Duration) -> Option<Vec<u8>> {
        let mut wire = Wire::default();
        self.interface
            .poll_egress(instant(now), &mut wire, &mut self.sockets);
        wire.outgoing
    }

    /// How long [`next_packet`](Self::next_packet) can wait.
    pub fn delay(&mut self, now: Duration) -> Option<Duration> {
        self.interface
            .poll_delay(instant(now), &self.sockets)
            .map(Into::into)
    }
}

fn instant(now: Duration) -> Instant {
    Instant::ZERO + now.into()
}

/// A device that holds at most one packet in each direction.
#[derive(Default)]
struct Wire<'a> {
    incoming: Option<&'a [u8]>,
    outgoing: Option<Vec<u8>>,
}

struct Incoming<'a>(&'a [u8]);
struct Outgoing<'a>(&'a mut Option<Vec<u8>>);

impl Device for Wire<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        Some((
            Incoming(self.incoming.take()?),
            Outgoing(&mut self.outgoing),
        ))
    }

    fn transmit(&mut self, _: Instant) -> Option<Outgoing<'_>> {
        self.outgoing
            .is_none()
            .then_some(Outgoing(&mut self.outgoing))
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MAX_PACKET_BYTES;
        // A guest with checksum offload leaves its own unfinished.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}

impl RxToken for Incoming<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl TxToken for Outgoing<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, length: usize, write: F) -> R {
        write(self.0.insert(vec![0; length]))
    }
}

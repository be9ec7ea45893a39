//! A socket for Linux's routing requests. It knows only their framing.

use std::io;
use std::os::fd::OwnedFd;

use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER: usize = 16;
/// Linux makes no larger packet for a reader that offers this much.
const MAX_PACKET: usize = 32 << 10;

/// It stays with the network namespace in which it was opened.
pub struct Rtnetlink(OwnedFd);

impl Rtnetlink {
    /// Opens one.
    pub fn open() -> io::Result<Self> {
        let (family, kind) = (AddressFamily::NETLINK, SocketType::RAW);
        Ok(Self(net::socket_with(
            family,
            kind,
            SocketFlags::CLOEXEC,
            None,
        )?))
    }

    /// Sends a request that asks for a dump or an acknowledgement. `take` gets each message of a dump.
    pub fn request(
        &self,
        request: &[u8],
        mut take: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        net::send(&self.0, request, SendFlags::empty())?;
        let mut packet = vec![0; MAX_PACKET];
        loop {
            let (length, _) =
                retry_on_intr(|| net::recv(&self.0, &mut *packet, RecvFlags::empty()))?;
            let mut rest = &packet[..length];
            while let ([length, [low, high, ..], _, _, first, ..], _) = rest.as_chunks::<4>() {
                if let libc::NLMSG_ERROR | libc::NLMSG_DONE =
                    u16::from_ne_bytes([*low, *high]).into()
                {
                    return match i32::from_ne_bytes(*first) {
                        0 => Ok(()),
                        code => Err(io::Error::from_raw_os_error(-code)),
                    };
                }
                let length = (u32::from_ne_bytes(*length) as usize).max(HEADER);
                take(rest.get(..length).ok_or(io::ErrorKind::InvalidData)?)?;
                rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
            }
        }
    }
}

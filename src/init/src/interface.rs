//! Network interfaces, through the ioctls that every kernel has. Unlike `/sys/class/net`, they
//! always see the caller's own network namespace.

use std::fmt::{self, Display};
use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::str::FromStr;

use libc::{c_int, c_short, ifreq};
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// The device through which TAPs are opened.
pub const TUN_DEVICE: &str = "/dev/net/tun";

// The libc crate has these for Android only.
const SIOCBRADDBR: libc::Ioctl = 0x89a0;
const SIOCBRADDIF: libc::Ioctl = 0x89a2;

/// An IPv4 address, and the length of its network's prefix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    /// The address itself.
    pub ip: Ipv4Addr,
    prefix: u32,
}

impl Address {
    fn mask(self) -> u32 {
        u32::MAX.checked_shl(32 - self.prefix).unwrap_or(0)
    }

    /// Whether a machine on this network can have `ip`.
    pub fn admits(self, ip: Ipv4Addr) -> bool {
        let host = ip.to_bits() & !self.mask();
        // The first and last are reserved, except on a network that has no others.
        let is_reserved = self.prefix < 31 && (host == 0 || host == !self.mask());
        let is_special = ip.is_loopback() || ip.is_multicast() || ip.is_unspecified();
        (ip.to_bits() ^ self.ip.to_bits()) & self.mask() == 0 && !is_reserved && !is_special
    }

    /// The next address on this network or, at its end, the one before.
    pub fn neighbour(self) -> Option<Self> {
        let candidates = [1, -1].map(|step| self.ip.to_bits().wrapping_add_signed(step).into());
        let ip = candidates.into_iter().find(|&ip| self.admits(ip))?;
        Some(Self { ip, ..self })
    }
}

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (ip, prefix) = text.split_once('/')?;
            let prefix = prefix.parse().ok().filter(|&prefix| prefix <= 32)?;
            let ip = ip.parse().ok()?;
            Some(Self { ip, prefix })
        };
        parse().ok_or("write an IPv4 address and its prefix length, such as 172.16.0.2/24")
    }
}

impl Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.ip, self.prefix)
    }
}

/// An interface that exists.
pub struct Interface {
    socket: OwnedFd,
    /// Empty but for the name.
    blank: ifreq,
    /// Its number in this namespace.
    pub index: c_int,
}

#[expect(clippy::cast_possible_truncation, reason = "the flags are small")]
impl Interface {
    /// Fails with `ENODEV` if there is none.
    pub fn find(name: &str) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::INET, SocketType::DGRAM);
        let socket = socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let blank = request_for(name)?;
        let answer = ioctl(&socket, libc::SIOCGIFINDEX, blank)?;
        Ok(Self {
            socket,
            blank,
            // SAFETY: the union began as zeros, and any bits make a number.
            index: unsafe { answer.ifr_ifru.ifru_ifindex },
        })
    }

    fn flags(&self) -> io::Result<c_short> {
        let answer = ioctl(&self.socket, libc::SIOCGIFFLAGS, self.blank)?;
        // SAFETY: as in `find`.
        Ok(unsafe { answer.ifr_ifru.ifru_flags })
    }

    /// Whether it has been brought up.
    pub fn is_up(&self) -> io::Result<bool> {
        Ok(self.flags()? & libc::IFF_UP as c_short != 0)
    }

    /// Brings it up.
    pub fn raise(&self) -> io::Result<()> {
        let mut request = self.blank;
        request.ifr_ifru.ifru_flags = self.flags()? | libc::IFF_UP as c_short;
        ioctl(&self.socket, libc::SIOCSIFFLAGS, request).map(drop)
    }

    /// Makes `port` a part of this bridge.
    pub fn add_port(&self, port: &Self) -> io::Result<()> {
        let mut request = self.blank;
        request.ifr_ifru.ifru_ifindex = port.index;
        ioctl(&self.socket, SIOCBRADDIF, request).map(drop)
    }

    /// The largest packet that it carries.
    pub fn mtu(&self) -> io::Result<c_int> {
        let answer = ioctl(&self.socket, libc::SIOCGIFMTU, self.blank)?;
        // SAFETY: as in `find`.
        Ok(unsafe { answer.ifr_ifru.ifru_mtu })
    }

    /// Sets [`Interface::mtu`].
    pub fn set_mtu(&self, mtu: c_int) -> io::Result<()> {
        let mut request = self.blank;
        request.ifr_ifru.ifru_mtu = mtu;
        ioctl(&self.socket, libc::SIOCSIFMTU, request).map(drop)
    }

    /// Its first IPv4 address.
    pub fn address(&self) -> io::Result<Option<Address>> {
        let read = |command| {
            let answer = ioctl(&self.socket, command, self.blank)?;
            // SAFETY: as in `find`.
            let [_, _, a, b, c, d, ..] = unsafe { answer.ifr_ifru.ifru_addr }.sa_data;
            io::Result::Ok(Ipv4Addr::from([a, b, c, d].map(i8::cast_unsigned)))
        };
        let ip = match read(libc::SIOCGIFADDR) {
            Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => return Ok(None),
            result => result?,
        };
        let prefix = read(libc::SIOCGIFNETMASK)?.to_bits().leading_ones();
        Ok(Some(Address { ip, prefix }))
    }

    /// Gives it an address, and with that a route to the address's network.
    pub fn set_address(&self, address: Address) -> io::Result<()> {
        for (command, ip) in [
            (libc::SIOCSIFADDR, address.ip),
            (libc::SIOCSIFNETMASK, address.mask().into()),
        ] {
            let mut request = self.blank;
            request.ifr_ifru.ifru_addr = socket_address(ip);
            ioctl(&self.socket, command, request)?;
        }
        Ok(())
    }

    /// Adds the default route.
    pub fn set_gateway(&self, gateway: Ipv4Addr) -> io::Result<()> {
        // SAFETY: an rtentry is plain data, for which all zeros is a valid value.
        let mut route: libc::rtentry = unsafe { std::mem::zeroed() };
        route.rt_dst = socket_address(Ipv4Addr::UNSPECIFIED);
        route.rt_genmask = route.rt_dst;
        route.rt_gateway = socket_address(gateway);
        route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
        // SAFETY: this ioctl reads one rtentry, which outlives the call and points nowhere.
        check(unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::SIOCADDRT, &route) })
    }
}

/// Attaches `tun`, an open [`TUN_DEVICE`], to the TAP `name`, as the monitor does. Linux makes a TAP
/// that does not exist, for as long as the file is open.
#[expect(clippy::cast_possible_truncation, reason = "the flags are small")]
pub fn attach_tap(tun: &File, name: &str) -> io::Result<()> {
    let mut request = request_for(name)?;
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR) as c_short;
    ioctl(tun, libc::TUNSETIFF, request).map(drop)
}

/// Lets only this user and group, or root, attach to a TAP that nothing has open.
pub fn give_tap(name: &str, user: u32, group: u32) -> io::Result<()> {
    let tun = File::options().read(true).write(true).open(TUN_DEVICE)?;
    attach_tap(&tun, name)?;
    for (request, id) in [(libc::TUNSETOWNER, user), (libc::TUNSETGROUP, group)] {
        // SAFETY: these requests take a number, and no pointer.
        check(unsafe { libc::ioctl(tun.as_raw_fd(), request, libc::c_ulong::from(id)) })?;
    }
    Ok(())
}

/// Makes a bridge in the network of `beside`.
pub fn create_bridge(name: &str, beside: &Interface) -> io::Result<Interface> {
    // This call reads only the name, with which the request begins.
    ioctl(&beside.socket, SIOCBRADDBR, request_for(name)?)?;
    Interface::find(name)
}

/// Makes a TAP that stays when nothing has it open.
pub fn create_tap(name: &str) -> io::Result<Interface> {
    let tun = File::options().read(true).write(true).open(TUN_DEVICE)?;
    attach_tap(&tun, name)?;
    // SAFETY: this ioctl takes a number, not a pointer.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1_usize) })?;
    Interface::find(name)
}

fn request_for(name: &str) -> io::Result<ifreq> {
    if name.len() >= libc::IFNAMSIZ {
        return Err(io::Error::from_raw_os_error(libc::ENODEV));
    }
    // SAFETY: an ifreq is plain data, for which all zeros is a valid value.
    let mut request: ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *place = byte.cast_signed();
    }
    Ok(request)
}

#[expect(clippy::cast_possible_truncation, reason = "the family is 2")]
fn socket_address(ip: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // After the port.
    sa_data[2..6].copy_from_slice(&ip.octets().map(u8::cast_signed));
    libc::sockaddr {
        sa_family: libc::AF_INET as libc::sa_family_t,
        sa_data,
    }
}

fn ioctl(file: impl AsFd, command: libc::Ioctl, mut request: ifreq) -> io::Result<ifreq> {
    // SAFETY: each of this file's commands reads or writes one ifreq, and follows no pointer in it.
    check(unsafe { libc::ioctl(file.as_fd().as_raw_fd(), command, &mut request) })?;
    Ok(request)
}

/// The result of a system call that returns 0 for success.
pub fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_is_a_usable_address_of_the_same_network() {
        for (address, expected) in [
            ("172.16.0.1/24", Some("172.16.0.2/24")),
            ("172.16.0.254/24", Some("172.16.0.253/24")),
            ("10.0.0.2/30", Some("10.0.0.1/30")),
            ("10.0.0.1/31", Some("10.0.0.0/31")),
            ("10.0.0.1/0", Some("10.0.0.2/0")),
            ("10.0.0.1/32", None),
        ] {
            let neighbour = address.parse::<Address>().unwrap().neighbour();
            assert_eq!(neighbour.map(|it| it.to_string()).as_deref(), expected);
        }
    }

    #[test]
    fn an_address_needs_a_prefix_that_fits() {
        for text in ["10.0.0.1", "10.0.0.1/", "10.0.0.1/33", "10.0.1/8", "::1/8"] {
            assert!(text.parse::<Address>().is_err(), "{text}");
        }
    }
}

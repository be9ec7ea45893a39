//! Network interfaces, through the ioctls that every kernel has. Unlike `/sys/class/net`, they
//! always see the caller's own network namespace.

mod rtnetlink;

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use ipnet::Ipv4Net;
use libc::{c_int, c_short, ifreq};
pub use rtnetlink::Rtnetlink;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

/// The device through which TAPs are opened.
pub const TUN_DEVICE: &str = "/dev/net/tun";

// The libc crate has these for Android only.
const SIOCBRADDBR: libc::Ioctl = 0x89a0;
const SIOCBRADDIF: libc::Ioctl = 0x89a2;

/// An interface that exists.
pub struct Interface {
    socket: OwnedFd,
    /// Empty but for the name.
    blank: ifreq,
    index: c_int,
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

    /// Its number in its namespace.
    pub fn index(&self) -> u32 {
        self.index.cast_unsigned()
    }

    /// Reads one setting. `command` is a `SIOCGIF` ioctl that follows no pointer.
    pub fn query(&self, command: libc::Ioctl) -> io::Result<ifreq> {
        ioctl(&self.socket, command, self.blank)
    }

    /// Its `IFF_` flags.
    pub fn flags(&self) -> io::Result<c_short> {
        let answer = self.query(libc::SIOCGIFFLAGS)?;
        // SAFETY: as in `find`.
        Ok(unsafe { answer.ifr_ifru.ifru_flags })
    }

    /// Brings it up.
    pub fn bring_up(&self) -> io::Result<()> {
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

    /// Sets the size of the largest packet that it carries.
    pub fn set_mtu(&self, mtu: c_int) -> io::Result<()> {
        let mut request = self.blank;
        request.ifr_ifru.ifru_mtu = mtu;
        ioctl(&self.socket, libc::SIOCSIFMTU, request).map(drop)
    }

    /// Gives it an address, and with that a route to the address's network.
    pub fn set_address(&self, address: Ipv4Net) -> io::Result<()> {
        for (command, ip) in [
            (libc::SIOCSIFADDR, address.addr()),
            (libc::SIOCSIFNETMASK, address.netmask()),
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

//! On the emulated host: copies frames between its network card, behind which is the user's TAP, and
//! a TAP for the monitor. A bridge would do the same, but not every host kernel has one.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::thread;

use jumpjack_error::{Context, Result};
use jumpjack_init::interface::{Interface, check, create_tap};
use jumpjack_init::job::{Network, RELAYED_TAP};
use libc::c_int;
use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::network::find_card;

/// Above the largest frame that segmentation offload makes.
const FRAME_LIMIT: usize = 128 << 10;
const QUEUED_BYTES: c_int = 8 << 20;

pub fn start(network: &Network) -> Result<()> {
    let card = find_card()?;
    let join = || -> io::Result<()> {
        // Else this host would announce itself on the user's network. IPv6 may not be built in.
        let _ = fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1");
        let outer = open(&card, network.mtu)?;
        let inner = open(&create_tap(RELAYED_TAP)?, network.mtu)?;
        for (from, to) in [(outer.try_clone()?, inner.try_clone()?), (inner, outer)] {
            thread::spawn(move || copy_frames(from, to));
        }
        Ok(())
    };
    join().context(|| "cannot lead the TAP to the microVM")
}

/// As on a wire, a frame that cannot be passed on is lost.
fn copy_frames(mut from: File, mut to: File) {
    let mut frame = vec![0; FRAME_LIMIT];
    loop {
        if let Ok(length) = from.read(&mut frame) {
            let _ = to.write(&frame[..length]);
        }
    }
}

/// Brings `interface` up, and returns a socket for all of its frames.
#[expect(clippy::cast_possible_truncation, reason = "the constants are small")]
fn open(interface: &Interface, mtu: c_int) -> io::Result<File> {
    interface.set_mtu(mtu)?;
    interface.raise(libc::IFF_PROMISC)?;
    let (family, kind) = (AddressFamily::PACKET, SocketType::RAW);
    let socket = File::from(socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
    for (level, option, value) in [
        // With this header, unfinished checksums and unsplit segments cross as they are.
        (libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1),
        (libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, QUEUED_BYTES),
    ] {
        let (pointer, length) = ((&raw const value).cast(), size_of_val(&value) as u32);
        // SAFETY: the value outlives the call, and `length` is its size.
        check(unsafe { libc::setsockopt(socket.as_raw_fd(), level, option, pointer, length) })?;
    }
    let address = libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface.index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    };
    let length = size_of_val(&address) as u32;
    // SAFETY: the address outlives the call, and `length` is its size.
    check(unsafe { libc::bind(socket.as_raw_fd(), (&raw const address).cast(), length) })?;
    Ok(socket)
}

//! Starting passt, and its stream of frames, each of which follows its length.

use std::io::{self, IoSlice, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use jumpjack_error::Result;
use socket2::SockRef;

use super::firewall::Firewall;
use super::{GATEWAY, GATEWAY_MAC, GUEST, NAME_SERVER, PREFIX, SOCKET_BUFFER};
use crate::helper::Helper;
use crate::{child, places};

/// It ends when the stream is closed.
pub fn start(rules: &Firewall) -> Result<(Helper, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    for end in [&ours, &theirs] {
        SockRef::from(end).set_send_buffer_size(SOCKET_BUFFER)?;
    }
    let mut command = Command::new(places::passt()?);
    let descriptor = child::inherit(&mut command, theirs.as_fd());
    command
        .args(["--fd", &descriptor.to_string()])
        .args(["--foreground", "--quiet", "--ipv4-only", "--no-dhcp"])
        // It would copy what is not given from the interface of the default route, and a host may have none.
        .args(["--interface", "lo"])
        .args([
            "--address",
            &GUEST.to_string(),
            "--netmask",
            &PREFIX.to_string(),
        ])
        .args(["--gateway", &GATEWAY.to_string()])
        .args(["--mac-addr", &GATEWAY_MAC.to_string().replace('-', ":")]);
    if rules.forwards_dns {
        command.args(["--dns-forward", &NAME_SERVER.to_string()]);
    }
    for port in &rules.published {
        let option = if port.is_udp {
            "--udp-ports"
        } else {
            "--tcp-ports"
        };
        let (address, number) = (port.host.ip(), port.host.port());
        command.args([option, &format!("{address}/{number}:{}", port.guest_port)]);
    }
    Ok((Helper::start("passt".into(), command)?, ours))
}

/// With one write, so that passt never sees a part of a frame.
pub fn send(mut stream: &UnixStream, frame: &[u8]) -> io::Result<()> {
    let length = u32::try_from(frame.len())
        .map_err(io::Error::other)?
        .to_be_bytes();
    loop {
        return match stream.write_vectored(&[IoSlice::new(&length), IoSlice::new(frame)]) {
            Ok(count) if count == length.len() + frame.len() => Ok(()),
            Ok(_) => Err(io::ErrorKind::WriteZero.into()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Err(error) => Err(error),
        };
    }
}

/// Reads the next frame into the start of `buffer`.
pub fn receive<'a>(stream: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let frame = (buffer.get_mut(..u32::from_be_bytes(length) as usize))
        .ok_or_else(|| io::Error::other("a frame is too long"))?;
    stream.read_exact(frame).map(|()| &*frame)
}

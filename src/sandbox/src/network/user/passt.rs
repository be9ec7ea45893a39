//! Starting passt, and its stream of frames, each of which follows its length.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;

use jumpjack_error::{Context, Error, ErrorKind, Result};
use socket2::SockRef;

use super::firewall::Firewall;
use super::{GATEWAY, GATEWAY_MAC, GUEST, NAME_SERVER, PREFIX, SOCKET_BUFFER};
use crate::helper::Helper;
use crate::{child, places};

/// The bytes before each frame.
pub const LENGTH: usize = 4;
/// The oldest that has been found sound. Once the guest has closed a connection for sending, that of
/// Debian 12 never ends it, and that of Debian 13 may end it early and without an error.
const OLDEST: &str = "20260728";

/// The path and the version of a passt that is new enough.
pub fn find() -> Result<(PathBuf, String)> {
    let path = places::passt()?;
    let way_out = format!(
        "{}; an older one of jumpjack's own must be removed",
        places::GET_PASST
    );
    let banner = child::output_of(Command::new(&path).arg("--version")).help(&way_out)?;
    let version = banner
        .lines()
        .next()
        .unwrap_or_default()
        .trim_start_matches("passt ");
    if date_in(version).as_deref() < Some(OLDEST) {
        let error = Error::new(format!(
            "{path:?} is so old that it can cut a download short"
        ));
        return Err(error.with_kind(ErrorKind::Unsupported).help(way_out));
    }
    Ok((path, version.into()))
}

/// Each distribution spells a version its own way, but all have the date in it.
fn date_in(version: &str) -> Option<String> {
    let version = version.replace('_', "");
    let mut numbers = version.split(|it: char| !it.is_ascii_digit());
    numbers.find(|it| it.len() == 8).map(Into::into)
}

/// It ends when the stream is closed.
pub fn start(rules: &Firewall) -> Result<(Helper, UnixStream)> {
    let (ours, theirs) = UnixStream::pair()?;
    for end in [&ours, &theirs] {
        SockRef::from(end).set_send_buffer_size(SOCKET_BUFFER)?;
    }
    let mut command = Command::new(find()?.0);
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
    // Without an address of its own for that, it would take DNS on the gateway's.
    command.args(["--dns-forward", &NAME_SERVER.to_string()]);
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

/// Sends the frame that follows the first [`LENGTH`] bytes of `message`.
pub fn send(mut stream: &UnixStream, message: &mut [u8]) -> io::Result<()> {
    let length = u32::try_from(message.len() - LENGTH).map_err(io::Error::other)?;
    message[..LENGTH].copy_from_slice(&length.to_be_bytes());
    stream.write_all(message)
}

/// Reads the next frame into the start of `buffer`.
pub fn receive<'a>(stream: &mut impl Read, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let mut length = [0; LENGTH];
    stream.read_exact(&mut length)?;
    let frame = (buffer.get_mut(..u32::from_be_bytes(length) as usize))
        .ok_or_else(|| io::Error::other("a frame is too long"))?;
    stream.read_exact(frame).map(|()| &*frame)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_date_is_found_in_each_spelling_of_a_version() {
        for version in [
            "2025_06_11.0293c6f",
            "0.0~git20250611.02936789-2",
            "0^20250611.g0293c6f-1.fc42",
        ] {
            assert_eq!(date_in(version).unwrap(), "20250611");
        }
        assert_eq!(date_in("unknown version"), None);
    }
}

//! Ports of the host's that lead to the guest.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};
use std::num::NonZeroU16;
use std::str::FromStr;

use jumpjack_error::{Context, Error, Result};

/// `[IP:]HOST:GUEST`, which may end in `/tcp` or `/udp`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Published {
    pub(super) host: SocketAddrV4,
    pub(super) guest_port: u16,
    pub(super) is_udp: bool,
}

impl FromStr for Published {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
            let mut fields = ports.rsplitn(3, ':');
            let mut port = || fields.next()?.parse().ok().map(NonZeroU16::get);
            let (guest_port, host_port) = (port()?, port()?);
            let address = fields
                .next()
                .map_or(Ok(Ipv4Addr::LOCALHOST), str::parse)
                .ok()?;
            matches!(protocol, "tcp" | "udp").then_some(Self {
                host: SocketAddrV4::new(address, host_port),
                guest_port,
                is_udp: protocol == "udp",
            })
        };
        parse().ok_or("write HOST:GUEST or IP:HOST:GUEST, with an IPv4 address and ports from 1 to 65535; add /udp for UDP")
    }
}

/// Tries each, so that the error can name the port and the way out.
pub fn check_all(all: &[Published]) -> Result<()> {
    for (index, Published { host, is_udp, .. }) in all.iter().enumerate() {
        if (all[..index].iter()).any(|it| (it.host.port(), it.is_udp) == (host.port(), *is_udp)) {
            return Err(Error::new(format!(
                "the host's port {} is published twice",
                host.port()
            ))
            .help("give it once; the address 0.0.0.0 stands for all of the host's"));
        }
        if host.port() < first_unprivileged_port() {
            let error = Error::new(format!(
                "cannot publish on {host}: passt has no privileges, even for root"
            ));
            return Err(error.help(format!(
                "choose a higher port, or run: sudo sysctl net.ipv4.ip_unprivileged_port_start={}",
                host.port()
            )));
        }
        let bound = match is_udp {
            true => UdpSocket::bind(host).map(drop),
            false => TcpListener::bind(host).map(drop),
        };
        (bound.context(|| format!("cannot publish on {host}")))
            .help("give --publish an address of this host and a free port")?;
    }
    Ok(())
}

fn first_unprivileged_port() -> u16 {
    let setting = std::fs::read_to_string("/proc/sys/net/ipv4/ip_unprivileged_port_start");
    setting
        .ok()
        .and_then(|it| it.trim().parse().ok())
        .unwrap_or(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_the_loopback_unless_an_address_is_given() {
        for (text, host, guest_port, is_udp) in [
            ("8080:80", "127.0.0.1:8080", 80, false),
            ("0.0.0.0:1:2/tcp", "0.0.0.0:1", 2, false),
            ("53:54/udp", "127.0.0.1:53", 54, true),
        ] {
            let host = host.parse().unwrap();
            assert_eq!(
                text.parse(),
                Ok(Published {
                    host,
                    guest_port,
                    is_udp
                })
            );
        }
    }

    #[test]
    fn other_forms_are_refused() {
        for text in [
            "",
            "80",
            "0:80",
            "80:65536",
            ":1:2",
            "a:1:2",
            "[::1]:1:2",
            "1:2/sctp",
            "1-2:1-2",
        ] {
            assert!(text.parse::<Published>().is_err(), "{text}");
        }
    }
}

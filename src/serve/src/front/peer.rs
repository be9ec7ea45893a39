//! Which user of this host a client on the loopback is.

use std::net::SocketAddr;
use std::{fs, io};

/// The ports of a connection.
#[derive(Clone, Copy)]
pub struct Peer {
    port: u16,
    server_port: u16,
}

impl Peer {
    /// From the two addresses of an accepted socket.
    pub fn of(peer: io::Result<SocketAddr>, local: io::Result<SocketAddr>) -> Option<Self> {
        Some(Self {
            port: peer.ok()?.port(),
            server_port: local.ok()?.port(),
        })
    }

    /// Whether it is this process's own user, or root. It takes a look at every socket of the host.
    pub fn is_owner(self) -> bool {
        const ESTABLISHED: &str = "01";
        let tables = ["tcp", "tcp6"].map(|name| fs::read_to_string(format!("/proc/net/{name}")));
        let own = rustix::process::geteuid().as_raw().to_string();
        let [from, to] = [self.port, self.server_port].map(|port| format!(":{port:04X}"));
        // A socket that has been closed shows as root's, and the ports may repeat at another address.
        let judge = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, local, remote, state, _, _, _, user, ..]
                if local.ends_with(&from) && remote.ends_with(&to) =>
            {
                Some(state == ESTABLISHED && (user == own || user == "0"))
            }
            _ => None,
        };
        let lines = tables.iter().flatten().flat_map(|table| table.lines());
        (lines.filter_map(judge).reduce(|all, one| all && one)).unwrap_or(false)
    }
}

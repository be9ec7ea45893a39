//! Joins the loopback of the pod's namespace to the guest's. containerd connects there for `kubectl port-forward`.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::Arc;
use std::thread;

use jumpjack_error::{Context, Result};
use jumpjack_netif::Interface;
use jumpjack_sandbox::protocol::{Link, Request, StreamId, relay_connection};

use super::catch_all;
use crate::host::namespace;

/// One more is closed at once.
const MAX_CONNECTIONS: usize = 128;

/// For the rest of the shim's life. No frame from outside gets there, since tc passes all to the guest.
pub fn start(link: Link) -> Result<()> {
    Interface::find("lo")?.bring_up()?;
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    let attached = (catch_all::attach(&listener, &namespace::current("net")?))
        .help("the node's kernel needs CONFIG_BPF_SYSCALL")?;
    thread::Builder::new().spawn(move || {
        let open = Arc::new(attached);
        for (number, socket) in (1..).zip(listener.incoming().flatten()) {
            let (Ok(address), ..=MAX_CONNECTIONS) = (socket.local_addr(), Arc::strong_count(&open))
            else {
                continue;
            };
            let (id, open) = (StreamId::Connection(number), open.clone());
            let (incoming, outgoing) = (link.incoming(id), link.outgoing(id));
            // If the guest has ended, so have the streams.
            if link
                .send(Request::Connect(number, address.port()), &[])
                .is_ok()
            {
                thread::spawn(move || {
                    relay_connection(&socket, incoming, outgoing, || ());
                    drop(open);
                });
            }
        }
    })?;
    Ok(())
}

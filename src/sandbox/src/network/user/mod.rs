//! A network that needs no privileges. passt turns the guest's packets into calls on the host's sockets,
//! and a firewall in this process keeps the guest from the host itself.

mod firewall;
mod frames;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod passt;
mod published;
mod relay;
mod resolver;
mod route;

use std::net::{Ipv4Addr, Shutdown};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fs, io, thread};

use firewall::Firewall;
use ipnet::Ipv4Net;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::Network;
pub use passt::find as find_passt;
pub use published::Published;
use relay::Relay;
use resolver::Resolver;
use route::Routes;
use smoltcp::wire::EthernetAddress;
use socket2::{Domain, SockAddr, Socket, Type};

use super::Uplink;
use crate::helper::Helper;
use jumpjack_base::with_short_path;

const GUEST: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
/// It also stands for the host's 127.0.0.1.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 2);
/// It stands for the host's first name server, which the guest may be unable to reach by itself.
const NAME_SERVER: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 3);
const PREFIX: u8 = 24;
const GATEWAY_MAC: EthernetAddress = EthernetAddress(super::mac_for(GATEWAY));
const HOST_NAMES: [&str; 2] = ["host.jumpjack.internal", "host.docker.internal"];
/// The largest that passt takes.
const MTU: u16 = 65_520;
/// Linux gives as much of it as the host allows.
const SOCKET_BUFFER: usize = 8 << 20;
/// In the monitor's folder.
const SOCKET: &str = "network";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const END_TIMEOUT: Duration = Duration::from_secs(1);

/// What the user asks of it.
pub struct Rules {
    /// The host's ports that lead to the guest.
    pub published: Vec<Published>,
    /// The host's ports that the guest may reach.
    pub host_ports: Vec<u16>,
    /// If there are any, they replace the host's.
    pub name_servers: Vec<Ipv4Addr>,
}

/// A running passt. Dropping this gives it a moment to send the guest's last packets.
pub struct UserNetwork {
    /// For the monitor and for init.
    pub uplink: Uplink,
    passt: Helper,
    relay: Arc<Relay>,
    /// Our end of the guest's socket, or the listener for it.
    guest: Option<Socket>,
}

impl UserNetwork {
    /// Starts passt, and does not wait for it.
    pub fn start(rules: Rules) -> Result<Self> {
        published::check_all(&rules.published)?;
        let firewall = Firewall {
            forwards_dns: rules.name_servers.is_empty()
                || rules.name_servers.contains(&NAME_SERVER),
            host_ports: rules.host_ports,
            published: rules.published,
            ..Firewall::default()
        };
        let resolver = resolver_for(&firewall, rules.name_servers)?;
        let (passt, stream) = passt::start(&firewall)?;
        let guest = Network {
            mtu: MTU.into(),
            address: Some(Ipv4Net::new_assert(GUEST, PREFIX)),
            gateway: Some(GATEWAY),
            name_servers: resolver.name_servers,
            resolver_settings: resolver.settings,
            hosts: HOST_NAMES.map(|name| (GATEWAY, name.into())).into(),
        };
        let has_ended = AtomicBool::new(false);
        Ok(Self {
            uplink: Uplink {
                tap: format!("unix:{SOCKET}"),
                guest,
            },
            passt,
            relay: Arc::new(Relay {
                firewall,
                passt: stream,
                has_ended,
            }),
            guest: None,
        })
    }

    /// Serves the monitor that will run in the private `folder`.
    pub fn listen_in(&mut self, folder: &Path) -> Result<()> {
        let listen = |path: PathBuf| {
            let listener = Socket::new(Domain::UNIX, Type::SEQPACKET, None)?;
            listener.bind(&SockAddr::unix(path)?)?;
            listener.listen(1).map(|()| listener)
        };
        let path = folder.join(SOCKET);
        let listener = with_short_path(&path, listen)
            .context(|| format!("cannot make the socket {path:?}"))?;
        self.serve(listener, |listener| listener.accept().map(|it| it.0))
    }

    /// Serves the datagram socket that this returns, for QEMU.
    pub fn socket(&mut self) -> Result<OwnedFd> {
        let (ours, theirs) = Socket::pair(Domain::UNIX, Type::DGRAM, None)?;
        theirs.set_send_buffer_size(SOCKET_BUFFER)?;
        self.serve(ours, Ok).map(|()| theirs.into())
    }

    fn serve(&mut self, socket: Socket, connect: fn(Socket) -> io::Result<Socket>) -> Result<()> {
        if let Err(error) = self.greet() {
            let failure = self.passt.failure(END_TIMEOUT);
            return Err(
                failure.unwrap_or_else(|| Error::from(error).context("passt does not answer"))
            );
        }
        self.guest = Some(socket.try_clone()?);
        let (relay, routes) = (self.relay.clone(), open_routes()?);
        thread::Builder::new()
            .spawn(move || connect(socket).map(|guest| relay.run(&guest, routes)))?;
        Ok(())
    }

    /// An answer shows that passt is up. The question tells it the guest's hardware address, without
    /// which no connection would get to a guest that only listens.
    fn greet(&self) -> io::Result<()> {
        let mut stream = &self.relay.passt;
        stream.set_read_timeout(Some(START_TIMEOUT))?;
        passt::send(
            stream,
            &mut [vec![0; passt::LENGTH], frames::arp_request()].concat(),
        )?;
        passt::receive(&mut stream, &mut vec![0; 1 << 17])?;
        stream.set_read_timeout(None)
    }
}

impl Drop for UserNetwork {
    fn drop(&mut self) {
        // A datagram socket is not told that its peer has gone.
        if (self.guest.take()).is_some_and(|it| it.shutdown(Shutdown::Read).is_ok()) {
            self.passt.await_end(END_TIMEOUT);
        }
        self.relay
            .has_ended
            .store(true, std::sync::atomic::Ordering::SeqCst);
    }
}

fn open_routes() -> Result<Routes> {
    Routes::open().context(|| "cannot ask Linux for its routes")
}

fn resolver_for(firewall: &Firewall, named: Vec<Ipv4Addr>) -> Result<Resolver> {
    let mut routes = open_routes()?;
    let mut can_reach = |server| firewall.may_reach(server, Some(53), |to| routes.to(to));
    if let Some(server) = named.iter().find(|&&server| !can_reach(server)) {
        return Err(Error::new(format!("the guest cannot reach the name server {server}"))
            .help(format!("name another machine, or leave --dns out; for one on this host's 127.0.0.1, give --dns {GATEWAY} --allow-host-port 53")));
    }
    let hosts =
        Resolver::like_the_hosts(&fs::read("/etc/resolv.conf").unwrap_or_default(), can_reach);
    Ok(match named.is_empty() {
        true => hosts,
        false => Resolver {
            name_servers: named,
            ..hosts
        },
    })
}

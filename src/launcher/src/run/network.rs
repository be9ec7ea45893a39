//! The options for the guest's network.

use std::fs::File;
use std::net::Ipv4Addr;
use std::num::NonZeroU16;

use jumpjack_error::{Error, Result};
use jumpjack_sandbox::emulated::Wire;
use jumpjack_sandbox::network::user::{Published, Rules, UserNetwork};
use jumpjack_sandbox::network::{Addressing, Cidr, OrNone, Uplink, parse_name};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Kind {
    /// Only the guest's own loopback
    None,
    /// TCP, UDP and DNS to other machines, with no privileges
    User,
}

#[derive(clap::Args)]
pub struct NetworkOptions {
    /// The guest's network [default: none]
    #[arg(long, alias = "net", value_name = "KIND", conflicts_with = "tap")]
    network: Option<Kind>,
    /// With --network user: lead a port of this host, by default on 127.0.0.1, to the guest; may be repeated
    #[arg(short, long, value_name = "[IP:]HOST:GUEST[/udp]")]
    publish: Vec<Published>,
    /// With --network user: let the guest reach this port of this host; may be repeated
    #[arg(long, value_name = "PORT")]
    allow_host_port: Vec<NonZeroU16>,
    /// An existing TAP, which becomes the guest's eth0
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    tap: Option<String>,
    /// With --tap: the guest's address, or none [default: the one after the TAP's]
    #[arg(long, value_name = "IP/PREFIX", requires = "tap")]
    address: Option<OrNone<Cidr>>,
    /// With --tap: the guest's default route, or none [default: the TAP's address]
    #[arg(long, value_name = "IP", requires = "tap")]
    gateway: Option<OrNone<Ipv4Addr>>,
    /// A name server for the guest; may be repeated
    #[arg(long, value_name = "IP")]
    dns: Vec<Ipv4Addr>,
}

/// The host's end of the guest's card.
pub enum Network {
    Tap(Uplink, File),
    User(UserNetwork),
}

impl NetworkOptions {
    pub fn open(&self) -> Result<Option<Network>> {
        let name_servers = self.dns.clone();
        if self.network == Some(Kind::User) {
            let rules = Rules {
                published: self.publish.clone(),
                host_ports: self.allow_host_port.iter().map(|it| it.get()).collect(),
                name_servers,
            };
            return UserNetwork::start(rules).map(|it| Some(Network::User(it)));
        }
        if !self.publish.is_empty() || !self.allow_host_port.is_empty() {
            return Err(
                Error::new("--publish and --allow-host-port are for the user network")
                    .help("add --network user"),
            );
        }
        match &self.tap {
            Some(name) => {
                let addressing = Addressing {
                    address: self.address,
                    gateway: self.gateway,
                    name_servers,
                };
                Uplink::open(name, &addressing)
                    .map(|(uplink, file)| Some(Network::Tap(uplink, file)))
            }
            None if name_servers.is_empty() => Ok(None),
            None => Err(Error::new("--dns needs a network").help("add --network user, or --tap")),
        }
    }
}

impl Network {
    pub fn uplink(&self) -> &Uplink {
        match self {
            Self::Tap(uplink, _) => uplink,
            Self::User(network) => &network.uplink,
        }
    }

    /// For the emulated host, with its MTU.
    pub fn wire(&mut self) -> Result<(Wire, i32)> {
        let wire = match self {
            Self::Tap(_, file) => Wire::Tap(file.try_clone()?.into()),
            Self::User(network) => Wire::Socket(network.socket()?),
        };
        Ok((wire, self.uplink().guest.mtu))
    }
}

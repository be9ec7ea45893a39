//! The options for the guest's network.

use std::fs::File;
use std::net::Ipv4Addr;

use jumpjack_error::Result;
use jumpjack_sandbox::network::{Addressing, Cidr, OrNone, Uplink, parse_name};

#[derive(clap::Args)]
pub struct NetworkOptions {
    /// An existing TAP, which becomes the guest's eth0
    #[arg(long, value_name = "NAME", value_parser = parse_name)]
    tap: Option<String>,
    /// The guest's address, or none [default: the one after the TAP's]
    #[arg(long, value_name = "IP/PREFIX", requires = "tap")]
    address: Option<OrNone<Cidr>>,
    /// The guest's default route, or none [default: the TAP's address]
    #[arg(long, value_name = "IP", requires = "tap")]
    gateway: Option<OrNone<Ipv4Addr>>,
    /// A name server for the guest; may be repeated
    #[arg(long, value_name = "IP", requires = "tap")]
    dns: Vec<Ipv4Addr>,
}

impl NetworkOptions {
    pub fn is_wanted(&self) -> bool {
        self.tap.is_some()
    }

    pub fn open(&self) -> Result<Option<(Uplink, File)>> {
        let addressing = Addressing {
            address: self.address,
            gateway: self.gateway,
            name_servers: self.dns.clone(),
        };
        (self
            .tap
            .as_ref()
            .map(|name| Uplink::open(name, &addressing)))
        .transpose()
    }
}

//! The guest's network: the options, and the defaults that the TAP suggests.

use std::net::Ipv4Addr;
use std::str::FromStr;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::interface::Address;
use jumpjack_init::job::Network;

use super::tap::{self, Commands, Tap};

#[derive(clap::Args)]
pub struct NetworkOptions {
    /// An existing TAP, which becomes the guest's eth0
    #[arg(long, value_name = "NAME", value_parser = tap::parse_name)]
    tap: Option<String>,
    /// The guest's address, or none [default: the one after the TAP's]
    #[arg(long, value_name = "IP/PREFIX", requires = "tap")]
    address: Option<OrNone<Address>>,
    /// The guest's default route, or none [default: the TAP's address]
    #[arg(long, value_name = "IP", requires = "tap")]
    gateway: Option<OrNone<Ipv4Addr>>,
    /// A name server for the guest; may be repeated
    #[arg(long, value_name = "IP", requires = "tap")]
    dns: Vec<Ipv4Addr>,
}

/// A value, or the word `none`.
#[derive(Clone, Copy)]
struct OrNone<T>(Option<T>);

impl<T: FromStr> FromStr for OrNone<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "none").then(|| text.parse()).transpose().map(Self)
    }
}

/// A TAP, and what the guest is to make of its end.
pub struct Uplink {
    pub tap: Tap,
    pub guest: Network,
}

impl NetworkOptions {
    /// Without an `address` or a `gateway`, they follow from the TAP's address.
    pub fn for_tap(
        tap: String,
        address: Option<Address>,
        gateway: Option<Ipv4Addr>,
        dns: Vec<Ipv4Addr>,
    ) -> Self {
        Self {
            tap: Some(tap),
            address: address.map(|it| OrNone(Some(it))),
            gateway: gateway.map(|it| OrNone(Some(it))),
            dns,
        }
    }

    pub fn is_wanted(&self) -> bool {
        self.tap.is_some()
    }

    pub fn open(&self) -> Result<Option<Uplink>> {
        let Some(name) = &self.tap else {
            return Ok(None);
        };
        let tap = Tap::open(name).context(|| format!("cannot use {name:?} as the TAP"))?;
        let address = self.address(&tap)?;
        let guest = Network {
            mtu: tap.mtu,
            address,
            gateway: self.gateway(&tap, address)?,
            name_servers: self.dns.clone(),
        };
        Ok(Some(Uplink { tap, guest }))
    }

    fn address(&self, tap: &Tap) -> Result<Option<Address>> {
        let Some(OrNone(named)) = self.address else {
            return tap
                .address
                .and_then(Address::neighbour)
                .map(Some)
                .ok_or_else(|| {
                    Error::new(format!(
                        "{:?} has no IPv4 network to take the guest's address from",
                        tap.name
                    ))
                    .help(format!(
                        "give --address IP/PREFIX or --address none, or run: {}",
                        Commands::on(&tap.name).add_address()
                    ))
                });
        };
        let refuse = |address, cause| {
            Err(
                Error::new(format!("the guest cannot have {address}: it is {cause}"))
                    .help("give --address a free address of the TAP's network"),
            )
        };
        match named {
            Some(address) if !address.admits(address.ip) => refuse(address, "reserved"),
            Some(address) if tap.address.is_some_and(|host| host.ip == address.ip) => {
                refuse(address, "the host's own")
            }
            _ => Ok(named),
        }
    }

    fn gateway(&self, tap: &Tap, guest: Option<Address>) -> Result<Option<Ipv4Addr>> {
        let is_beside = |&ip: &Ipv4Addr| guest.is_some_and(|it| it.admits(ip) && it.ip != ip);
        match self.gateway {
            None => Ok(tap.address.map(|host| host.ip).filter(is_beside)),
            Some(OrNone(Some(ip))) if !is_beside(&ip) => Err(Error::new(format!(
                "the gateway {ip} is not another machine on the guest's network"
            ))
            .help("give an --address and a --gateway that share a prefix")),
            Some(OrNone(named)) => Ok(named),
        }
    }
}

impl Uplink {
    /// Follows from the guest's address, so that what the host has learnt from one run holds for
    /// the next.
    pub fn guest_mac(&self) -> Option<String> {
        let [a, b, c, d] = self.guest.address?.ip.octets();
        Some(format!("06:00:{a:02x}:{b:02x}:{c:02x}:{d:02x}"))
    }
}

//! A guest's network: on a TAP, with defaults that follow from the TAP's address, or [without privileges](user).

#[expect(unsafe_code, reason = "it wraps ioctls")]
pub(crate) mod tap;
pub mod user;

use std::fs::File;
use std::net::Ipv4Addr;
use std::str::FromStr;

use ipnet::Ipv4Net;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::Network;
use serde::{Deserialize, Serialize};
pub use tap::parse_name;
use tap::{Commands, Tap};

/// An IPv4 address with its prefix length.
#[derive(Clone, Copy)]
pub struct Cidr(pub Ipv4Net);

impl FromStr for Cidr {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let help = "write an IPv4 address and its prefix length, such as 172.16.0.2/24";
        text.parse().map(Self).map_err(|_| help)
    }
}

/// A value, or the word `none`.
#[derive(Clone, Copy)]
pub struct OrNone<T>(pub Option<T>);

impl<T: FromStr> FromStr for OrNone<T> {
    type Err = T::Err;

    fn from_str(text: &str) -> Result<Self, T::Err> {
        (text != "none").then(|| text.parse()).transpose().map(Self)
    }
}

/// What the user asks of a guest's network. What is not given follows from the TAP's address.
pub struct Addressing {
    /// The guest's address.
    pub address: Option<OrNone<Cidr>>,
    /// Its default route.
    pub gateway: Option<OrNone<Ipv4Addr>>,
    /// If there are any, they replace the root's.
    pub name_servers: Vec<Ipv4Addr>,
}

/// The host's end of a guest's card, and that card's settings.
#[derive(Clone, Serialize, Deserialize)]
pub struct Uplink {
    /// The TAP's name, or `unix:` and a socket's path.
    pub tap: String,
    /// For init.
    pub guest: Network,
}

impl Uplink {
    /// Checks the TAP. It stays busy until the file is dropped.
    pub fn open(name: &str, addressing: &Addressing) -> Result<(Self, File)> {
        let (tap, file) = Tap::open(name).context(|| format!("cannot use {name:?} as the TAP"))?;
        Ok((Self::on(tap, addressing)?, file))
    }

    /// For a TAP that has been checked, and that a monitor may have open.
    pub fn in_use(name: &str, addressing: &Addressing) -> Result<Self> {
        let tap = Tap::look_up(name).context(|| format!("cannot use {name:?} as the TAP"))?;
        Self::on(tap, addressing)
    }

    fn on(tap: Tap, addressing: &Addressing) -> Result<Self> {
        let address = addressing.address(&tap)?;
        let guest = Network {
            mtu: tap.mtu,
            address,
            gateway: addressing.gateway(&tap, address)?,
            name_servers: addressing.name_servers.clone(),
            ..Network::default()
        };
        Ok(Self {
            tap: tap.name,
            guest,
        })
    }

    pub(crate) fn guest_mac(&self) -> Option<String> {
        let bytes = mac_for(self.guest.address?.addr());
        Some(bytes.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

/// It follows from the address, so that the host's ARP entry holds from one run to the next.
const fn mac_for(address: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = address.octets();
    [6, 0, a, b, c, d]
}

impl Addressing {
    fn address(&self, tap: &Tap) -> Result<Option<Ipv4Net>> {
        let Some(OrNone(named)) = self.address else {
            return tap.address.and_then(neighbour).map(Some).ok_or_else(|| {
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
        let named = named.map(|it| it.0);
        let refuse = |address, cause| {
            Err(
                Error::new(format!("the guest cannot have {address}: it is {cause}"))
                    .help("give --address a free address of the TAP's network"),
            )
        };
        match named {
            Some(address) if !is_usable(address, address.addr()) => refuse(address, "reserved"),
            Some(address)
                if tap
                    .address
                    .is_some_and(|host| host.addr() == address.addr()) =>
            {
                refuse(address, "the host's own")
            }
            _ => Ok(named),
        }
    }

    fn gateway(&self, tap: &Tap, guest: Option<Ipv4Net>) -> Result<Option<Ipv4Addr>> {
        let is_beside =
            |&ip: &Ipv4Addr| guest.is_some_and(|it| is_usable(it, ip) && it.addr() != ip);
        match self.gateway {
            None => Ok(tap.address.map(|host| host.addr()).filter(is_beside)),
            Some(OrNone(Some(ip))) if !is_beside(&ip) => Err(Error::new(format!(
                "the gateway {ip} is not another machine on the guest's network"
            ))
            .help("give an --address and a --gateway that share a prefix")),
            Some(OrNone(named)) => Ok(named),
        }
    }
}

/// Whether a host on `network` can have `ip`.
fn is_usable(network: Ipv4Net, ip: Ipv4Addr) -> bool {
    // The first and last are reserved, except on a network that has no others.
    let is_reserved =
        network.prefix_len() < 31 && [network.network(), network.broadcast()].contains(&ip);
    let is_special = ip.is_loopback() || ip.is_multicast() || ip.is_unspecified();
    network.contains(&ip) && !is_reserved && !is_special
}

/// The next address on its network or, at the end of that, the one before.
fn neighbour(address: Ipv4Net) -> Option<Ipv4Net> {
    let candidates = [1, -1].map(|step| address.addr().to_bits().wrapping_add_signed(step).into());
    let ip = candidates.into_iter().find(|&ip| is_usable(address, ip))?;
    Ipv4Net::new(ip, address.prefix_len()).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_neighbour_is_a_usable_address_of_the_same_network() {
        for (address, expected) in [
            ("172.16.0.1/24", Some("172.16.0.2/24")),
            ("172.16.0.254/24", Some("172.16.0.253/24")),
            ("10.0.0.2/30", Some("10.0.0.1/30")),
            ("10.0.0.1/31", Some("10.0.0.0/31")),
            ("10.0.0.1/0", Some("10.0.0.2/0")),
            ("10.0.0.1/32", None),
        ] {
            let neighbour = neighbour(address.parse().unwrap());
            assert_eq!(neighbour.map(|it| it.to_string()).as_deref(), expected);
        }
    }

    #[test]
    fn an_address_needs_a_prefix_that_fits() {
        for text in ["10.0.0.1", "10.0.0.1/", "10.0.0.1/33", "10.0.1/8", "::1/8"] {
            assert!(text.parse::<Cidr>().is_err(), "{text}");
        }
    }
}

//! What the host chooses about the service.

use std::net::Ipv4Addr;
use std::ops::RangeInclusive;

use jumpjack_error::{Error, Result};

const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);
/// The link-local addresses, less the first and last 256, which are reserved.
const ADDRESSES: RangeInclusive<Ipv4Addr> =
    Ipv4Addr::new(169, 254, 1, 0)..=Ipv4Addr::new(169, 254, 254, 255);

/// Whether a guest needs a token to read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Version {
    /// Anybody in the guest may read.
    V1,
    /// Only a client that has first asked for a token may read.
    V2,
}

/// A checked configuration of the service.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Settings {
    pub(crate) version: Version,
    address: Ipv4Addr,
    pub(crate) imds_compat: bool,
}

impl Settings {
    /// Checks `address`; `None` is the default one. With `imds_compat`, answers are never JSON.
    pub fn new(version: Version, address: Option<Ipv4Addr>, imds_compat: bool) -> Result<Self> {
        let address = address.unwrap_or(DEFAULT_ADDRESS);
        if !ADDRESSES.contains(&address) {
            let (first, last) = ADDRESSES.into_inner();
            let message = format!("the MMDS address {address} is not a usable link-local address");
            return Err(Error::new(message).help(format!("choose one from {first} to {last}")));
        }
        Ok(Self {
            version,
            address,
            imds_compat,
        })
    }

    /// Where the guest finds the service.
    pub fn address(&self) -> Ipv4Addr {
        self.address
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_unreserved_link_local_addresses_are_taken() {
        let taken =
            |address: [u8; 4]| Settings::new(Version::V1, Some(address.into()), false).is_ok();
        assert!(taken([169, 254, 1, 0]) && taken([169, 254, 254, 255]));
        assert!(!taken([169, 254, 0, 255]) && !taken([169, 254, 255, 0]) && !taken([10, 0, 0, 1]));
    }
}

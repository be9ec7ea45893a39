//! An entry of `network-interfaces`.

use std::sync::Arc;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{Interface, Link, MacAddress};
use serde::{Deserialize, Serialize};

use super::{Body, LimiterBody};

/// The least that IPv4 allows.
const MIN_MTU: u16 = 68;

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a network interface object")]
pub struct InterfaceBody {
    pub iface_id: String,
    pub host_dev_name: String,
    pub guest_mac: Option<String>,
    pub mtu: Option<u16>,
    pub rx_rate_limiter: Option<LimiterBody>,
    pub tx_rate_limiter: Option<LimiterBody>,
    #[serde(skip_serializing)]
    pub allow_mmds_requests: Option<bool>,
}

impl Body for InterfaceBody {
    fn is_deprecated(&self) -> bool {
        self.allow_mmds_requests.is_some()
    }
}

impl InterfaceBody {
    pub(crate) fn mac(&self) -> Result<Option<MacAddress>> {
        self.guest_mac
            .as_deref()
            .map(str::parse)
            .transpose()
            .context(|| "guest_mac")
    }

    /// `link` is its TAP or socket, if that is open already.
    pub(crate) fn open(&self, link: Option<Arc<Link>>) -> Result<Interface> {
        if let Some(mtu @ ..MIN_MTU) = self.mtu {
            return Err(Error::new(format!("an mtu of {mtu} bytes is too small"))
                .help(format!("use from {MIN_MTU} to 65535")));
        }
        let link = link.map_or_else(|| Link::open(&self.host_dev_name).map(Arc::new), Ok)?;
        let mut interface = Interface::new(&self.iface_id, link);
        (interface.mac, interface.mtu) = (self.mac()?, self.mtu);
        interface.receive_limit = LimiterBody::limit(self.rx_rate_limiter);
        interface.transmit_limit = LimiterBody::limit(self.tx_rate_limiter);
        Ok(interface)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a network interface object")]
pub(crate) struct InterfacePatch {
    pub iface_id: String,
    pub rx_rate_limiter: Option<LimiterBody>,
    pub tx_rate_limiter: Option<LimiterBody>,
}

impl Body for InterfacePatch {}

//! A microVM's network card, set up as the host says.

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::Network;
use jumpjack_netif::Interface;

use crate::system::await_device;

/// Linux's name for the first card.
const CARD: &str = "eth0";

pub fn find_card() -> Result<Interface> {
    await_device(|| Interface::find(CARD)).context(|| "the network card did not appear")
}

pub fn configure(network: &Network) -> Result<()> {
    let card = find_card()?;
    (card.set_mtu(network.mtu).and_then(|()| card.bring_up()))
        .context(|| format!("cannot bring {CARD} up"))?;
    if let Some(address) = network.address {
        card.set_address(address)
            .context(|| format!("cannot give {CARD} the address {address}"))?;
    }
    if let Some(gateway) = network.gateway {
        card.set_gateway(gateway)
            .context(|| format!("cannot make {gateway} the gateway"))?;
    }
    Ok(())
}

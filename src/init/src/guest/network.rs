//! A microVM's network card, set up as the host says.

use std::time::{Duration, Instant};
use std::{fs, thread};

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::Network;
use jumpjack_netif::Interface;

use crate::system::await_device;

/// Linux's name for the first card.
const CARD: &str = "eth0";
/// How long a peer may take none of what is left for it.
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(5);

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

/// A program may exit as soon as the kernel has taken its data, and that must still arrive.
pub fn await_delivery() {
    let (mut least, mut since) = (u64::MAX, Instant::now());
    while let left @ 1.. = unacknowledged_bytes() {
        if left < least {
            (least, since) = (left, Instant::now());
        } else if since.elapsed() > DELIVERY_TIMEOUT {
            return;
        }
        thread::sleep(Duration::from_millis(5));
    }
}

/// Of the TCP connections that were closed in good order, whose states are FIN-WAIT-1, LAST-ACK and CLOSING.
fn unacknowledged_bytes() -> u64 {
    let tables = ["tcp", "tcp6"].map(|it| fs::read_to_string(format!("/proc/net/{it}")));
    let of_row = |row: &str| {
        let mut fields = row.split_whitespace().skip(3);
        let (state, (unsent, _)) = (fields.next()?, fields.next()?.split_once(':')?);
        (u64::from_str_radix(unsent, 16).ok()).filter(|_| matches!(state, "04" | "09" | "0B"))
    };
    let rows = tables.iter().flatten().flat_map(|table| table.lines());
    rows.filter_map(of_row).sum()
}

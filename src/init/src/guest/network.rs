//! A microVM's network card, set up as the job says.

use std::fs;
use std::io::{self, ErrorKind};
use std::net::Ipv4Addr;

use jumpjack_error::{Context, Result};
use jumpjack_init::interface::Interface;
use jumpjack_init::job::Network;

use crate::system::await_device;

/// Linux's name for the first card.
const CARD: &str = "eth0";

pub fn find_card() -> Result<Interface> {
    await_device(|| Interface::find(CARD)).context(|| "the network card did not appear")
}

pub fn configure(network: &Network) -> Result<()> {
    let card = find_card()?;
    (card.set_mtu(network.mtu).and_then(|()| card.raise(0)))
        .context(|| format!("cannot bring {CARD} up"))?;
    if let Some(address) = network.address {
        card.set_address(address)
            .context(|| format!("cannot give {CARD} the address {address}"))?;
    }
    if let Some(gateway) = network.gateway {
        card.set_gateway(gateway)
            .context(|| format!("cannot make {gateway} the gateway"))?;
    }
    if !network.name_servers.is_empty() {
        name_the_servers(&network.name_servers).context(|| "cannot write /etc/resolv.conf")?;
    }
    Ok(())
}

fn name_the_servers(servers: &[Ipv4Addr]) -> io::Result<()> {
    let path = "/etc/resolv.conf";
    fs::create_dir_all("/etc")?;
    // It is often a link to the file of a service that is not running.
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        result => result?,
    }
    let lines = servers.iter().map(|ip| format!("nameserver {ip}\n"));
    fs::write(path, lines.collect::<String>())
}

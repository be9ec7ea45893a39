//! On the emulated host: a bridge between its network card, behind which is the user's TAP, and a TAP
//! for the monitor.

use std::{fs, io};

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{Network, RELAYED_TAP};
use jumpjack_netif::{create_bridge, create_tap};

use crate::network::find_card;

const BRIDGE: &str = "relay";

pub fn start(network: &Network) -> Result<()> {
    let card = find_card()?;
    let join = || -> io::Result<()> {
        // Else this host would announce itself on the user's network. IPv6 may not be built in.
        let _ = fs::write("/proc/sys/net/ipv6/conf/all/disable_ipv6", "1");
        let bridge = create_bridge(BRIDGE, &card)?;
        // Nor is it to filter multicast, or to join a group for that.
        let _ = fs::write(
            format!("/sys/class/net/{BRIDGE}/bridge/multicast_snooping"),
            "0",
        );
        for port in [&card, &create_tap(RELAYED_TAP)?] {
            port.set_mtu(network.mtu)?;
            bridge.add_port(port)?;
            port.bring_up()?;
        }
        bridge.bring_up()
    };
    (join().context(|| "cannot bridge the TAP to the microVM"))
        .help("the emulated host's kernel needs CONFIG_BRIDGE; run kernels/build host again")
}

//! A pod's addresses and routes, which the host has written as requests of rtnetlink.

use std::io;

use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::{FIRST_CARD, PodNetwork};
use jumpjack_netif::{Interface, Rtnetlink};

use crate::system::await_device;

pub fn configure(network: &PodNetwork) -> Result<()> {
    for number in 0..network.cards {
        let card = await_device(|| Interface::find(&format!("eth{number}")))
            .context(|| "a network card did not appear")?;
        if card.index() != FIRST_CARD + number {
            return Err(Error::new("the kernel has network interfaces of its own")
                .help("use the microvm kernel, or one without built-in tunnels"));
        }
    }
    let socket = Rtnetlink::open()?;
    for (what, request) in &network.requests {
        (socket.request(request, |_| io::Result::Ok(()))).context(|| format!("cannot {what}"))?;
    }
    Ok(())
}

//! Gives the guest the network that CNI has made in the calling thread's namespace.
//!
//! Each interface there gets a TAP, and tc passes every frame between the two. The guest's card has
//! the interface's name, hardware address, addresses and routes, so to CNI it is that interface.

#[expect(unsafe_code, reason = "it calls bpf")]
mod catch_all;
pub mod forward;
mod mirror;
mod redirect;

use std::fs;

use jumpjack_error::{Context, Result};
use jumpjack_netif::{Rtnetlink, create_tap};
use jumpjack_sandbox::protocol::PodNetwork;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkLayerType, LinkMessage};

use super::netlink;
use crate::spec::refusal;

/// The index of the interface that it serves follows.
const TAP_PREFIX: &str = "jumpjack";
/// MMIO has room for a few more.
const MAX_CARDS: usize = 8;

/// An interface of the pod's.
#[derive(Default)]
pub struct Link {
    index: u32,
    name: String,
    mtu: u32,
    hardware_address: Vec<u8>,
}

impl Link {
    pub fn tap(&self) -> String {
        format!("{TAP_PREFIX}{}", self.index)
    }

    pub fn mac(&self) -> String {
        let bytes: Vec<_> = self
            .hardware_address
            .iter()
            .map(|it| format!("{it:02x}"))
            .collect();
        bytes.join(":")
    }
}

/// Those that are up, by name, with whether each is of Ethernet.
fn links(socket: &Rtnetlink) -> Result<Vec<(Link, bool)>> {
    let mut links = Vec::new();
    for message in netlink::dump(socket, Message::GetLink(LinkMessage::default()))? {
        let Message::NewLink(LinkMessage {
            header, attributes, ..
        }) = message
        else {
            continue;
        };
        let mut link = Link {
            index: header.index,
            ..Link::default()
        };
        for attribute in attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Address(bytes) => link.hardware_address = bytes,
                _ => {}
            }
        }
        let is_up = header.flags.contains(LinkFlags::Up) || link.name.starts_with(TAP_PREFIX);
        if is_up && !header.flags.contains(LinkFlags::Loopback) {
            links.push((link, header.link_layer_type == LinkLayerType::Ether));
        }
    }
    links.sort_by(|a, b| a.0.name.cmp(&b.0.name));
    Ok(links)
}

/// Fails if another microVM has this namespace's network, whose TAPs [`disconnect`] would take.
pub fn check_unused() -> Result<()> {
    match links(&Rtnetlink::open()?)?
        .iter()
        .any(|it| it.0.name.starts_with(TAP_PREFIX))
    {
        true => Err(refusal(
            "the network of another microVM",
            "put both containers in one pod",
        )),
        false => Ok(()),
    }
}

/// Gives the interfaces in the order of the guest's cards, and how init is to set those up.
pub fn connect() -> Result<(Vec<Link>, PodNetwork)> {
    let (socket, mut cards) = (Rtnetlink::open()?, Vec::new());
    for (link, is_ethernet) in links(&socket).context(|| "cannot list the pod's interfaces")? {
        if !is_ethernet || cards.len() == MAX_CARDS {
            let way_out = format!("give it at most {MAX_CARDS} interfaces, all of Ethernet");
            return Err(refusal(
                format_args!("the interface {:?}", link.name),
                &way_out,
            ));
        }
        cards.push(link);
    }
    if cards.is_empty() {
        return Ok(Default::default());
    }
    let guest = mirror::requests(&socket, &cards)?;
    for card in &cards {
        (join(&socket, card).context(|| format!("cannot connect the guest to {:?}", card.name)))
            .help("the node's kernel needs tun, sch_ingress, cls_u32 and act_mirred")?;
    }
    Ok((cards, guest))
}

fn join(socket: &Rtnetlink, card: &Link) -> std::io::Result<()> {
    let tap = create_tap(&card.tap())?;
    // Else the host would announce itself to the guest. IPv6 may not be built in.
    let _ = fs::write(
        format!("/proc/sys/net/ipv6/conf/{}/disable_ipv6", card.tap()),
        "1",
    );
    // A TAP's limit is a little below a veth's.
    tap.set_mtu(card.mtu.min(65_521).cast_signed())?;
    tap.bring_up()?;
    redirect::add(socket, card.index, tap.index())?;
    redirect::add(socket, tap.index(), card.index)
}

/// Takes the TAPs away, and gives the interfaces back to the namespace.
pub fn disconnect() -> Result<()> {
    let socket = Rtnetlink::open()?;
    for (tap, _) in links(&socket)? {
        let Some(Ok(served)) = tap.name.strip_prefix(TAP_PREFIX).map(str::parse) else {
            continue;
        };
        // CNI may have removed the interface.
        let _ = redirect::remove(&socket, served);
        let mut link = LinkMessage::default();
        link.header.index = tap.index;
        netlink::send(&socket, &netlink::change(Message::DelLink(link)))
            .context(|| format!("cannot remove the TAP {:?}", tap.name))?;
    }
    Ok(())
}

//! Reads the pod's addresses, routes and fixed neighbours, as requests that make the same in the guest.

use std::net::IpAddr;

use jumpjack_error::{Context, Result};
use jumpjack_netif::Rtnetlink;
use jumpjack_sandbox::protocol::{FIRST_CARD, PodNetwork};
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::address::{
    AddressAttribute, AddressFlags, AddressHeaderFlags, AddressMessage,
};
use netlink_packet_route::link::{LinkAttribute, LinkFlags, LinkMessage};
use netlink_packet_route::neighbour::{NeighbourAttribute, NeighbourMessage, NeighbourState};
use netlink_packet_route::route::{
    RouteAddress, RouteAttribute, RouteFlags, RouteHeader, RouteMessage, RouteNextHopFlags,
    RouteProtocol,
};

use super::Link;
use crate::host::netlink;
use crate::spec::refusal;

const LOOPBACK: u32 = 1;
const LOCAL_TABLE: u8 = 255;

struct Cards<'a>(&'a [Link]);

pub fn requests(socket: &Rtnetlink, cards: &[Link]) -> Result<PodNetwork> {
    let dump = |of| netlink::dump(socket, of).context(|| "cannot read the pod's network");
    let mut requests: Vec<_> = cards.iter().zip(FIRST_CARD..).map(link).collect();
    let count = u32::try_from(cards.len()).expect("they are few");
    let (cards, mut routes) = (Cards(cards), Vec::new());
    let addresses = dump(Message::GetAddress(AddressMessage::default()))?;
    let neighbours = dump(Message::GetNeighbour(NeighbourMessage::default()))?;
    for message in [
        addresses,
        neighbours,
        dump(Message::GetRoute(RouteMessage::default()))?,
    ]
    .concat()
    {
        match message {
            Message::NewAddress(it) => requests.extend(cards.address(it)),
            Message::NewNeighbour(it) => requests.extend(cards.neighbour(it)),
            Message::NewRoute(it) => routes.extend(cards.route(it)?),
            _ => {}
        }
    }
    // A gateway must be within reach before a route can name it.
    let is_gateway = |it: &_| {
        matches!(
            it,
            RouteAttribute::Gateway(_) | RouteAttribute::Via(_) | RouteAttribute::MultiPath(_)
        )
    };
    routes.sort_by_key(|route| route.attributes.iter().any(is_gateway));
    requests.extend(routes.into_iter().map(|route| {
        (
            format!("add the route {:?}", route.attributes),
            netlink::addition(Message::NewRoute(route)),
        )
    }));
    Ok(PodNetwork {
        cards: count,
        requests,
    })
}

fn link((card, index): (&Link, u32)) -> (String, Vec<u8>) {
    let mut link = LinkMessage::default();
    link.header.index = index;
    (link.header.flags, link.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
    link.attributes = vec![
        LinkAttribute::IfName(card.name.clone()),
        LinkAttribute::Mtu(card.mtu),
    ];
    (
        format!("bring {} up", card.name),
        netlink::change(Message::SetLink(link)),
    )
}

impl Cards<'_> {
    /// The guest's index for an interface of the pod's.
    fn index(&self, host: u32) -> Option<u32> {
        let card = self
            .0
            .iter()
            .zip(FIRST_CARD..)
            .find(|it| it.0.index == host);
        card.map(|it| it.1)
            .or((host == LOOPBACK).then_some(LOOPBACK))
    }

    fn address(&self, mut address: AddressMessage) -> Option<(String, Vec<u8>)> {
        address.header.index = self.index(address.header.index)?;
        let ip = address.attributes.iter().find_map(|it| match it {
            AddressAttribute::Address(ip) => Some(*ip),
            _ => None,
        })?;
        // The guest makes these by itself.
        if ip.is_loopback() || matches!(ip, IpAddr::V6(ip) if ip.is_unicast_link_local()) {
            return None;
        }
        address.attributes.retain(|it| {
            matches!(
                it,
                AddressAttribute::Address(_)
                    | AddressAttribute::Local(_)
                    | AddressAttribute::Broadcast(_)
            )
        });
        // The route to its network is copied with the others, since some plugins remove it.
        let flags = AddressFlags::Noprefixroute | AddressFlags::Nodad;
        address.attributes.push(AddressAttribute::Flags(flags));
        address.header.flags = AddressHeaderFlags::empty();
        Some((
            format!("add the address {ip}"),
            netlink::addition(Message::NewAddress(address)),
        ))
    }

    fn neighbour(&self, mut neighbour: NeighbourMessage) -> Option<(String, Vec<u8>)> {
        neighbour.header.ifindex = self.index(neighbour.header.ifindex)?;
        neighbour.attributes.retain(|it| {
            matches!(
                it,
                NeighbourAttribute::Destination(_) | NeighbourAttribute::LinkLayerAddress(_)
            )
        });
        (neighbour.header.state == NeighbourState::Permanent).then(|| {
            (
                "add a neighbour".into(),
                netlink::addition(Message::NewNeighbour(neighbour)),
            )
        })
    }

    fn route(&self, mut route: RouteMessage) -> Result<Option<RouteMessage>> {
        let is_link_local = route.attributes.iter().any(
            |it| matches!(it, RouteAttribute::Destination(RouteAddress::Inet6(ip)) if ip.is_unicast_link_local()),
        );
        let header = &mut route.header;
        if header.table == LOCAL_TABLE || is_link_local && header.protocol == RouteProtocol::Kernel
        {
            return Ok(None);
        }
        let unusable = |what| {
            refusal(
                what,
                "use CNI plugins that fill only the main table, or another runtime",
            )
        };
        if header.table != RouteHeader::RT_TABLE_MAIN {
            return Err(unusable("routes by policy"));
        }
        // The other flags tell a state, and are refused in a request.
        header.flags &= RouteFlags::Onlink;
        let index = |host| {
            self.index(host)
                .ok_or_else(|| unusable("a route over an interface that is down"))
        };
        for attribute in &mut route.attributes {
            match attribute {
                RouteAttribute::Oif(interface) => *interface = index(*interface)?,
                RouteAttribute::MultiPath(hops) => {
                    for hop in hops {
                        hop.interface_index = index(hop.interface_index)?;
                        hop.flags &= RouteNextHopFlags::Onlink;
                    }
                }
                _ => {}
            }
        }
        route
            .attributes
            .retain(|it| !matches!(it, RouteAttribute::CacheInfo(_) | RouteAttribute::NhId(_)));
        Ok(Some(route))
    }
}

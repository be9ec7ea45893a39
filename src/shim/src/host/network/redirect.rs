//! The tc rule that sends all that one interface receives out of another.

use std::io;

use jumpjack_netif::Rtnetlink;
use netlink_packet_route::RouteNetlinkMessage as Message;
use netlink_packet_route::tc::{
    TcAction, TcActionAttribute, TcActionMirror, TcActionMirrorOption, TcActionOption,
    TcActionType, TcAttribute, TcFilterU32, TcFilterU32Option, TcHandle, TcMessage, TcMirror,
    TcMirrorActionType, TcOption, TcU32Key, TcU32Selector, TcU32SelectorFlags,
};

use crate::host::netlink;

const INGRESS: TcHandle = TcHandle {
    major: 0xffff,
    minor: 0,
};
/// The first priority, and `ETH_P_ALL` in network order.
const EVERY_PROTOCOL: u32 = 1 << 16 | 3_u16.to_be() as u32;

fn queue(interface: u32) -> TcMessage {
    let mut queue = TcMessage::with_index(interface.cast_signed());
    (queue.header.parent, queue.header.handle) = (TcHandle::INGRESS, INGRESS);
    queue.attributes.push(TcAttribute::Kind("ingress".into()));
    queue
}

pub fn add(socket: &Rtnetlink, from: u32, to: u32) -> io::Result<()> {
    netlink::send(
        socket,
        &netlink::creation(Message::NewQueueDiscipline(queue(from))),
    )?;
    let mut mirror = TcMirror::default();
    (mirror.eaction, mirror.ifindex) = (TcMirrorActionType::EgressRedir, to);
    mirror.generic.action = TcActionType::Stolen;
    let mut action = TcAction::default();
    action.attributes = vec![
        TcActionAttribute::Kind(TcActionMirror::KIND.into()),
        TcActionAttribute::Options(vec![TcActionOption::Mirror(TcActionMirrorOption::Parms(
            mirror,
        ))]),
    ];
    // One key with an empty mask matches every frame.
    let mut selector = TcU32Selector::default();
    (selector.flags, selector.nkeys) = (TcU32SelectorFlags::Terminal, 1);
    selector.keys.push(TcU32Key::default());
    let options = [
        TcFilterU32Option::Selector(selector),
        TcFilterU32Option::Action(vec![action]),
    ];
    let mut filter = TcMessage::with_index(from.cast_signed());
    (filter.header.parent, filter.header.info) = (INGRESS, EVERY_PROTOCOL);
    filter.attributes = vec![
        TcAttribute::Kind(TcFilterU32::KIND.into()),
        TcAttribute::Options(options.map(TcOption::U32).into()),
    ];
    netlink::send(
        socket,
        &netlink::creation(Message::NewTrafficFilter(filter)),
    )
}

pub fn remove(socket: &Rtnetlink, from: u32) -> io::Result<()> {
    netlink::send(
        socket,
        &netlink::change(Message::DelQueueDiscipline(queue(from))),
    )
}

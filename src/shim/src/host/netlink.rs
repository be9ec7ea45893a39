//! Typed requests of rtnetlink, for the host's kernel and for the guest's.

use std::io;

use jumpjack_netif::Rtnetlink;
use netlink_packet_core::{
    NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_EXCL, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
};
use netlink_packet_route::RouteNetlinkMessage as Message;

fn encode(message: Message, flags: u16) -> Vec<u8> {
    let mut message = NetlinkMessage::from(message);
    message.header.flags = NLM_F_REQUEST | flags;
    message.finalize();
    let mut bytes = vec![0; message.buffer_len()];
    message.serialize(&mut bytes);
    bytes
}

/// A request that makes something, or fails if that exists.
pub fn creation(message: Message) -> Vec<u8> {
    encode(message, NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL)
}

/// A request that makes something beside its likes.
pub fn addition(message: Message) -> Vec<u8> {
    encode(message, NLM_F_ACK | NLM_F_CREATE)
}

/// A request that changes or removes something.
pub fn change(message: Message) -> Vec<u8> {
    encode(message, NLM_F_ACK)
}

pub fn send(socket: &Rtnetlink, request: &[u8]) -> io::Result<()> {
    socket.request(request, |_| Ok(()))
}

pub fn dump(socket: &Rtnetlink, of: Message) -> io::Result<Vec<Message>> {
    let mut all = Vec::new();
    socket.request(&encode(of, NLM_F_DUMP), |bytes| {
        let message = NetlinkMessage::deserialize(bytes).map_err(io::Error::other)?;
        if let NetlinkPayload::InnerMessage(message) = message.payload {
            all.push(message);
        }
        Ok(())
    })?;
    Ok(all)
}

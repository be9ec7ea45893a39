//! Either end of a forwarded TCP connection.

use std::io;
use std::net::{Shutdown, TcpStream};
use std::thread;

use super::{Incoming, Outgoing};

/// Joins `socket` to a pair of streams, and returns when both directions have ended.
/// `delivered` is called as soon as the incoming one has.
pub fn relay_connection(
    socket: &TcpStream,
    mut incoming: Incoming,
    outgoing: Outgoing,
    delivered: impl FnOnce(),
) {
    // The peers have applied Nagle's algorithm already, so doing it again would only add delay.
    let _ = socket.set_nodelay(true);
    // An error in either direction concerns this connection alone, whose ends see it close.
    thread::scope(|scope| {
        scope.spawn(|| outgoing.send_all(socket));
        let _ = io::copy(&mut incoming, &mut &*socket);
        drop(incoming);
        let _ = socket.shutdown(Shutdown::Write);
        delivered();
    });
}

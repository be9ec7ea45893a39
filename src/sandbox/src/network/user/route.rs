//! Where the host's kernel would send a packet. Asking it each time, and keeping no list of addresses,
//! also covers ranges that are local as a whole and addresses that come later.

use std::io::{self, Read};
use std::net::Ipv4Addr;

use socket2::{Domain, Socket, Type};

/// `nlmsghdr`, `rtmsg`, and one attribute with an address.
const REQUEST_BYTES: u32 = 36;
const TYPE_OF_ROUTE: usize = 23;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Route {
    /// To another machine.
    Remote,
    /// To the host itself.
    Local,
    /// Nowhere, or to many.
    None,
}

pub struct Routes(Socket);

impl Routes {
    pub fn open() -> io::Result<Self> {
        Socket::new(Domain::from(libc::AF_NETLINK), Type::DGRAM, None).map(Self)
    }

    pub fn to(&mut self, address: Ipv4Addr) -> Route {
        const IPV4: u8 = 2;
        const REQUEST: u16 = 1;
        let request = [
            &REQUEST_BYTES.to_ne_bytes()[..],
            &libc::RTM_GETROUTE.to_ne_bytes(),
            &REQUEST.to_ne_bytes(),
            &[0; 8],
            &[IPV4, 32],
            &[0; 10],
            &8_u16.to_ne_bytes(),
            &libc::RTA_DST.to_ne_bytes(),
            &address.octets(),
        ];
        // The rest of the answer is dropped.
        let mut answer = [0; TYPE_OF_ROUTE + 1];
        let asked = (self.0.send(&request.concat())).and_then(|_| self.0.read_exact(&mut answer));
        let is_route = asked.is_ok() && answer[4..6] == libc::RTM_NEWROUTE.to_ne_bytes();
        match answer[TYPE_OF_ROUTE] {
            libc::RTN_UNICAST if is_route => Route::Remote,
            libc::RTN_LOCAL if is_route => Route::Local,
            _ => Route::None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_of_the_loopbacks_range_is_local_and_its_broadcast_address_is_no_machine() {
        let mut routes = Routes::open().unwrap();
        let found =
            [[127, 0, 0, 1], [127, 255, 255, 255], [127, 9, 9, 9]].map(|it| routes.to(it.into()));
        assert_eq!(found, [Route::Local, Route::None, Route::Local]);
    }
}

//! A second network namespace, which stands for all other machines. Neither has a route out.

use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::process::Command;
use std::sync::mpsc;
use std::thread;

use jumpjack_tests::{output_of, with_network};

/// The host's address, towards the outside.
pub const OWN: &str = "198.51.100.1";
pub const REMOTE: &str = "198.51.100.2";
/// Also outside. It is not the address at which a cloud's real service may answer.
pub const LINK_LOCAL: &str = "169.254.77.7";

pub fn ip(arguments: &str) -> String {
    let mut command = Command::new("ip");
    output_of(
        command
            .env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin")
            .args(arguments.split(' ')),
    )
}

/// Call it in the body of `with_network`. `set_up` runs outside, and its sockets and threads stay there.
pub fn make<T: Send>(set_up: impl FnOnce() -> T + Send) -> T {
    let host = rustix::thread::gettid().as_raw_nonzero();
    let (done, result) = mpsc::channel();
    let outside = || {
        ip(&format!(
            "link add inward type veth peer name outward netns {host}"
        ));
        ip(&format!("address add {REMOTE}/24 dev inward"));
        ip(&format!("address add {LINK_LOCAL}/32 dev inward"));
        ip("link set inward up");
        done.send(set_up()).unwrap();
    };
    thread::scope(|scope| drop(scope.spawn(move || with_network(outside))));
    ip(&format!("address add {OWN}/24 dev outward"));
    ip("link set outward up");
    // As on a real host, every address then has a route. It ends outside, which forwards nothing.
    ip(&format!("route add default via {REMOTE}"));
    result.recv().unwrap()
}

/// Answers each connection, once its first bytes have come.
pub fn serve_tcp(address: &str, port: u16, answer: impl Into<Vec<u8>>) {
    let (listener, answer) = (TcpListener::bind((address, port)).unwrap(), answer.into());
    thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let _ = stream
                .read(&mut [0; 4096])
                .and_then(|_| stream.write_all(&answer));
        }
    });
}

/// Says that the one `name` has the address [`REMOTE`], and that no other exists.
pub fn serve_dns(address: &str, port: u16, name: &str) {
    let socket = UdpSocket::bind((address, port)).unwrap();
    let label = |it: &str| [&[u8::try_from(it.len()).unwrap()], it.as_bytes()].concat();
    let known: Vec<u8> = name.split('.').chain([""]).flat_map(label).collect();
    let remote = REMOTE.parse::<std::net::Ipv4Addr>().unwrap().octets();
    thread::spawn(move || {
        let mut query = [0; 1500];
        while let Ok((_, client)) = socket.recv_from(&mut query) {
            let end = 12 + query[12..].iter().position(|&byte| byte == 0).unwrap() + 5;
            let is_known = query[12..end - 4] == known;
            let has_answer = is_known && query[end - 4..end - 2] == [0, 1];
            let flags = [0x81, if is_known { 0x80 } else { 0x83 }];
            let counts = [0, 1, 0, has_answer.into(), 0, 0, 0, 0];
            let mut answer = [&query[..2], &flags, &counts, &query[12..end]].concat();
            if has_answer {
                answer.extend(
                    [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4]
                        .iter()
                        .chain(&remote),
                );
            }
            socket.send_to(&answer, client).unwrap();
        }
    });
}

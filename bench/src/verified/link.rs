//! A slow link to a web server, as a proxy on the loopback. It needs no privileges.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_base::lock;

const NANOSECONDS_PER_BYTE: u64 = 80;
/// In each direction.
const DELAY: Duration = Duration::from_micros(2500);

/// What has crossed it.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// From the server, with its headers.
    pub bytes: u64,
    /// One for each connection and each request, even if they overlap.
    pub round_trips: u64,
}

/// 100 Mbit/s for all connections together, and 5 ms there and back.
#[derive(Clone)]
pub struct Link {
    pub address: SocketAddr,
    /// With the time until which the wire is busy.
    state: Arc<Mutex<(Traffic, Instant)>>,
}

impl Link {
    pub fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").expect("a port is free");
        let link = Self {
            address: listener.local_addr().expect("it is bound"),
            state: Arc::new((Traffic::default(), Instant::now()).into()),
        };
        let shared = link.clone();
        thread::spawn(move || {
            for (client, link) in listener.incoming().flatten().zip(std::iter::repeat(shared)) {
                thread::spawn(move || link.join(&client, server));
            }
        });
        link
    }

    /// Since the last call.
    pub fn traffic(&self) -> Traffic {
        std::mem::take(&mut lock(&self.state).0)
    }

    fn join(&self, client: &TcpStream, server: SocketAddr) {
        lock(&self.state).0.round_trips += 1;
        // TCP's handshake.
        thread::sleep(2 * DELAY);
        let server = TcpStream::connect(server).expect("the server runs");
        thread::scope(|scope| {
            scope.spawn(|| {
                carry(client, &server, |request| {
                    lock(&self.state).0.round_trips += u64::from(request.starts_with(b"GET "));
                    Instant::now()
                });
            });
            carry(&server, client, |answer| {
                let (traffic, busy) = &mut *lock(&self.state);
                traffic.bytes += answer.len() as u64;
                *busy = Instant::now().max(*busy)
                    + Duration::from_nanos(answer.len() as u64 * NANOSECONDS_PER_BYTE);
                *busy
            });
        });
    }
}

/// `send` gives the time at which the last of some bytes is on the wire.
fn carry(mut from: &TcpStream, mut to: &TcpStream, send: impl Fn(&[u8]) -> Instant) {
    // Enough to keep the wire busy during the delay.
    let (queue, queued) = mpsc::sync_channel::<(Instant, Vec<u8>)>(8);
    to.set_nodelay(true).expect("it is TCP");
    thread::scope(|scope| {
        scope.spawn(move || {
            let _ = queued.iter().try_for_each(|(sent, bytes)| {
                thread::sleep((sent + DELAY).saturating_duration_since(Instant::now()));
                to.write_all(&bytes)
            });
            to.shutdown(Shutdown::Both)
        });
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer) {
            if queue
                .send((send(&buffer[..count]), buffer[..count].into()))
                .is_err()
            {
                break;
            }
        }
        drop(queue);
    });
}

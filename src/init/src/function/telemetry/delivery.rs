//! Sending batches to a subscriber: a JSON list over HTTP, or a line for each record over TCP.
//!
//! No wait here has a time limit, which would pass while the guest is frozen and cause a batch to be
//! sent twice. A subscriber that hangs only fills its own buffer.

use std::io::{self, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::subscription::Destination;
use crate::http::read_lines;

/// Each pause is twice the one before, so they come to about three seconds.
const RETRIES: u32 = 7;
const FIRST_PAUSE: Duration = Duration::from_millis(25);
const MAX_RESPONSE_HEAD: u64 = 16 << 10;

pub struct Sender<'a> {
    destination: &'a Destination,
    /// Only bare TCP keeps its connection.
    kept: Option<TcpStream>,
}

impl<'a> Sender<'a> {
    pub fn new(destination: &'a Destination) -> Self {
        let kept = None;
        Self { destination, kept }
    }

    /// Returns whether the subscriber has taken it.
    pub fn send(&mut self, batch: &[Arc<str>]) -> bool {
        let message = match &self.destination.http_head {
            None => batch.join("\n") + "\n",
            Some(head) => {
                let records = batch.join(",");
                format!(
                    "{head}Content-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n[{records}]",
                    records.len() + 2
                )
            }
        };
        self.attempt(&message).is_ok()
            || (0..RETRIES).any(|retry| {
                thread::sleep(FIRST_PAUSE * (1 << retry));
                self.attempt(&message).is_ok()
            })
    }

    fn attempt(&mut self, message: &str) -> io::Result<()> {
        let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, self.destination.port));
        let mut stream = self.kept.take().map_or_else(connect, Ok)?;
        stream.set_nodelay(true)?;
        stream.write_all(message.as_bytes())?;
        if self.destination.http_head.is_none() {
            self.kept = Some(stream);
            return Ok(());
        }
        let head = read_lines(&mut BufReader::new(stream.take(MAX_RESPONSE_HEAD)))?;
        match head.split(|&it| it == b' ').nth(1) {
            Some([b'2', ..]) => Ok(()),
            _ => Err(io::ErrorKind::InvalidData.into()),
        }
    }
}

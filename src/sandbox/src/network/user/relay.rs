//! The two threads that carry frames between the guest's socket and passt, through the firewall.

use std::io::{self, BufReader, Read};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use socket2::Socket;

use super::firewall::{Firewall, Verdict};
use super::frames::ETHERNET_HEADER;
use super::route::Routes;
use super::{MTU, SOCKET_BUFFER, passt};
use crate::terminal::say;

const LARGEST_FRAME: usize = ETHERNET_HEADER + 65_535;

pub struct Relay {
    pub firewall: Firewall,
    pub passt: UnixStream,
    /// Whether the guest has gone, after which passt is meant to end.
    pub has_ended: AtomicBool,
}

impl Relay {
    /// Returns once the guest has gone and passt has ended. Each message of `guest` is a frame.
    pub fn run(&self, guest: &Socket, routes: Routes) {
        let _ = guest.set_send_buffer_size(SOCKET_BUFFER);
        thread::scope(|scope| {
            scope.spawn(|| {
                let Err(error) = self.carry_in(guest);
                if !self.has_ended.load(SeqCst) {
                    say(format_args!(
                        "warning: the guest has lost its network: passt has ended ({error})"
                    ));
                }
            });
            let _ = self.carry_out(guest, routes);
            self.has_ended.store(true, SeqCst);
            let _ = self.passt.shutdown(Shutdown::Write);
        });
    }

    fn carry_out(&self, mut guest: &Socket, mut routes: Routes) -> io::Result<()> {
        // One byte more shows a frame that is too long.
        let mut buffer = vec![0; passt::LENGTH + ETHERNET_HEADER + usize::from(MTU) + 1];
        loop {
            let end = match guest.read(&mut buffer[passt::LENGTH..]) {
                Ok(0) => return Ok(()),
                Ok(length) if passt::LENGTH + length == buffer.len() => continue,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => passt::LENGTH + result?,
            };
            match self
                .firewall
                .outbound(&buffer[passt::LENGTH..end], |to| routes.to(to))
            {
                // If passt has failed, the other thread says so, and the guest must not be held up.
                Verdict::Pass => _ = passt::send(&self.passt, &mut buffer[..end]),
                Verdict::Refuse(answer) => _ = guest.send_with_flags(&answer, libc::MSG_DONTWAIT),
                Verdict::Drop => {}
            }
        }
    }

    fn carry_in(&self, guest: &Socket) -> io::Result<std::convert::Infallible> {
        let mut stream = BufReader::with_capacity(4 * LARGEST_FRAME, &self.passt);
        let mut buffer = vec![0; LARGEST_FRAME];
        loop {
            let frame = passt::receive(&mut stream, &mut buffer)?;
            self.firewall.note_inbound(frame);
            // If the guest has gone, the other thread notices.
            let _ = guest.send(frame);
        }
    }
}

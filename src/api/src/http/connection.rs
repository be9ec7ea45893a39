//! One client's connection. Nothing here blocks, so a client that stalls holds up only itself.

use std::error::Error;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use jumpjack_http::{CONTINUE, RequestHead};
use rustix::event::{PollFd, PollFlags};

use super::message::Response;

const MAX_HEAD_SIZE: usize = 16 << 10;

pub(crate) struct Connection {
    stream: UnixStream,
    payload_limit: usize,
    input: Vec<u8>,
    /// No request is read until this has been sent, which bounds both buffers.
    output: Vec<u8>,
    has_sent_continue: bool,
    /// Input is then read and dropped, so that a client that is still sending gets its answer.
    is_closing: bool,
    /// The minor HTTP version of a request whose response has yet to come. Nothing is read meanwhile.
    unanswered: Option<u8>,
    pub last_active: Instant,
}

impl Connection {
    pub fn new(stream: UnixStream, payload_limit: usize) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream,
            payload_limit,
            input: Vec::new(),
            output: Vec::new(),
            has_sent_continue: false,
            is_closing: false,
            unanswered: None,
            last_active: Instant::now(),
        })
    }

    pub fn turn_away(mut self, response: &Response) {
        // A new socket has room for it.
        let _ = self.stream.write_all(&response.encode(1, false));
    }

    /// Nothing, while a response is awaited.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        let events = if self.output.is_empty() {
            PollFlags::IN
        } else {
            PollFlags::OUT
        };
        (self.unanswered.is_none()).then(|| PollFd::new(&self.stream, events))
    }

    /// It is sent at the next [`Connection::advance`].
    pub fn respond(&mut self, response: &Response) {
        if let Some(minor_version) = self.unanswered.take() {
            self.output = response.encode(minor_version, !self.is_closing);
        }
    }

    /// Does what can be done now, and returns false once it is over. `ask` gets each request, and
    /// [`Connection::respond`] must follow.
    // It has a stack frame of its own, so that the caller can wipe it.
    #[inline(never)]
    pub fn advance(&mut self, ask: impl Fn(&str, &str, &[u8])) -> bool {
        let result = self.exchange(ask);
        self.last_active = Instant::now();
        match result {
            Ok(()) => true,
            Err(error) => matches!(
                error.kind(),
                io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
            ),
        }
    }

    fn exchange(&mut self, ask: impl Fn(&str, &str, &[u8])) -> io::Result<()> {
        if self.output.is_empty() {
            let mut bytes = [0; 8192];
            match self.stream.read(&mut bytes)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                _ if self.is_closing => return Ok(()),
                length => self.input.extend(&bytes[..length]),
            }
        }
        loop {
            while !self.output.is_empty() {
                let length = self.stream.write(&self.output)?;
                self.output.drain(..length);
            }
            if self.unanswered.is_some() {
                return Ok(());
            }
            if self.is_closing {
                return self.stream.shutdown(Shutdown::Write);
            }
            match self.next_output(&ask) {
                Ok(Some(output)) => self.output = output,
                Ok(None) => return Ok(()),
                Err(why) => {
                    (self.is_closing, self.input) = (true, Vec::new());
                    self.output = Response::malformed(&why.to_string()).encode(1, false);
                }
            }
        }
    }

    /// Passes on the first request in the input once it is whole. Returns an interim response, if one is due.
    fn next_output(
        &mut self,
        ask: impl Fn(&str, &str, &[u8]),
    ) -> Result<Option<Vec<u8>>, Box<dyn Error>> {
        let Some(head) = RequestHead::parse(&self.input, MAX_HEAD_SIZE)? else {
            return Ok(None);
        };
        let (size, limit) = (head.content_length()?, self.payload_limit);
        if size > limit {
            return Err(format!(
                "the body has {size} bytes, and the limit is {limit} bytes; raise --http-api-max-payload-size"
            ).into());
        }
        let Some(body) = self.input[head.size..].get(..size) else {
            let is_due = head.expects_continue() && !self.has_sent_continue;
            self.has_sent_continue |= is_due;
            return Ok(is_due.then(|| CONTINUE.to_vec()));
        };
        (self.has_sent_continue, self.is_closing) = (false, !head.keep_alive());
        ask(head.method, head.path, body);
        self.unanswered = Some(head.minor_version);
        self.input = self.input.split_off(head.size + size);
        Ok(None)
    }
}

//! One client. Nothing here waits, so a client that stalls holds up only itself.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};

use super::message::{Head, Manner, Response};

pub(crate) struct Connection {
    stream: UnixStream,
    payload_limit: usize,
    input: Vec<u8>,
    /// No request is read while this waits, which bounds both.
    output: Vec<u8>,
    has_sent_continue: bool,
    /// Input is then read and dropped, so that a client that is still sending gets its answer.
    is_closing: bool,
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
            last_active: Instant::now(),
        })
    }

    pub fn turn_away(mut self, response: &Response) {
        // A new socket has room for it.
        let _ = self.stream.write_all(&response.encode(Manner::LAST));
    }

    pub fn interest(&self) -> PollFd<'_> {
        PollFd::new(
            &self.stream,
            if self.output.is_empty() {
                PollFlags::IN
            } else {
                PollFlags::OUT
            },
        )
    }

    /// Does what can be done now, with `ask` answering each request. Returns false once it is over.
    // Its frame is its own, so that the caller can wipe it.
    #[inline(never)]
    pub fn advance(&mut self, ask: impl Fn(&str, &str, &[u8]) -> Response) -> bool {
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

    fn exchange(&mut self, ask: impl Fn(&str, &str, &[u8]) -> Response) -> io::Result<()> {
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
            if self.is_closing {
                return self.stream.shutdown(Shutdown::Write);
            }
            match self.next_output(&ask) {
                Some(output) => self.output = output,
                None => return Ok(()),
            }
        }
    }

    /// Nothing, until more input comes.
    fn next_output(&mut self, ask: impl Fn(&str, &str, &[u8]) -> Response) -> Option<Vec<u8>> {
        let head = match Head::parse(&self.input)
            .transpose()?
            .and_then(|head| self.check_size(head))
        {
            Ok(head) => head,
            Err(why) => {
                (self.is_closing, self.input) = (true, Vec::new());
                return Some(Response::malformed(&why).encode(Manner::LAST));
            }
        };
        let Some(body) = self.input[head.size..].get(..head.body_size) else {
            let is_owed =
                head.expects_continue && !std::mem::replace(&mut self.has_sent_continue, true);
            return is_owed.then(|| b"HTTP/1.1 100 Continue\r\n\r\n".to_vec());
        };
        let response = ask(&head.method, &head.path, body);
        self.input = self.input.split_off(head.size + head.body_size);
        (self.has_sent_continue, self.is_closing) = (false, head.manner.is_last);
        Some(response.encode(head.manner))
    }

    fn check_size(&self, head: Head) -> Result<Head, String> {
        let (size, limit) = (head.body_size, self.payload_limit);
        if size > limit {
            return Err(format!(
                "the body has {size} bytes, and the limit is {limit} bytes; raise --http-api-max-payload-size"
            ));
        }
        Ok(head)
    }
}

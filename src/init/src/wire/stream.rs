//! The two ends of a stream, which behave like those of a pipe.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use super::frame::Frame;
use super::{Link, MAX_PAYLOAD, StreamId, WINDOW, lock, violation};

/// Credit is returned in lumps, so that typing does not cost a second frame for each key.
const CREDIT_LUMP: usize = WINDOW / 4;

/// A value whose changes can be waited for.
#[derive(Default)]
pub(super) struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    pub(super) fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut lock(&self.value));
        self.changed.notify_all();
        result
    }

    fn wait_until(&self, ready: impl Fn(&T) -> bool) -> MutexGuard<'_, T> {
        self.changed
            .wait_while(lock(&self.value), |value| !ready(value))
            .unwrap_or_else(|poison| poison.into_inner())
    }
}

#[derive(Default, Clone, Copy, PartialEq)]
enum Supply {
    #[default]
    Open,
    Ended,
    Cut,
}

/// What has arrived on a stream and is not read yet.
#[derive(Default)]
pub(super) struct Inbox {
    bytes: VecDeque<u8>,
    supply: Supply,
}

impl Inbox {
    pub(super) fn add(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.check_open()?;
        if self.bytes.len() + bytes.len() > WINDOW {
            return Err(violation("a stream overran its window"));
        }
        self.bytes.extend(bytes);
        Ok(())
    }

    pub(super) fn end(&mut self) -> io::Result<()> {
        self.check_open()?;
        self.supply = Supply::Ended;
        Ok(())
    }

    pub(super) fn cut(&mut self) {
        if self.supply == Supply::Open {
            self.supply = Supply::Cut;
        }
    }

    fn check_open(&self) -> io::Result<()> {
        match self.supply {
            Supply::Open => Ok(()),
            Supply::Ended | Supply::Cut => Err(violation("a stream went on after its end")),
        }
    }
}

/// How much of a stream's window is taken.
#[derive(Default)]
pub(super) struct Allowance {
    in_flight: usize,
    withdrawn: bool,
}

impl Allowance {
    pub(super) fn add(&mut self, count: u32) -> io::Result<()> {
        self.in_flight = (self.in_flight.checked_sub(count as usize))
            .ok_or_else(|| violation("credit came for bytes that were never sent"))?;
        Ok(())
    }

    pub(super) fn withdraw(&mut self) {
        self.withdrawn = true;
    }
}

/// The reading end of a stream. Dropping it makes the other side's writes fail.
pub struct Incoming {
    link: Link,
    id: StreamId,
    inbox: Arc<Watched<Inbox>>,
    credit_owed: usize,
}

impl Incoming {
    pub(super) fn new(link: Link, id: StreamId, inbox: Arc<Watched<Inbox>>) -> Self {
        Self {
            link,
            id,
            inbox,
            credit_owed: 0,
        }
    }

    fn return_credit(&mut self, count: usize) {
        self.credit_owed += count;
        if self.credit_owed >= CREDIT_LUMP {
            let credit = u32::try_from(self.credit_owed).expect("a read is at most one window");
            self.credit_owed = 0;
            // What has arrived is still worth reading when the connection is gone.
            let _ = self.link.send_frame(&Frame::Credit(self.id, credit));
        }
    }
}

impl Read for Incoming {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut inbox = (self.inbox)
            .wait_until(|inbox| !inbox.bytes.is_empty() || inbox.supply != Supply::Open);
        if inbox.bytes.is_empty() && inbox.supply == Supply::Cut {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let count = inbox.bytes.read(buffer)?;
        drop(inbox);
        self.return_credit(count);
        Ok(count)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.link.forget_incoming(self.id);
        if lock(&self.inbox.value).supply == Supply::Open {
            let _ = self.link.send_frame(&Frame::Refuse(self.id));
        }
    }
}

/// The writing end of a stream. Dropping it gives the other side an end of file.
pub struct Outgoing {
    link: Link,
    id: StreamId,
    allowance: Arc<Watched<Allowance>>,
}

impl Outgoing {
    pub(super) fn new(link: Link, id: StreamId, allowance: Arc<Watched<Allowance>>) -> Self {
        Self {
            link,
            id,
            allowance,
        }
    }

    /// Sends all that `source` gives, in frames as large as it allows, and ends the stream.
    pub fn send_all(mut self, source: impl Read) -> io::Result<()> {
        let mut source = io::BufReader::with_capacity(MAX_PAYLOAD, source);
        io::copy(&mut source, &mut self).map(drop)
    }
}

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut allowance = (self.allowance).wait_until(|it| it.withdrawn || it.in_flight < WINDOW);
        if allowance.withdrawn {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let count = (WINDOW - allowance.in_flight)
            .min(MAX_PAYLOAD)
            .min(bytes.len());
        allowance.in_flight += count;
        drop(allowance);
        self.link
            .send_frame(&Frame::Data(self.id, &bytes[..count]))?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        self.link.forget_outgoing(self.id);
        let _ = self.link.send_frame(&Frame::End(self.id));
    }
}

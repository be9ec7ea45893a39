//! The two ends of a stream, which behave like those of a pipe.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind, Read, Write};
use std::sync::{Arc, Condvar, Mutex, MutexGuard};

use super::{Frame, MAX_DATA, StreamId, Transport, violation};
use crate::lock;

/// The most that is buffered for one stream.
pub const WINDOW: usize = 256 * 1024;
/// Credit is returned in batches, so that typing does not cost a second frame for each key.
const CREDIT_BATCH: usize = WINDOW / 4;

/// A value whose changes can be waited for.
#[derive(Default)]
struct Watched<T> {
    value: Mutex<T>,
    changed: Condvar,
}

impl<T> Watched<T> {
    fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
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

/// What has arrived on a stream and is not read yet.
#[derive(Default)]
struct ReceiveBuffer {
    bytes: VecDeque<u8>,
    has_ended: bool,
    is_aborted: bool,
}

/// How much of a stream's window is taken.
#[derive(Default)]
struct SendWindow {
    in_flight: usize,
    is_closed: bool,
}

type Open<T> = Mutex<BTreeMap<StreamId, Arc<Watched<T>>>>;

/// The open streams of one link.
pub(super) struct StreamTable {
    pub(super) transport: Arc<dyn Transport>,
    incoming: Open<ReceiveBuffer>,
    outgoing: Open<SendWindow>,
}

/// A frame for a closed stream is no fault: it may have been on its way when the stream closed.
fn update<T>(
    streams: &Open<T>,
    id: StreamId,
    change: impl FnOnce(&mut T) -> Result<(), &'static str>,
) -> io::Result<()> {
    let result = lock(streams).get(&id).map(|stream| stream.update(change));
    result.unwrap_or(Ok(())).map_err(violation)
}

impl StreamTable {
    pub(super) fn new(transport: Arc<dyn Transport>) -> Self {
        Self {
            transport,
            incoming: Mutex::default(),
            outgoing: Mutex::default(),
        }
    }

    pub(super) fn on_data(&self, id: StreamId, bytes: &[u8]) -> io::Result<()> {
        update(&self.incoming, id, |buffer| {
            if buffer.has_ended || buffer.bytes.len() + bytes.len() > WINDOW {
                return Err("a stream went past its end or its window");
            }
            buffer.bytes.extend(bytes);
            Ok(())
        })
    }

    pub(super) fn on_end(&self, id: StreamId) -> io::Result<()> {
        update(&self.incoming, id, |buffer| {
            let had_ended = std::mem::replace(&mut buffer.has_ended, true);
            (!had_ended).then_some(()).ok_or("a stream ended twice")
        })
    }

    pub(super) fn on_credit(&self, id: StreamId, count: u32) -> io::Result<()> {
        update(&self.outgoing, id, |window| {
            let left = window.in_flight.checked_sub(count as usize);
            window.in_flight = left.ok_or("credit came for bytes that were never sent")?;
            Ok(())
        })
    }

    pub(super) fn on_reset(&self, id: StreamId) -> io::Result<()> {
        update(&self.outgoing, id, |window| {
            window.is_closed = true;
            Ok(())
        })
    }

    pub(super) fn abort(&self) {
        for buffer in lock(&self.incoming).values() {
            buffer.update(|it| it.is_aborted = true);
        }
        for window in lock(&self.outgoing).values() {
            window.update(|it| it.is_closed = true);
        }
    }

    pub(super) fn abort_one(&self, id: StreamId) {
        let buffer = lock(&self.incoming).remove(&id);
        buffer.inspect(|it| it.update(|it| it.is_aborted = true));
        let _ = self.on_reset(id);
    }

    fn send(&self, frame: Frame<()>, payload: &[u8]) -> io::Result<()> {
        self.transport.send(frame.encode(payload.len()), payload)
    }
}

/// The reading end of a stream. Dropping it makes the other side's writes fail.
pub struct Incoming {
    table: Arc<StreamTable>,
    id: StreamId,
    buffer: Arc<Watched<ReceiveBuffer>>,
    credit_owed: usize,
}

impl Incoming {
    pub(super) fn open(table: Arc<StreamTable>, id: StreamId) -> Self {
        let buffer = Arc::<Watched<_>>::default();
        lock(&table.incoming).insert(id, buffer.clone());
        Self {
            table,
            id,
            buffer,
            credit_owed: 0,
        }
    }

    /// Takes what has arrived, without waiting for more.
    pub fn take_buffered(&mut self) -> Vec<u8> {
        let bytes = std::mem::take(&mut lock(&self.buffer.value).bytes);
        self.return_credit(bytes.len());
        bytes.into()
    }

    fn return_credit(&mut self, count: usize) {
        self.credit_owed += count;
        if self.credit_owed >= CREDIT_BATCH {
            let credit = u32::try_from(self.credit_owed).expect("a read is at most one window");
            self.credit_owed = 0;
            // What has arrived is still worth reading when the connection is gone.
            let _ = self.table.send(Frame::Credit(self.id, credit), &[]);
        }
    }
}

impl Read for Incoming {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let mut buffer =
            (self.buffer).wait_until(|it| !it.bytes.is_empty() || it.has_ended || it.is_aborted);
        if buffer.bytes.is_empty() && !buffer.has_ended {
            return Err(ErrorKind::ConnectionAborted.into());
        }
        let count = buffer.bytes.read(bytes)?;
        drop(buffer);
        self.return_credit(count);
        Ok(count)
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        lock(&self.table.incoming).remove(&self.id);
        if !lock(&self.buffer.value).has_ended {
            let _ = self.table.send(Frame::Reset(self.id), &[]);
        }
    }
}

/// The writing end of a stream. Dropping it gives the other side an end of file.
pub struct Outgoing {
    table: Arc<StreamTable>,
    id: StreamId,
    window: Arc<Watched<SendWindow>>,
}

impl Outgoing {
    pub(super) fn open(table: Arc<StreamTable>, id: StreamId) -> Self {
        let window = Arc::<Watched<_>>::default();
        lock(&table.outgoing).insert(id, window.clone());
        Self { table, id, window }
    }

    /// Sends all that `source` gives, in frames as large as it allows, and ends the stream.
    pub fn send_all(mut self, source: impl Read) -> io::Result<()> {
        let mut source = io::BufReader::with_capacity(MAX_DATA, source);
        io::copy(&mut source, &mut self).map(drop)
    }
}

impl Write for Outgoing {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let mut window = (self.window).wait_until(|it| it.is_closed || it.in_flight < WINDOW);
        if window.is_closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let count = (WINDOW - window.in_flight).min(MAX_DATA).min(bytes.len());
        window.in_flight += count;
        drop(window);
        self.table.transport.wait_for_room();
        self.table.send(Frame::Data(self.id), &bytes[..count])?;
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for Outgoing {
    fn drop(&mut self) {
        lock(&self.table.outgoing).remove(&self.id);
        let _ = self.table.send(Frame::End(self.id), &[]);
    }
}

//! Carrying operations out on an NBD server, across any number of its restarts.
//!
//! A server that dies may lose the writes that it has acknowledged but not flushed, while the guest
//! still counts on its next flush to cover them. So the engine keeps those writes, and replays them
//! on a new connection before anything else.

use std::collections::VecDeque;
use std::io;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use jumpjack_nbd::{Command, Export, Lease, Request, Uri};
use rustix::event::PollFlags;

use super::connection::Connection;
use crate::log_budget::LogBudget;
use crate::virtio::block::storage::{Completion, Engine, Operation, Tag};
use crate::virtio::buffers::{Buffers, OwnedBuffers};
use crate::{lock, to_u32};

/// A transfer is cut into requests of this size, so that the server reads one while it sends another.
pub(super) const CHUNK: usize = 512 << 10;
/// The longest read that is ever sent whole. Every server takes 32 MiB.
const MAX_WHOLE_READ: usize = 4 << 20;
const MAX_SENT: usize = 64;
/// Writes wait while so many bytes are kept for a replay. At half of it, the engine flushes by itself.
pub(super) const MAX_UNFLUSHED: usize = 16 << 20;
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

pub(super) struct NbdEngine {
    uri: Uri,
    /// As it was at the first connection.
    export: Export,
    lease: Option<Arc<Mutex<Lease>>>,
    /// Set once another client has written, after which every operation fails.
    has_lapsed: bool,
    connection: Option<Connection>,
    /// Parts that have not been sent on this connection.
    waiting: VecDeque<Part>,
    /// Parts that await their replies, with their cookies.
    sent: Vec<(u64, Part)>,
    last_cookie: u64,
    /// Of those that this server has been sent whole.
    longest_read: usize,
    unflushed: Unflushed,
    /// Whether `complete` has work that no event will announce.
    has_submissions: bool,
    /// Set once the machine has ended, after which every write is flushed.
    is_winding_up: bool,
    /// Why the server cannot be used, as it was last logged.
    outage: String,
    retry_at: Instant,
    retry_delay: Duration,
    log: LogBudget,
}

/// One of the device's operations. It is complete when the last of its parts lets go of it.
struct Job {
    tag: Tag,
    buffers: Option<OwnedBuffers>,
    error: OnceLock<io::Error>,
}

/// One NBD request.
#[derive(Clone)]
struct Part {
    command: Command,
    offset: u64,
    length: usize,
    /// Its job, and where in the job's buffers it begins. The engine's own requests have none.
    job: Option<(Arc<Job>, usize)>,
    /// A write's bytes, copied when it is first sent, since the guest may then reuse its buffers.
    data: Option<Arc<Vec<u8>>>,
    /// For a flush: how many writes had been acknowledged, ever, when it was sent.
    covers: usize,
}

/// The writes that were acknowledged and not yet flushed, in that order.
#[derive(Default)]
struct Unflushed {
    writes: VecDeque<Part>,
    bytes: usize,
    /// How many of them the server has acknowledged on this connection.
    on_server: usize,
    /// How many came before them.
    flushed: usize,
    /// Set by a flush that fails. A later one could succeed without the writes that were lost.
    has_lost_writes: bool,
}

impl Part {
    fn new(command: Command, offset: u64, length: usize) -> Self {
        Self {
            command,
            offset,
            length,
            job: None,
            data: None,
            covers: 0,
        }
    }

    /// Its share of the guest's buffers.
    fn buffers(&self) -> Buffers<'_> {
        let share = self.job.as_ref().and_then(|(job, start)| {
            let mut buffers = job.buffers.as_ref()?.borrow();
            buffers.skip(*start);
            buffers.take(self.length)
        });
        share.unwrap_or_default()
    }

    fn finish(self, result: io::Result<()>, completions: &mut Vec<Completion>) {
        let Some((job, _)) = self.job else { return };
        if let Err(error) = result {
            let _ = job.error.set(error);
        }
        if let Some(Job { tag, error, .. }) = Arc::into_inner(job) {
            completions.push((tag, error.into_inner().map_or(Ok(()), Err)));
        }
    }
}

impl Unflushed {
    fn add(&mut self, write: &Part) {
        self.writes.push_back(Part {
            job: None,
            ..write.clone()
        });
        (self.bytes, self.on_server) = (self.bytes + write.length, self.on_server + 1);
    }

    fn forget_up_to(&mut self, count: usize) {
        while self.flushed < count
            && let Some(write) = self.writes.pop_front()
        {
            (self.bytes, self.on_server) = (self.bytes - write.length, self.on_server - 1);
            self.flushed += 1;
        }
    }

    fn next_to_replay(&self) -> Option<&Part> {
        self.writes.get(self.on_server)
    }
}

impl NbdEngine {
    pub fn new(uri: Uri, export: Export, connection: Option<Connection>) -> Self {
        Self {
            uri,
            export,
            lease: None,
            has_lapsed: false,
            connection,
            waiting: VecDeque::new(),
            sent: Vec::new(),
            last_cookie: 0,
            longest_read: 0,
            unflushed: Unflushed::default(),
            has_submissions: false,
            is_winding_up: false,
            outage: String::new(),
            retry_at: Instant::now(),
            retry_delay: FIRST_RETRY,
            log: LogBudget::default(),
        }
    }

    /// With the lease of its first connection, if that has one.
    pub fn under(mut self, lease: Option<Arc<Mutex<Lease>>>) -> Self {
        self.lease = lease;
        self
    }

    /// Takes a new connection's lease, if nobody else has written since the last one's.
    fn take_lease(&mut self, new: Option<Lease>) -> bool {
        let Some(mut held) = self.lease.as_deref().map(lock) else {
            return new.is_none();
        };
        let new = new.filter(|it| held.covers(&it.version, &it.writer));
        new.map(|it| *held = it).is_some()
    }

    fn needs_server(&self) -> bool {
        !self.waiting.is_empty() || self.unflushed.next_to_replay().is_some()
    }

    fn reconnect(&mut self) {
        let traits = |export: Export| {
            let flags = [Export::READ_ONLY, Export::SEND_FLUSH, Export::SEND_TRIM];
            (export.size(), flags.map(|flag| export.has(flag)))
        };
        match Connection::open(&self.uri) {
            Ok((connection, export, lease)) if traits(export) == traits(self.export) => {
                if !self.take_lease(lease) {
                    (self.has_lapsed, self.unflushed) = (true, Unflushed::default());
                    return;
                }
                self.connection = Some(connection);
                if !std::mem::take(&mut self.outage).is_empty() && self.log.allows() {
                    log::info!(
                        "the NBD server at \"{}\" is back",
                        self.uri.socket.display()
                    );
                }
            }
            Ok(_) => {
                self.back_off("it is back with an export of another size or other flags".into())
            }
            Err(error) => self.back_off(error.to_string()),
        }
    }

    fn back_off(&mut self, cause: String) {
        self.retry_at = Instant::now() + self.retry_delay;
        self.retry_delay = (2 * self.retry_delay).min(LONGEST_RETRY);
        if cause != self.outage && self.log.allows() {
            let socket = self.uri.socket.display();
            log::warn!("the guest's requests wait for the NBD server at \"{socket}\": {cause}");
        }
        self.outage = cause;
    }

    /// Has the next connection do all that this one has not confirmed.
    fn start_over(&mut self) {
        (self.unflushed.on_server, self.longest_read) = (0, 0);
        for (_, part) in self
            .sent
            .drain(..)
            .rev()
            .filter(|(_, part)| part.job.is_some())
        {
            self.waiting.push_front(part);
        }
    }

    fn next_part(&mut self) -> Option<Part> {
        if let Some(write) = self.unflushed.next_to_replay() {
            // One at a time, since they may overlap and a server may reorder them.
            return self.sent.is_empty().then(|| write.clone());
        }
        if self.sent.len() >= MAX_SENT {
            return None;
        }
        let is_flushing = self.sent.iter().any(|(_, it)| it.command == Command::Flush);
        let threshold = if self.is_winding_up {
            1
        } else {
            MAX_UNFLUSHED / 2
        };
        if self.unflushed.bytes >= threshold && !is_flushing {
            return Some(Part::new(Command::Flush, 0, 0));
        }
        let is_full = self.unflushed.bytes >= MAX_UNFLUSHED;
        (self.waiting).pop_front_if(|part| part.command != Command::Write || !is_full)
    }

    fn send(
        &mut self,
        connection: &mut Connection,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        loop {
            if connection.backlog() >= CHUNK {
                connection.send()?;
            }
            let has_room = connection.backlog() < CHUNK;
            let Some(mut part) = has_room.then(|| self.next_part()).flatten() else {
                // A backlog that remains brings an event.
                return if has_room { connection.send() } else { Ok(()) };
            };
            let is_needless = match part.command {
                Command::Flush => !self.export.has(Export::SEND_FLUSH),
                _ => part.length == 0,
            };
            if is_needless {
                part.finish(Ok(()), completions);
                continue;
            }
            if part.command == Command::Write && part.data.is_none() {
                let mut data = vec![0; part.length];
                part.buffers().copy_to(&mut data);
                part.data = Some(data.into());
            }
            part.covers = self.unflushed.flushed + self.unflushed.writes.len();
            self.last_cookie += 1;
            let request = Request::new(
                part.command,
                self.last_cookie,
                part.offset,
                to_u32(part.length as u64),
            );
            connection.queue(request, part.data.as_ref().map_or(&[], |data| data));
            self.sent.push((self.last_cookie, part));
        }
    }

    fn receive(
        &mut self,
        connection: &mut Connection,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        while let Some(reply) = connection.receive_header()? {
            let outcome = reply.outcome()?;
            let index = (self
                .sent
                .iter()
                .position(|(cookie, _)| reply.cookie == *cookie))
            .ok_or_else(|| io::Error::other("it answered a request that was not sent"))?;
            let part = &self.sent[index].1;
            let has_data = part.command == Command::Read && outcome.is_ok();
            if !connection.receive_data(if has_data {
                part.buffers()
            } else {
                Buffers::default()
            })? {
                break;
            }
            let (_, part) = self.sent.remove(index);
            self.settle(part, outcome, completions)?;
        }
        Ok(())
    }

    /// Fails if a replay does: the guest must not read from a server that lacks its writes.
    fn settle(
        &mut self,
        part: Part,
        mut outcome: io::Result<()>,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let unflushed = &mut self.unflushed;
        match part.command {
            Command::Write if part.job.is_none() => {
                return outcome.map(|()| unflushed.on_server += 1);
            }
            Command::Write if outcome.is_ok() && self.export.has(Export::SEND_FLUSH) => {
                unflushed.add(&part)
            }
            Command::Flush => {
                unflushed.forget_up_to(part.covers);
                if unflushed.has_lost_writes {
                    let earlier =
                        io::Error::new(io::ErrorKind::InvalidData, "an earlier flush failed");
                    outcome = outcome.and(Err(earlier));
                } else if let Err(error) = &outcome {
                    let socket = self.uri.socket.display();
                    log::error!(
                        "the NBD server at \"{socket}\" failed a flush, and may have lost writes: {error}"
                    );
                }
                unflushed.has_lost_writes = outcome.is_err();
            }
            _ => {}
        }
        self.retry_delay = FIRST_RETRY;
        part.finish(outcome, completions);
        Ok(())
    }
}

impl Engine for NbdEngine {
    fn submit(&mut self, tag: Tag, operation: Operation) {
        let (command, offset, length, buffers) = match operation {
            Operation::Read { offset, buffers } => {
                (Command::Read, offset, buffers.len(), Some(buffers))
            }
            Operation::Write { offset, buffers } => {
                (Command::Write, offset, buffers.len(), Some(buffers))
            }
            Operation::Flush => (Command::Flush, 0, 0, None),
            Operation::Discard { offset, length } => (Command::Trim, offset, length as usize, None),
        };
        let mut step = if buffers.is_some() { CHUNK } else { usize::MAX };
        // qemu-nbd allocates a buffer for each request, and glibc keeps freed memory only up to twice the
        // largest block so far. Sending each new longest read whole saves it most of its page faults.
        if command == Command::Read && (self.longest_read + 1..=MAX_WHOLE_READ).contains(&length) {
            (self.longest_read, step) = (length, length);
        }
        let job = Arc::new(Job {
            tag,
            buffers,
            error: OnceLock::new(),
        });
        for start in (0..length.max(1)).step_by(step) {
            self.waiting.push_back(Part {
                job: Some((job.clone(), start)),
                ..Part::new(command, offset + start as u64, step.min(length - start))
            });
        }
        self.has_submissions = true;
    }

    fn renew_lease(&mut self) {
        self.connection = None;
        self.start_over();
    }

    fn complete(&mut self, completions: &mut Vec<Completion>) {
        self.has_submissions = false;
        let is_due = self.needs_server() && Instant::now() >= self.retry_at;
        if self.connection.is_none() && is_due && !self.has_lapsed {
            self.reconnect();
        }
        if self.has_lapsed {
            let lapsed = || io::Error::other("its volume has moved on: another has written to it");
            (self.waiting.drain(..)).for_each(|part| part.finish(Err(lapsed()), completions));
        }
        let Some(mut connection) = self.connection.take() else {
            return;
        };
        let received = self.receive(&mut connection, completions);
        match received.and_then(|()| self.send(&mut connection, completions)) {
            Ok(()) => self.connection = Some(connection),
            Err(error) => {
                self.start_over();
                self.back_off(error.to_string());
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        match self.connection {
            Some(_) => self.has_submissions.then(Instant::now),
            None => self.needs_server().then_some(self.retry_at),
        }
    }

    fn wind_up(&mut self) -> bool {
        self.has_submissions |= !std::mem::replace(&mut self.is_winding_up, true);
        self.unflushed.bytes > 0
    }

    fn events(&self) -> Option<(BorrowedFd<'_>, PollFlags)> {
        self.connection.as_ref().map(Connection::events)
    }
}

impl Drop for NbdEngine {
    fn drop(&mut self) {
        if self.unflushed.next_to_replay().is_some() {
            let socket = self.uri.socket.display();
            log::error!(
                "the NBD server at \"{socket}\" may have lost writes that the guest had not flushed"
            );
        }
    }
}

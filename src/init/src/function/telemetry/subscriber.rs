//! One subscriber's buffer, which drops records rather than hold up the function.

use std::collections::VecDeque;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use super::delivery::Sender;
use super::{Record, Source, Subscription, envelope};
use crate::lock;

/// Room that only the platform's records get. An agent that missed the end of a call would wait for ever.
const PLATFORM_RESERVE: usize = 64 << 10;

#[derive(Default)]
struct Buffer {
    records: VecDeque<Arc<str>>,
    bytes: usize,
    dropped_records: usize,
    dropped_bytes: usize,
    is_urgent: bool,
    is_sending: bool,
}

/// An extension that has subscribed to telemetry.
pub struct Subscriber {
    pub(super) name: String,
    pub(super) wanted: Subscription,
    buffer: Mutex<Buffer>,
    changed: Condvar,
}

impl Subscriber {
    pub(super) fn new(name: &str, wanted: Subscription) -> Self {
        Self {
            name: name.into(),
            wanted,
            buffer: Mutex::default(),
            changed: Condvar::new(),
        }
    }

    pub(super) fn offer(&self, record: &Record) {
        let wanted = &self.wanted;
        if !wanted.sources.contains(&record.source) || !record.schemas.contains(&wanted.schema) {
            return;
        }
        let reserve = PLATFORM_RESERVE * usize::from(record.source == Source::Platform);
        let (mut buffer, size) = (lock(&self.buffer), record.json.len());
        if buffer.bytes + size > 2 * wanted.max_bytes + reserve {
            buffer.dropped_records += 1;
            buffer.dropped_bytes += size;
            return;
        }
        let was_due = self.is_due(&buffer);
        buffer.records.push_back(record.json.clone());
        buffer.bytes += size;
        if buffer.records.len() == 1 || self.is_due(&buffer) != was_due {
            self.changed.notify_all();
        }
    }

    fn is_due(&self, buffer: &Buffer) -> bool {
        buffer.is_urgent
            || buffer.records.len() >= self.wanted.max_items
            || buffer.bytes >= self.wanted.max_bytes
    }

    pub(super) fn hurry(&self) {
        let mut buffer = lock(&self.buffer);
        buffer.is_urgent = !buffer.records.is_empty();
        self.changed.notify_all();
    }

    pub(super) fn await_delivery(&self, limit: Duration) {
        let is_busy = |it: &mut Buffer| it.is_sending || !it.records.is_empty();
        drop((self.changed).wait_timeout_while(lock(&self.buffer), limit, is_busy));
    }

    /// Sends each batch when it is due.
    pub fn deliver_for_ever(&self) {
        let mut sender = Sender::new(&self.wanted.destination);
        loop {
            drop((self.changed).wait_while(lock(&self.buffer), |it| it.records.is_empty()));
            let (limit, is_early) = (self.wanted.timeout, |it: &mut Buffer| !self.is_due(it));
            drop((self.changed).wait_timeout_while(lock(&self.buffer), limit, is_early));
            let batch = self.take_batch();
            let is_delivered = sender.send(&batch);
            let mut buffer = lock(&self.buffer);
            if !is_delivered {
                buffer.dropped_records += batch.len();
                buffer.dropped_bytes += batch.iter().map(|it| it.len()).sum::<usize>();
            }
            buffer.is_sending = false;
            self.changed.notify_all();
        }
    }

    fn take_batch(&self) -> Vec<Arc<str>> {
        let (mut buffer, mut batch, mut bytes) = (lock(&self.buffer), Vec::new(), 0);
        if buffer.dropped_records > 0 {
            let record = format!(
                r#"{{"reason":"The subscriber did not take its records in time","droppedRecords":{},"droppedBytes":{}}}"#,
                buffer.dropped_records, buffer.dropped_bytes
            );
            batch.push(envelope("platform.logsDropped", &record));
            (buffer.dropped_records, buffer.dropped_bytes) = (0, 0);
        }
        while batch.len() < self.wanted.max_items
            && bytes < self.wanted.max_bytes
            && let Some(record) = buffer.records.pop_front()
        {
            bytes += record.len();
            batch.push(record);
        }
        buffer.bytes -= bytes;
        buffer.is_urgent &= !buffer.records.is_empty();
        buffer.is_sending = true;
        batch
    }
}

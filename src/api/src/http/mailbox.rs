//! What passes between the API's thread and the main thread. Neither ever waits for the other.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use jumpjack_error::{Error, Result};
use jumpjack_machine::Wakeup;

use super::message::Response;
use crate::metrics::RequestCounts;
use crate::request::{Call, Request};
use crate::view::View;

/// Names a connection. Each has one call in the mailbox at most.
pub(super) type ClientId = u64;

pub(super) struct Mailbox {
    contents: Mutex<Contents>,
    /// For the main thread.
    pub has_call: Wakeup,
    /// For the API's thread.
    pub has_response: Wakeup,
}

#[derive(Default)]
pub(super) struct Contents {
    pub calls: VecDeque<(ClientId, Call)>,
    pub responses: Vec<(ClientId, Response)>,
    /// Set while the main thread works on a call. It shows the microVM as it was before that.
    pub view: Option<View>,
    /// The calls that were answered from the view.
    pub counts: RequestCounts,
    pub is_closed: bool,
}

impl Mailbox {
    pub fn new() -> Result<Self> {
        Ok(Self {
            contents: Mutex::default(),
            has_call: Wakeup::new()?,
            has_response: Wakeup::new()?,
        })
    }

    pub fn lock(&self) -> MutexGuard<'_, Contents> {
        self.contents.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Contents {
    /// Answers the calls that need not wait for the main thread, or would wait for it in vain.
    pub fn answer_without_main_thread(&mut self) {
        for (client, call) in std::mem::take(&mut self.calls) {
            let answer = match (call.request, &mut self.view) {
                _ if self.is_closed => Err(Error::new("the microVM has ended")
                    .help("start a new monitor")
                    .into()),
                (Ok(Request::Anytime(query)), Some(view)) => view.answer(query),
                (request, _) => {
                    self.calls.push_back((client, Call { request, ..call }));
                    continue;
                }
            };
            if let Some(counter) = call.counted_as {
                let [came, failed] = self.counts.entry(counter).or_default();
                (*came, *failed) = (*came + 1, *failed + u64::from(answer.is_err()));
            }
            self.responses
                .push((client, Response::to_call(&answer, call.is_deprecated)));
        }
    }
}

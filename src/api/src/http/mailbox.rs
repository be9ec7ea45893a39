//! What passes between the API's thread and the main thread. Neither ever waits for the other.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use jumpjack_base::lock;
use jumpjack_error::{Error, Result};
use jumpjack_machine::Wakeup;

use super::message::Response;
use crate::metrics::RequestCounts;
use crate::request::{Call, Request};
use crate::view::View;

/// How long a call may wait behind another. Reading a kernel or writing a snapshot cannot be given up.
const QUEUE_PATIENCE: Duration = Duration::from_secs(60);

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
        lock(&self.contents)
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
                (_, Some(_)) if call.received.elapsed() > QUEUE_PATIENCE => {
                    let seconds = QUEUE_PATIENCE.as_secs();
                    Err(Error::new(format!(
                        "an earlier request has kept the monitor busy for {seconds} s"
                    ))
                    .help("check the disk or the page server that it uses, and try again")
                    .into())
                }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn behind_a_request_that_never_ends_a_query_is_answered_and_a_change_fails_in_time() {
        let view = Some(View {
            id: "a",
            state: "Paused",
            description: Default::default(),
            store: None,
        });
        let mut contents = Contents {
            view,
            ..Contents::default()
        };
        let resume = || crate::routes::parse("PATCH", "/vm", br#"{"state": "Resumed"}"#);
        let (mut old, query) = (resume(), crate::routes::parse("GET", "/", b""));
        old.received -= QUEUE_PATIENCE + Duration::from_millis(1);
        contents.calls.extend([(1, old), (2, resume()), (3, query)]);
        contents.answer_without_main_thread();
        let status = |(client, response): &(_, Response)| (*client, response.encode(1, true)[9]);
        assert!(
            contents
                .responses
                .iter()
                .map(status)
                .eq([(1, b'4'), (3, b'2')])
        );
        assert_eq!(contents.calls.len(), 1);
    }
}

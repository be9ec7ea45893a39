//! One function as it is being served: what its pool, its sandboxes and the front share.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;
use tokio::sync::watch;

use crate::budget::{self, Budget};
use crate::call::{Answer, Call, Fault, Outcome};
use crate::host::Host;
use crate::log::{Level, millis};
use crate::metrics::FunctionMetrics;
use crate::revision::Revision;
use crate::usage::Usage;

pub struct Deployment {
    pub host: Arc<Host>,
    pub name: String,
    /// Whether a deployer has sent it, and so its faults are none of the operator's.
    pub is_deployed: bool,
    /// The one that new calls go to. Only the pool changes it.
    pub revision: watch::Sender<Arc<Revision>>,
    pub metrics: FunctionMetrics,
    pub usage: Usage,
    /// Why its latest sandbox did not start. `Failed` is the server's own fault.
    pub start_failure: watch::Sender<Option<Outcome>>,
    /// Held while its state is exported or imported.
    pub transfer: tokio::sync::Mutex<()>,
    /// Its responses that clients have yet to read.
    unread: Budget,
}

impl Deployment {
    pub fn new(host: &Arc<Host>, revision: Arc<Revision>, is_deployed: bool) -> Self {
        let name = revision.function.name.clone();
        let metrics = host
            .metrics
            .of(&name, revision.function.replication.is_some());
        Self {
            host: host.clone(),
            name,
            is_deployed,
            revision: watch::Sender::new(revision),
            usage: Usage::new(metrics.clone()),
            metrics,
            start_failure: watch::Sender::new(None),
            transfer: Default::default(),
            unread: Budget::default(),
        }
    }

    pub fn current(&self) -> Arc<Revision> {
        self.revision.borrow().clone()
    }

    pub fn log(&self, level: Level, event: &str, mut details: Value) {
        details["function"] = self.name.as_str().into();
        self.host.log.write(level, event, details);
    }

    /// The same bytes, which count as an unread response until they are sent.
    pub fn counted(&self, response: Bytes) -> Bytes {
        budget::counted(response, [&self.host.budget, &self.unread])
    }

    /// Whether its clients must read before it makes more responses.
    pub fn is_backed_up(&self) -> bool {
        let unread = self.unread.used();
        unread > budget::UNREAD_LIMIT || (unread > 0 && self.host.budget.used() > budget::LIMIT)
    }

    /// Taking the call by value is what keeps it from being answered twice. `details` go to the log.
    pub fn finish(&self, call: Call, mut answer: Answer, mut details: Value) {
        let (outcome, took) = (answer.outcome, call.arrived.elapsed());
        self.metrics.count_call(outcome.name());
        self.metrics.call_seconds.observe(took.as_secs_f64());
        details["request"] = call.request.id.into();
        details["outcome"] = outcome.name().into();
        details["total_ms"] = millis(took);
        if let Some(attempt) = call.attempt {
            details["attempt"] = attempt.into();
            // No client will hear of it.
            if outcome != Outcome::Success {
                details["error"] = Fault::Reported(answer.payload.clone()).cause().into();
            }
        }
        answer.payload = self.counted(answer.payload);
        let _ = call.reply.send(answer);
        self.log(Level::Info, "call", details);
    }
}

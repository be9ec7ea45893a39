//! One function's queue and sandboxes.

mod roster;
mod scheduler;
#[cfg(test)]
mod tests;
mod trial;

use std::sync::Arc;

use roster::Id;
use scheduler::Scheduler;
use tokio::sync::{mpsc, oneshot};
pub use trial::Trial;

use crate::call::{Call, Fault};
use crate::deployment::Deployment;
use crate::revision::Revision;
use crate::sandbox::Progress;

/// What a pool's task is told. Each connection and each sandbox has only a few on their way, which
/// bounds the channel.
enum Message {
    Call(Call, oneshot::Sender<Admission>),
    Sandbox(Id, Progress),
    Update(Arc<Revision>, oneshot::Sender<Result<(), Rejection>>),
    Drain,
}

#[derive(PartialEq)]
pub enum Admission {
    Queued,
    Throttled,
    Draining,
}

/// Why a revision has not taken over.
pub enum Rejection {
    Failed(Fault),
    Draining,
}

pub struct Pool {
    pub deployment: Arc<Deployment>,
    messages: mpsc::UnboundedSender<Message>,
}

impl Pool {
    /// With `trial`, it boots a sandbox even if none is to be warm, and says there how that went.
    pub fn start(deployment: Deployment, trial: Option<oneshot::Sender<Trial>>) -> Self {
        let (deployment, (messages, inbox)) = (Arc::new(deployment), mpsc::unbounded_channel());
        tokio::spawn(Scheduler::new(deployment.clone(), messages.clone(), trial).run(inbox));
        Self {
            deployment,
            messages,
        }
    }

    pub async fn submit(&self, call: Call) -> Admission {
        let (verdict, admission) = oneshot::channel();
        // Once the pool has ended, a call is refused by being dropped.
        let _ = self.messages.send(Message::Call(call, verdict));
        admission.await.unwrap_or(Admission::Draining)
    }

    /// Boots sandboxes of `revision` beside those that serve. If all of them start, they get every call
    /// from then on. Await one update before the next.
    pub async fn update(&self, revision: Arc<Revision>) -> Result<(), Rejection> {
        let (verdict, outcome) = oneshot::channel();
        let _ = self.messages.send(Message::Update(revision, verdict));
        outcome.await.unwrap_or(Err(Rejection::Draining))
    }

    /// Takes no more calls, and ends once those that it has are answered.
    pub fn drain(&self) {
        let _ = self.messages.send(Message::Drain);
    }

    pub async fn ended(&self) {
        self.messages.closed().await;
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.drain();
    }
}

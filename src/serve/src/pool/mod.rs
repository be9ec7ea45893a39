//! One function's queue and sandboxes.

mod roster;
mod scheduler;
#[cfg(test)]
mod tests;
mod trial;

use std::sync::Arc;

use jumpjack_error::Error;
use roster::Id;
use scheduler::Scheduler;
use tokio::sync::{mpsc, oneshot};
pub use trial::{Tally, Trial};

use crate::call::{Call, Fault};
use crate::deployment::Deployment;
use crate::replicas::state::State;
use crate::replicas::{Controller, StateRequest};
use crate::revision::Revision;
use crate::sandbox::Progress;

/// What a pool's task is told. Each connection and each sandbox has only a few on their way, which
/// bounds the channel.
pub enum Message {
    Call(Call, oneshot::Sender<Admission>),
    Sandbox(Id, Progress),
    Update(Arc<Revision>, oneshot::Sender<Result<(), Rejection>>),
    /// Only for a replicated function.
    State(StateRequest),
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
        match deployment.current().function.replication {
            Some(_) => tokio::spawn(Controller::run(deployment.clone(), trial, inbox)),
            None => {
                tokio::spawn(Scheduler::new(deployment.clone(), messages.clone(), trial).run(inbox))
            }
        };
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
        if revision.function.replication.is_some()
            != self.deployment.current().function.replication.is_some()
        {
            let error =
                Error::new("only a new server can give a function tolerate, or take that away")
                    .help("restart it");
            return Err(Rejection::Failed(Fault::Setup(error)));
        }
        let (verdict, outcome) = oneshot::channel();
        let _ = self.messages.send(Message::Update(revision, verdict));
        outcome.await.unwrap_or(Err(Rejection::Draining))
    }

    /// It comes after the calls that are queued.
    pub async fn ask(
        &self,
        request: impl FnOnce(oneshot::Sender<Result<Arc<State>, Fault>>) -> StateRequest,
    ) -> Result<Arc<State>, Fault> {
        let (reply, state) = oneshot::channel();
        let _ = self.messages.send(Message::State(request(reply)));
        state
            .await
            .unwrap_or_else(|_| Err(Fault::Setup(Error::new("the function is shutting down"))))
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

//! One function's queue and sandboxes. A task owns them, and acts on what its roster decides.

mod roster;
#[cfg(test)]
mod tests;
mod trial;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jumpjack_error::Error;
use roster::{Id, Roster};
use serde_json::json;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use trial::Tally;
pub use trial::Trial;

use crate::call::{Call, Fault};
use crate::deployment::Deployment;
use crate::host::Host;
use crate::log::Level;
use crate::plan::Function;
use crate::sandbox::{End, Progress, Sandbox};

/// How often a pool that waits for its clients to read looks again.
const BACKED_UP_PAUSE: Duration = Duration::from_millis(20);

/// What a pool's task is told. Each connection and each sandbox has only a few on their way, which
/// bounds the channel.
enum Message {
    Call(Call, oneshot::Sender<Admission>),
    Sandbox(Id, Progress),
    Drain,
}

#[derive(PartialEq)]
pub enum Admission {
    Queued,
    Throttled,
    Draining,
}

pub struct Pool {
    pub deployment: Arc<Deployment>,
    messages: mpsc::UnboundedSender<Message>,
}

impl Pool {
    pub fn start(
        host: &Arc<Host>,
        function: &Function,
        running: &mut JoinSet<()>,
        trials: &mut JoinSet<Trial>,
    ) -> Self {
        let ((messages, inbox), (trial, verdict)) = (mpsc::unbounded_channel(), oneshot::channel());
        let deployment = Arc::new(Deployment::new(host, function));
        let (mut rules, uplinks) = (function.rules, function.uplinks.len());
        let most = if uplinks == 0 {
            rules.max_sandboxes()
        } else {
            uplinks.min(rules.max_sandboxes())
        };
        // For the trial.
        rules.warm = rules.warm.max(1);
        let scheduler = Scheduler {
            deployment: deployment.clone(),
            messages: messages.clone(),
            roster: Roster::new(rules, most),
            queue: VecDeque::new(),
            handles: HashMap::new(),
            trial: Some((Tally::of(rules.warm), trial)),
            is_draining: false,
            is_held_up: false,
        };
        running.spawn(scheduler.run(inbox));
        trials.spawn(async { verdict.await.unwrap_or(Trial::Works) });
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

    /// Takes no more calls, and ends once those that it has are answered.
    pub fn drain(&self) {
        let _ = self.messages.send(Message::Drain);
    }

    /// Ends now.
    pub fn abort(&self) {
        self.deployment.is_aborted.send_replace(true);
        self.drain();
    }
}

struct Handle {
    /// Dropping it retires the sandbox.
    calls: Option<mpsc::Sender<Call>>,
    uplink: Option<usize>,
}

struct Scheduler {
    deployment: Arc<Deployment>,
    /// For its sandboxes.
    messages: mpsc::UnboundedSender<Message>,
    roster: Roster,
    queue: VecDeque<Call>,
    handles: HashMap<Id, Handle>,
    trial: Option<(Tally, oneshot::Sender<Trial>)>,
    is_draining: bool,
    /// Whether calls wait because the function is backed up.
    is_held_up: bool,
}

impl Scheduler {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        loop {
            let now = Instant::now();
            self.act(now);
            if self.is_draining && self.queue.is_empty() && self.handles.is_empty() {
                return;
            }
            let next_look = self.is_held_up.then(|| now + BACKED_UP_PAUSE);
            let change = (self.roster.next_change(now).into_iter().chain(next_look)).min();
            tokio::select! {
                Some(message) = inbox.recv() => self.on_message(message, Instant::now()),
                () = sleep_until(change.unwrap_or(now)), if change.is_some() => {}
            }
        }
    }

    fn on_message(&mut self, message: Message, now: Instant) {
        match message {
            Message::Call(call, verdict) => drop(verdict.send(self.admit(call))),
            Message::Sandbox(id, Progress::Waiting) => {
                if self.roster.on_waiting(id, now) {
                    self.count_start(None);
                }
            }
            Message::Sandbox(id, Progress::Answered) => self.roster.on_answer(id, now),
            Message::Sandbox(id, Progress::Ended(end)) => self.on_end(id, *end, now),
            Message::Drain => (self.is_draining, self.roster.rules.warm) = (true, 0),
        }
    }

    fn admit(&mut self, call: Call) -> Admission {
        let rules = self.roster.rules;
        let is_full =
            |it: &Self| it.roster.busy() + it.queue.len() >= rules.concurrency + rules.queue;
        if is_full(self) {
            self.queue.retain(|call| !call.is_abandoned());
        }
        if self.is_draining {
            Admission::Draining
        } else if is_full(self) || self.deployment.is_backed_up() {
            Admission::Throttled
        } else {
            self.queue.push_back(call);
            Admission::Queued
        }
    }

    fn count_start(&mut self, fault: Option<Fault>) {
        let name = &self.deployment.function.name;
        (self.deployment.start_failure).send_replace(fault.as_ref().map(Fault::outcome));
        let result = self.trial.as_mut().and_then(|it| it.0.count(name, fault));
        let Some((result, (_, verdict))) = result.and_then(|it| Some((it, self.trial.take()?)))
        else {
            return;
        };
        let _ = verdict.send(result);
        if self.deployment.function.rules.warm == 0 {
            self.roster.rules.warm = 0;
            if self.queue.is_empty() {
                self.retire_all("trial");
            }
        }
    }

    fn retire_all(&mut self, reason: &'static str) {
        for (&id, handle) in &mut self.handles {
            self.roster.retire(id, reason);
            handle.calls = None;
        }
    }

    fn on_end(&mut self, id: Id, end: End, now: Instant) {
        self.handles.remove(&id);
        let retired_for = self.roster.on_end(id, end.fault.is_some(), now);
        let (reason, level) = match &end.fault {
            Some(fault) => (fault.outcome().name(), Level::Warning),
            None => (retired_for.unwrap_or("drain"), Level::Info),
        };
        self.deployment.metrics.count_end(reason);
        let details = json!({"sandbox": id, "reason": reason, "calls": end.calls, "cause": end.fault.as_ref().map(Fault::cause)});
        self.deployment.log(level, "sandbox_ended", details);

        let fault = end
            .fault
            .unwrap_or_else(|| Fault::Lost("was stopped".into()));
        let failed_to_start = !end.was_ready && retired_for.is_none();
        // With no sandbox that is ready, the oldest call was waiting for this one.
        let is_awaited = failed_to_start && self.roster.ready() == 0;
        match end
            .untaken
            .or_else(|| self.queue.pop_front_if(|_| is_awaited))
        {
            Some(call) if call.was_requeued => {
                let answer = fault.answer(&call.request.id, end.tail);
                self.deployment.finish(call, answer, json!({"sandbox": id}));
            }
            // No runtime has seen it, so it gets one more sandbox.
            Some(mut call) => {
                call.was_requeued = true;
                self.queue.push_front(call);
            }
            None => {}
        }
        if failed_to_start {
            self.count_start(Some(fault));
        }
    }

    fn act(&mut self, now: Instant) {
        if *self.deployment.is_aborted.borrow() {
            for call in std::mem::take(&mut self.queue) {
                let answer = Fault::Setup(Error::new("the server has stopped"))
                    .answer(&call.request.id, Vec::new());
                self.deployment.finish(call, answer, json!({}));
            }
        }
        self.is_held_up = !self.queue.is_empty() && self.deployment.is_backed_up();
        if !self.is_held_up {
            self.dispatch(now);
        }
        // Else a server that is not healthy would get no call, and never learn that it can start again.
        self.roster.must_probe =
            !self.is_draining && self.deployment.start_failure.borrow().is_some();
        while let Some(id) = self.roster.retire_next(now) {
            self.handles
                .entry(id)
                .and_modify(|handle| handle.calls = None);
        }
        if self.is_draining && self.queue.is_empty() {
            self.retire_all("drain");
        }
        while !*self.deployment.is_aborted.borrow()
            && self.roster.wants_another(self.queue.len(), now)
        {
            self.boot(now);
        }
        let metrics = &self.deployment.metrics;
        let gauges = metrics.sandboxes.iter().zip(self.roster.census());
        for (gauge, count) in gauges.chain([(&metrics.queued, self.queue.len())]) {
            gauge.set(count.try_into().unwrap_or(i64::MAX));
        }
    }

    fn dispatch(&mut self, now: Instant) {
        while let Some(call) = self.queue.pop_front() {
            if call.is_abandoned() {
                continue;
            }
            let Some(id) = self.roster.assign(now) else {
                return self.queue.push_front(call);
            };
            let calls = self.handles[&id]
                .calls
                .as_ref()
                .expect("a retired sandbox gets no call");
            // This fails if the sandbox has just ended.
            if let Err(refusal) = calls.try_send(call) {
                self.queue.push_front(refusal.into_inner());
            }
        }
    }

    fn boot(&mut self, now: Instant) {
        let is_free = |&uplink: &usize| self.handles.values().all(|it| it.uplink != Some(uplink));
        let uplink = (0..self.deployment.function.uplinks.len()).find(is_free);
        let (id, (calls, inbox)) = (self.deployment.host.next_id(), mpsc::channel(1));
        self.roster.add(id, now);
        let calls = Some(calls);
        self.handles.insert(id, Handle { calls, uplink });
        let messages = self.messages.clone();
        let report = move |progress| drop(messages.send(Message::Sandbox(id, progress)));
        let sandbox = Sandbox::new(self.deployment.clone(), id, Box::new(report));
        tokio::spawn(sandbox.run(uplink, inbox));
    }
}

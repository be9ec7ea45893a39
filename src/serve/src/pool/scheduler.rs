//! The task that owns a pool's queue and sandboxes, and acts on what its roster decides.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use jumpjack_error::Error;
use jumpjack_sandbox::network::Uplink;
use serde_json::json;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use super::roster::{Id, Roster};
use super::trial::{Tally, Trial};
use super::{Admission, Message, Rejection};
use crate::call::{Call, Fault};
use crate::deployment::Deployment;
use crate::log::Level;
use crate::revision::Revision;
use crate::sandbox::{End, Progress, Sandbox};

/// How often a pool that waits for its clients to read looks again.
const BACKED_UP_PAUSE: Duration = Duration::from_millis(20);

struct Handle {
    /// Dropping it retires the sandbox.
    calls: Option<mpsc::Sender<Call>>,
    tap: Option<String>,
    revision: Arc<Revision>,
}

/// A revision that is on trial.
struct Update {
    revision: Arc<Revision>,
    /// How many of its sandboxes must be ready for it to take over.
    size: usize,
    verdict: oneshot::Sender<Result<(), Rejection>>,
}

pub struct Scheduler {
    deployment: Arc<Deployment>,
    /// For its sandboxes.
    messages: mpsc::UnboundedSender<Message>,
    roster: Roster,
    queue: VecDeque<Call>,
    handles: HashMap<Id, Handle>,
    trial: Option<(Tally, oneshot::Sender<Trial>)>,
    update: Option<Update>,
    is_aborted: watch::Receiver<bool>,
    is_draining: bool,
    /// Whether calls wait because the function is backed up.
    is_held_up: bool,
    awaits_tap: bool,
}

impl Scheduler {
    pub(super) fn new(
        deployment: Arc<Deployment>,
        messages: mpsc::UnboundedSender<Message>,
        trial: Option<oneshot::Sender<Trial>>,
    ) -> Self {
        let mut rules = deployment.current().function.rules;
        rules.warm = rules.warm.max(trial.is_some().into());
        Self {
            is_aborted: deployment.host.is_aborted.subscribe(),
            deployment,
            messages,
            roster: Roster::new(rules),
            queue: VecDeque::new(),
            handles: HashMap::new(),
            trial: trial.map(|it| (Tally::of(rules.warm), it)),
            update: None,
            is_draining: false,
            is_held_up: false,
            awaits_tap: false,
        }
    }

    pub(super) async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<Message>) {
        let mut taps = self.deployment.host.taps.subscribe();
        loop {
            let now = Instant::now();
            self.awaits_tap = false;
            self.act(now);
            if self.is_draining && self.queue.is_empty() && self.handles.is_empty() {
                return;
            }
            let next_look = self.is_held_up.then(|| now + BACKED_UP_PAUSE);
            let change = (self.roster.next_change(now).into_iter().chain(next_look)).min();
            tokio::select! {
                Some(message) = inbox.recv() => self.on_message(message, Instant::now()),
                () = sleep_until(change.unwrap_or(now)), if change.is_some() => {}
                _ = taps.changed(), if self.awaits_tap => {}
                _ = self.is_aborted.changed() => self.drain(),
            }
        }
    }

    fn on_message(&mut self, message: Message, now: Instant) {
        match message {
            Message::Call(call, verdict) => drop(verdict.send(self.admit(call))),
            Message::Sandbox(id, Progress::Waiting) => {
                if self.roster.on_waiting(id, now) && self.is_current(&self.handles[&id]) {
                    self.count_start(None);
                }
            }
            Message::Sandbox(id, Progress::Answered) => self.roster.on_answer(id, now),
            Message::Sandbox(id, Progress::Ended(end)) => self.on_end(id, *end, now),
            Message::Update(revision, verdict) if !self.is_draining => {
                self.update = Some(Update {
                    size: self.size_for(&revision),
                    revision,
                    verdict,
                });
            }
            Message::Update(..) | Message::State(_) => {}
            Message::Drain => self.drain(),
        }
    }

    fn drain(&mut self) {
        (self.is_draining, self.roster.rules.warm) = (true, 0);
        self.reject(Rejection::Draining);
    }

    fn is_current(&self, handle: &Handle) -> bool {
        Arc::ptr_eq(&handle.revision, &self.deployment.current())
    }

    /// Enough for the present load, so that no call has to wait for a boot because of the update.
    fn size_for(&self, revision: &Revision) -> usize {
        let (rules, taps) = (revision.function.rules, revision.function.uplinks.len());
        let size = (self.roster.ready().max(rules.warm)).clamp(1, rules.concurrency);
        match taps {
            0 => size,
            // The old revision keeps a TAP for each of its calls.
            _ => size.min(taps - rules.concurrency),
        }
    }

    fn reject(&mut self, why: Rejection) {
        if let Some(update) = self.update.take() {
            let candidates = self.roster.reject_candidates();
            self.dismiss(candidates);
            let _ = update.verdict.send(Err(why));
        }
    }

    fn advance_update(&mut self, now: Instant) {
        let ready = self.roster.ready_candidates();
        if let Some(update) = self.update.take_if(|it| ready >= it.size) {
            let is_in_use = self.roster.ready() + self.roster.busy() + self.queue.len() > 0;
            let rules = update.revision.function.rules;
            let old = self.roster.promote_candidates(rules, now);
            self.dismiss(old);
            self.deployment.revision.send_replace(update.revision);
            self.deployment.start_failure.send_replace(None);
            if rules.warm == 0 && !is_in_use {
                self.retire_all("trial");
            }
            let _ = update.verdict.send(Ok(()));
        }
        while let Some(update) =
            (self.update.as_ref()).filter(|it| self.roster.candidates() < it.size)
        {
            let Some(id) = self.boot(update.revision.clone()) else {
                let leaving = self.roster.make_way();
                return self.dismiss(leaving);
            };
            self.roster.add_candidate(id, now);
        }
    }

    /// Tells sandboxes that the roster has retired.
    fn dismiss(&mut self, retired: impl IntoIterator<Item = Id>) {
        for id in retired {
            self.handles.entry(id).and_modify(|it| it.calls = None);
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
        let name = &self.deployment.name;
        (self.deployment.start_failure).send_replace(fault.as_ref().map(Fault::outcome));
        let result = self.trial.as_mut().and_then(|it| it.0.count(name, fault));
        let Some((result, (_, verdict))) = result.and_then(|it| Some((it, self.trial.take()?)))
        else {
            return;
        };
        let _ = verdict.send(result);
        if self.deployment.current().function.rules.warm == 0 {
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
        let handle = self.handles.remove(&id).expect("a sandbox ends once");
        if let Some(tap) = &handle.tap {
            self.deployment
                .host
                .taps
                .send_if_modified(|it| it.remove(tap));
        }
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
        if retired_for.is_none() && !self.is_current(&handle) {
            return self.reject(Rejection::Failed(fault));
        }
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
        let is_aborted = *self.is_aborted.borrow();
        if is_aborted {
            self.drain();
            for call in std::mem::take(&mut self.queue) {
                let answer = Fault::Setup(Error::new("the server has stopped"))
                    .answer(&call.request.id, Vec::new());
                self.deployment.finish(call, answer, json!({}));
            }
        }
        self.advance_update(now);
        self.is_held_up = !self.queue.is_empty() && self.deployment.is_backed_up();
        if !self.is_held_up {
            self.dispatch(now);
        }
        // Else a server that is not healthy would get no call, and never learn that it can start again.
        self.roster.must_probe = !self.is_draining
            && !self.deployment.is_deployed
            && self.deployment.start_failure.borrow().is_some();
        while let Some(id) = self.roster.retire_next(now) {
            self.dismiss([id]);
        }
        if self.is_draining && self.queue.is_empty() {
            self.retire_all("drain");
        }
        while !is_aborted
            && self.roster.wants_another(self.queue.len(), now)
            && let Some(id) = self.boot(self.deployment.current())
        {
            self.roster.add(id, now);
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

    fn take_one_of(&mut self, uplinks: &[Uplink]) -> Option<Uplink> {
        let mut taken = None;
        // Only a TAP that is given back wakes the pools.
        self.deployment.host.taps.send_if_modified(|in_use| {
            taken = uplinks.iter().find(|it| in_use.insert(it.tap.clone()));
            false
        });
        self.awaits_tap |= taken.is_none();
        taken.cloned()
    }

    /// Nothing, if all its TAPs are taken.
    fn boot(&mut self, revision: Arc<Revision>) -> Option<Id> {
        let uplink = match &revision.function.uplinks[..] {
            [] => None,
            uplinks => Some(self.take_one_of(uplinks)?),
        };
        let (id, (calls, inbox)) = (self.deployment.host.next_id(), mpsc::channel(1));
        let handle = Handle {
            calls: Some(calls),
            tap: uplink.as_ref().map(|it| it.tap.clone()),
            revision: revision.clone(),
        };
        self.handles.insert(id, handle);
        let messages = self.messages.clone();
        let report = move |progress| drop(messages.send(Message::Sandbox(id, progress)));
        let sandbox = Sandbox::new(self.deployment.clone(), revision, id, Box::new(report));
        tokio::spawn(sandbox.run(uplink, inbox));
        Some(id)
    }
}

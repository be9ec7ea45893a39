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
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};
use trial::Tally;
pub use trial::Trial;

use crate::call::{Call, Fault, Outcome};
use crate::log::Level;
use crate::metrics::FunctionMetrics;
use crate::room::{self, Room};
use crate::sandbox::{End, Sandbox};
use crate::{Function, Server};

/// How often a pool that waits for its clients to read looks again.
const BACKED_UP_PAUSE: Duration = Duration::from_millis(20);

/// A function, and where its events are recorded.
pub struct Served {
    pub server: Arc<Server>,
    pub function: Function,
    pub metrics: FunctionMetrics,
    /// Set when the server will wait no longer.
    pub is_aborted: watch::Sender<bool>,
    /// Why its latest sandbox did not start. `Failed` is the server's own fault.
    pub start_failure: watch::Sender<Option<Outcome>>,
    /// Its responses that clients have yet to read.
    unread: Room,
    news: mpsc::UnboundedSender<News>,
}

/// Each connection and each sandbox has only a few on their way, which bounds the channel.
pub enum News {
    Call(Call, oneshot::Sender<Admission>),
    Waiting(Id),
    Answered(Id),
    Ended(Id, End),
    Drain,
}

#[derive(PartialEq)]
pub enum Admission {
    Queued,
    Throttled,
    Draining,
}

impl Served {
    pub fn log(&self, level: Level, event: &str, mut details: Value) {
        details["function"] = self.function.name.as_str().into();
        self.server.log.write(level, event, details);
    }

    /// Where a response counts.
    pub fn rooms(&self) -> [&Room; 2] {
        [&self.server.room, &self.unread]
    }

    /// Whether its clients must read before it makes more responses.
    pub fn is_backed_up(&self) -> bool {
        let unread = self.unread.used();
        unread > room::UNREAD_LIMIT || (unread > 0 && self.server.room.used() > room::LIMIT)
    }

    pub fn tell(&self, news: News) {
        // Once the pool has ended there is nobody to tell, and a call is refused by being dropped.
        let _ = self.news.send(news);
    }
}

pub struct Pool(pub Arc<Served>);

impl Pool {
    pub fn start(
        server: &Arc<Server>,
        function: &Function,
        running: &mut JoinSet<()>,
        trials: &mut JoinSet<Trial>,
    ) -> Self {
        let ((news, inbox), (trial, verdict)) = (mpsc::unbounded_channel(), oneshot::channel());
        let served = Arc::new(Served {
            server: server.clone(),
            function: function.clone(),
            metrics: server.metrics.of(&function.name),
            is_aborted: watch::Sender::new(false),
            start_failure: watch::Sender::new(None),
            unread: Room::default(),
            news,
        });
        let (mut rules, uplinks) = (function.rules, function.uplinks.len());
        let most = if uplinks == 0 {
            rules.max_sandboxes()
        } else {
            uplinks.min(rules.max_sandboxes())
        };
        // For the trial.
        rules.warm = rules.warm.max(1);
        let keeper = Keeper {
            served: served.clone(),
            roster: Roster::new(rules, most),
            queue: VecDeque::new(),
            handles: HashMap::new(),
            trial: Some((Tally::of(rules.warm), trial)),
            is_draining: false,
            is_held_up: false,
        };
        running.spawn(keeper.run(inbox));
        trials.spawn(async { verdict.await.unwrap_or(Trial::Works) });
        Self(served)
    }

    pub async fn submit(&self, call: Call) -> Admission {
        let (verdict, admission) = oneshot::channel();
        self.0.tell(News::Call(call, verdict));
        admission.await.unwrap_or(Admission::Draining)
    }

    /// Takes no more calls, and ends once those that it has are answered.
    pub fn drain(&self) {
        self.0.tell(News::Drain);
    }

    /// Ends now.
    pub fn abort(&self) {
        self.0.is_aborted.send_replace(true);
        self.drain();
    }
}

struct Handle {
    /// Dropping it retires the sandbox.
    calls: Option<mpsc::Sender<Call>>,
    uplink: Option<usize>,
}

struct Keeper {
    served: Arc<Served>,
    roster: Roster,
    queue: VecDeque<Call>,
    handles: HashMap<Id, Handle>,
    trial: Option<(Tally, oneshot::Sender<Trial>)>,
    is_draining: bool,
    /// Whether calls wait because the function is backed up.
    is_held_up: bool,
}

impl Keeper {
    async fn run(mut self, mut inbox: mpsc::UnboundedReceiver<News>) {
        loop {
            let now = Instant::now();
            self.act(now);
            if self.is_draining && self.queue.is_empty() && self.handles.is_empty() {
                return;
            }
            let next_look = self.is_held_up.then(|| now + BACKED_UP_PAUSE);
            let change = (self.roster.next_change(now).into_iter().chain(next_look)).min();
            tokio::select! {
                Some(news) = inbox.recv() => self.hear(news, Instant::now()),
                () = sleep_until(change.unwrap_or(now)), if change.is_some() => {}
            }
        }
    }

    fn hear(&mut self, news: News, now: Instant) {
        match news {
            News::Call(call, verdict) => drop(verdict.send(self.admit(call))),
            News::Waiting(id) => {
                if self.roster.on_waiting(id, now) {
                    self.count_start(None);
                }
            }
            News::Answered(id) => self.roster.on_answer(id, now),
            News::Ended(id, end) => self.bury(id, end, now),
            News::Drain => (self.is_draining, self.roster.rules.warm) = (true, 0),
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
        } else if is_full(self) || self.served.is_backed_up() {
            Admission::Throttled
        } else {
            self.queue.push_back(call);
            Admission::Queued
        }
    }

    fn count_start(&mut self, fault: Option<Fault>) {
        let name = &self.served.function.name;
        (self.served.start_failure).send_replace(fault.as_ref().map(Fault::outcome));
        let result = self
            .trial
            .as_mut()
            .and_then(|trial| trial.0.count(name, fault));
        let Some((result, (_, verdict))) = result.and_then(|it| Some((it, self.trial.take()?)))
        else {
            return;
        };
        let _ = verdict.send(result);
        if self.served.function.rules.warm == 0 {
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

    fn bury(&mut self, id: Id, end: End, now: Instant) {
        self.handles.remove(&id);
        let retired_for = self.roster.on_end(id, end.fault.is_some(), now);
        let reason = end
            .fault
            .as_ref()
            .map(|fault| fault.outcome().name())
            .or(retired_for)
            .unwrap_or("drain");
        self.served.metrics.count_end(reason);
        let level = if end.fault.is_some() {
            Level::Warning
        } else {
            Level::Info
        };
        let details = json!({"sandbox": id, "reason": reason, "calls": end.calls, "cause": end.fault.as_ref().map(Fault::cause)});
        self.served.log(level, "sandbox_ended", details);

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
            Some(call) if call.was_let_down => {
                let answer = fault.answer(&call.request.id, end.tail);
                call.finish(answer, &self.served, json!({"sandbox": id}));
            }
            // No runtime has seen it, so it gets one more sandbox.
            Some(mut call) => {
                call.was_let_down = true;
                self.queue.push_front(call);
            }
            None => {}
        }
        if failed_to_start {
            self.count_start(Some(fault));
        }
    }

    fn act(&mut self, now: Instant) {
        if *self.served.is_aborted.borrow() {
            for call in std::mem::take(&mut self.queue) {
                let answer = Fault::Setup(Error::new("the server has stopped"))
                    .answer(&call.request.id, Vec::new());
                call.finish(answer, &self.served, json!({}));
            }
        }
        self.is_held_up = !self.queue.is_empty() && self.served.is_backed_up();
        if !self.is_held_up {
            self.dispatch(now);
        }
        // Else a server that is not healthy would get no call, and never learn that it can start again.
        self.roster.must_probe = !self.is_draining && self.served.start_failure.borrow().is_some();
        while let Some(id) = self.roster.retire_next(now) {
            self.handles
                .entry(id)
                .and_modify(|handle| handle.calls = None);
        }
        if self.is_draining && self.queue.is_empty() {
            self.retire_all("drain");
        }
        while !*self.served.is_aborted.borrow() && self.roster.wants_another(self.queue.len(), now)
        {
            self.boot(now);
        }
        let metrics = &self.served.metrics;
        let gauges = metrics
            .sandboxes
            .iter()
            .zip(self.roster.census())
            .chain([(&metrics.queued, self.queue.len())]);
        for (gauge, count) in gauges {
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
        let is_free = |uplink: &usize| {
            self.handles
                .values()
                .all(|handle| handle.uplink != Some(*uplink))
        };
        let uplink = (0..self.served.function.uplinks.len()).find(is_free);
        let (id, (calls, inbox)) = (self.served.server.host.next_id(), mpsc::channel(1));
        self.roster.add(id, now);
        self.handles.insert(
            id,
            Handle {
                calls: Some(calls),
                uplink,
            },
        );
        tokio::spawn(Sandbox::live(self.served.clone(), id, uplink, inbox));
    }
}

//! Asynchronous calls. Each is on the disk from before its 202 until it has succeeded.

pub mod database;
mod dead_letters;
mod folder;
mod identity;
mod store;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

pub use database::make_private_folder;
use database::micros;
pub use folder::EventFolder;
pub use identity::Identity;
use jumpjack_base::lock;
use jumpjack_error::{Error, Result};
use rusqlite::OptionalExtension;
use serde_json::json;
pub use store::Store;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tokio::time::sleep;

use crate::call::{Answer, Call, Fault, Outcome, Request};
use crate::log::Level;
use crate::pool::{Admission, Pool};

// For one function's events and dead letters together.
pub const MAX_EVENTS: u32 = 100_000;
pub const MAX_MIB: u32 = 1024;
/// Between tries to put a stored event into a queue that is full.
const QUEUE_PAUSE: Duration = Duration::from_millis(250);

/// When an event is to run, and its request's id.
type Due = (SystemTime, String);

/// One function's.
pub struct Events {
    pub pool: Pool,
    store: Store,
    /// How many it has stored, and their bytes.
    usage: Mutex<(u32, u32)>,
    postponed: mpsc::UnboundedSender<Due>,
    /// Each event whose outcome has yet to be stored has a receiver.
    unsettled: watch::Sender<()>,
}

impl Events {
    /// Also gives the work of running the stored events, which ends when the pool drains.
    pub async fn load(
        pool: Pool,
        store: &Store,
    ) -> Result<(Arc<Self>, impl Future<Output = ()> + use<>)> {
        let function = pool.deployment.name.clone();
        let read = store.if_any(move |database| {
            let all = "SELECT due, request, length(event) FROM events WHERE function = ?";
            let mut query = database.prepare(all)?;
            let rows = query.query_map([function], |row| row.try_into())?;
            rows.collect::<rusqlite::Result<Vec<(Option<i64>, String, u32)>>>()
        });
        let rows = read.await?;
        let (mut usage, mut schedule) = ((0, 0_u32), BTreeSet::new());
        for (due, request, length) in rows {
            usage = (usage.0 + 1, usage.1.saturating_add(length));
            let metrics = &pool.deployment.metrics;
            due.map_or(&metrics.dead_letters, |_| &metrics.pending_events)
                .inc();
            schedule.extend(due.map(|due| (database::time(due), request)));
        }
        let (postponed, inbox) = mpsc::unbounded_channel();
        let events = Arc::new(Self {
            pool,
            store: store.clone(),
            usage: usage.into(),
            postponed,
            unsettled: watch::Sender::new(()),
        });
        Ok((events.clone(), events.follow(schedule, inbox)))
    }

    /// Nothing, if the function has stored all that it may.
    pub async fn accept(self: Arc<Self>, request: Request) -> Result<Option<Admission>> {
        // A task of its own, since a client that hangs up must not leave it stored and never run.
        let accepted = tokio::spawn(async move {
            let (id, length) = (request.id.clone(), length_of(&request));
            if !self.reserve(length) {
                return Ok(None);
            }
            let row = (
                id.clone(),
                self.pool.deployment.name.clone(),
                micros(SystemTime::now()),
                request.headers.clone(),
                request.event.clone(),
            );
            let stored = self.store.keep(move |database| {
                let insert = "INSERT INTO events VALUES (?1, ?2, ?3, ?3, 0, NULL, ?4, ?5)";
                (database.prepare_cached(insert)?).execute((row.0, row.1, row.2, row.3, &row.4[..]))
            });
            stored.await.inspect_err(|error| {
                self.release(length);
                self.complain(&id, error);
            })?;
            self.pool.deployment.metrics.pending_events.inc();
            let admission = self.submit(request, 1, None).await;
            if admission != Admission::Queued {
                self.forget(id, length).await;
            }
            Ok(Some(admission))
        });
        accepted.await.map_err(Error::new)?
    }

    /// Waits until the outcomes of all that the pool has answered are stored.
    pub async fn settled(&self) {
        self.unsettled.closed().await;
    }

    /// Runs what earlier servers left, and the retries. They never fill the queue, which is for new calls.
    async fn follow(
        self: Arc<Self>,
        mut schedule: BTreeSet<Due>,
        mut inbox: mpsc::UnboundedReceiver<Due>,
    ) {
        let places = Arc::new(Semaphore::new(
            self.pool.deployment.current().function.rules.concurrency,
        ));
        loop {
            let wait = |(due, _): &Due| due.duration_since(SystemTime::now()).unwrap_or_default();
            let wait = schedule.first().map(wait);
            tokio::select! {
                biased;
                Some(due) = inbox.recv() => { schedule.insert(due); continue }
                () = sleep(wait.unwrap_or_default()), if wait.is_some() => {}
            }
            let place = places.clone().acquire_owned().await.ok();
            let (_, id) = schedule.pop_first().expect("one is due");
            let delay = match self.read(id.clone()).await {
                Ok(None) => continue,
                Ok(Some((request, attempts))) => {
                    match self.submit(request, attempts + 1, place).await {
                        Admission::Queued => continue,
                        Admission::Throttled => Duration::ZERO,
                        Admission::Draining => return,
                    }
                }
                Err(error) => {
                    self.complain(&id, &error);
                    self.pool.deployment.current().function.retry_delay
                }
            };
            schedule.insert((SystemTime::now() + delay, id));
            sleep(QUEUE_PAUSE).await;
        }
    }

    /// With the number of its attempts so far. Nothing, if it has been deleted.
    async fn read(&self, id: String) -> Result<Option<(Request, u32)>> {
        let key = id.clone();
        let read = self.store.with(move |database| {
            let one = "SELECT headers, event, attempts FROM events WHERE request = ?";
            (database.query_one(one, [key], |row| <(_, Vec<u8>, _)>::try_from(row))).optional()
        });
        let Some((headers, event, attempts)) = read.await? else {
            return Ok(None);
        };
        let request = Request {
            id,
            headers,
            wants_tail: false,
            _reservation: self.pool.deployment.host.budget.take(event.len()),
            event: event.into(),
        };
        Ok(Some((request, attempts)))
    }

    async fn submit(
        self: &Arc<Self>,
        request: Request,
        attempt: u32,
        place: Option<OwnedSemaphorePermit>,
    ) -> Admission {
        let (id, length) = (request.id.clone(), length_of(&request));
        let (events, unsettled) = (self.clone(), self.unsettled.subscribe());
        let (reply, answer) = oneshot::channel();
        let call = Call::new(request, Some(attempt), reply);
        let admission = self.pool.submit(call).await;
        if admission == Admission::Queued {
            tokio::spawn(async move {
                let answer = answer.await.ok();
                drop(place);
                events.settle((id, length), attempt, answer).await;
                drop(unsettled);
            });
        }
        admission
    }

    async fn settle(&self, (id, length): (String, u32), attempt: u32, answer: Option<Answer>) {
        let (deployment, now) = (&self.pool.deployment, SystemTime::now());
        let error = match answer.map(|it| (it.outcome, it.payload)) {
            Some((Outcome::Success, _)) => return self.forget(id, length).await,
            _ if *deployment.host.is_aborted.borrow() => return,
            // The function is not at fault, so this attempt does not count.
            None | Some((Outcome::Failed, _)) => {
                return drop(
                    (self.postponed).send((now + deployment.current().function.retry_delay, id)),
                );
            }
            Some((_, payload)) => Fault::Reported(payload).cause(),
        };
        let due = (attempt <= deployment.current().function.retries)
            .then(|| now + deployment.current().function.retry_delay * attempt);
        let row = (due.map(micros), attempt, error, id.clone());
        let update = "UPDATE events SET due = ?, attempts = ?, error = ? WHERE request = ?";
        let stored = self.store.with(move |it| it.execute(update, row)).await;
        match (stored, due) {
            (Ok(_), Some(due)) => drop(self.postponed.send((due, id))),
            (Ok(_), None) => {
                deployment.metrics.pending_events.dec();
                deployment.metrics.dead_letters.inc();
                let details = json!({"request": id, "attempts": attempt});
                deployment.log(Level::Warning, "dead_letter", details);
            }
            (Err(error), _) => {
                self.complain(&id, &error);
                let _ = self
                    .postponed
                    .send((now + deployment.current().function.retry_delay, id));
            }
        }
    }

    /// If that fails, the next server runs it once more.
    async fn forget(&self, id: String, length: u32) {
        let (key, delete) = (id.clone(), "DELETE FROM events WHERE request = ?");
        let deleted = (self.store).with(move |it| it.prepare_cached(delete)?.execute([key]));
        if let Err(error) = deleted.await {
            self.complain(&id, &error);
        }
        self.pool.deployment.metrics.pending_events.dec();
        self.release(length);
    }

    fn reserve(&self, length: u32) -> bool {
        let mut usage = lock(&self.usage);
        let next = (usage.0 + 1, usage.1.saturating_add(length));
        let fits = next.0 <= MAX_EVENTS && next.1 <= MAX_MIB << 20;
        *usage = if fits { next } else { *usage };
        fits
    }

    fn release(&self, length: u32) {
        let mut usage = lock(&self.usage);
        *usage = (usage.0 - 1, usage.1.saturating_sub(length));
    }

    fn complain(&self, id: &str, error: &Error) {
        let details = json!({"request": id, "cause": error.in_one_line()});
        self.pool
            .deployment
            .log(Level::Warning, "store_failed", details);
    }
}

fn length_of(request: &Request) -> u32 {
    request
        .event
        .len()
        .try_into()
        .expect("an event has a limit")
}

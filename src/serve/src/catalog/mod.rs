//! The functions that are being served: those of the config, and those that were deployed.

mod deploying;
mod record;
mod reloading;
mod store;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

pub use deploying::{Denial, MAX_FUNCTIONS};
use jumpjack_base::lock;
use jumpjack_error::{Error, Result};
pub use record::{Record, Spec};
use serde_json::json;
pub use store::{FunctionStore, check_for_stray_state, has_functions, read_all};
use tokio::sync::{Semaphore, oneshot, watch};

use crate::call::Fault;
use crate::deployment::Deployment;
use crate::events::{Events, Store};
use crate::host::Host;
use crate::log::Level;
use crate::plan::{Config, Function};
use crate::pool::{Pool, Rejection, Trial};
use crate::revision::Revision;

/// Deployed functions whose updates are on trial at once. The others wait.
const MAX_TRIALS: usize = 8;

pub struct Catalog {
    pub host: Arc<Host>,
    pub events: Store,
    config: watch::Sender<Arc<Config>>,
    entries: Mutex<BTreeMap<String, Arc<Entry>>>,
    /// Held while an entry comes or goes, or a record changes.
    changes: tokio::sync::Mutex<()>,
    phase: watch::Sender<Phase>,
    trials: Semaphore,
    /// One upload is checked at a time, since a hostile zip takes much memory.
    conversions: Semaphore,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Phase {
    Starting,
    Ready,
    Draining,
}

pub struct Entry {
    pub events: Arc<Events>,
    /// Only a deployed function has one.
    record: Mutex<Option<Record>>,
    /// Held while its pool rolls over.
    turn: tokio::sync::Mutex<()>,
}

impl Entry {
    pub fn pool(&self) -> &Pool {
        &self.events.pool
    }

    pub fn deployment(&self) -> &Deployment {
        &self.events.pool.deployment
    }

    pub fn record(&self) -> Option<Record> {
        lock(&self.record).clone()
    }
}

impl Catalog {
    /// Also gives the verdict on each function of the config. Deployed ones have had their trials.
    pub async fn open(
        host: Arc<Host>,
        config: Config,
    ) -> Result<(Arc<Self>, Vec<oneshot::Receiver<Trial>>)> {
        let events = host.plan.events.clone().map(Store::open).transpose()?;
        let catalog = Arc::new(Self {
            host,
            events: events.unwrap_or_default(),
            config: watch::Sender::new(Arc::new(config)),
            entries: Mutex::default(),
            changes: tokio::sync::Mutex::default(),
            phase: watch::Sender::new(Phase::Starting),
            trials: Semaphore::new(MAX_TRIALS),
            conversions: Semaphore::new(1),
        });
        let mut verdicts = Vec::new();
        for function in &catalog.config().functions {
            let (pool, verdict) = catalog.start_on_trial(function);
            catalog.add(pool, None).await?;
            verdicts.push(verdict);
        }
        if let Some(folder) = &catalog.host.plan.store {
            let records = read_all(folder)?;
            store::sweep(folder, &records);
            for record in records {
                catalog.add_deployed(record).await?;
            }
        }
        Ok((catalog, verdicts))
    }

    pub fn config(&self) -> Arc<Config> {
        self.config.borrow().clone()
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn get(&self, name: &str) -> Option<Arc<Entry>> {
        lock(&self.entries).get(name).cloned()
    }

    /// By name.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        lock(&self.entries).values().cloned().collect()
    }

    /// Stored events run from now on, so that a server which cannot start uses up no attempts.
    pub fn set_ready(&self) {
        self.phase.send_replace(Phase::Ready);
    }

    /// Nothing changes after this.
    pub fn drain(&self) {
        self.phase.send_replace(Phase::Draining);
        self.entries().iter().for_each(|it| it.pool().drain());
    }

    fn start_on_trial(&self, function: &Function) -> (Pool, oneshot::Receiver<Trial>) {
        let revision = Revision::new(function.clone(), &self.host.cells);
        let (deployment, (trial, verdict)) = (
            Deployment::new(&self.host, revision, false),
            oneshot::channel(),
        );
        (Pool::start(deployment, Some(trial)), verdict)
    }

    async fn add(&self, pool: Pool, record: Option<Record>) -> Result<Arc<Entry>> {
        let (events, backlog) = Events::load(pool, &self.events).await?;
        let entry = Arc::new(Entry {
            events,
            record: record.into(),
            turn: tokio::sync::Mutex::default(),
        });
        lock(&self.entries).insert(entry.deployment().name.clone(), entry.clone());
        if self.phase() == Phase::Draining {
            entry.pool().drain();
        }
        let (mut phase, events) = (self.phase.subscribe(), entry.events.clone());
        tokio::spawn(async move {
            if phase.wait_for(|&it| it == Phase::Ready).await.is_ok() {
                tokio::select! { () = backlog => {}, () = events.pool.ended() => {} }
            }
        });
        Ok(entry)
    }

    /// The calls that it has accepted are still answered.
    fn remove(&self, entry: &Entry) {
        let name = &entry.deployment().name;
        lock(&self.entries).remove(name);
        self.host.metrics.forget(name);
        entry.pool().drain();
        entry.deployment().log(Level::Info, "removed", json!({}));
    }

    fn store(&self) -> Result<&Path> {
        (self.host.plan.store.as_deref()).ok_or_else(|| {
            Error::new("the server has no store").help("see its warning at the start")
        })
    }

    fn revision_of(&self, name: &str, spec: &Spec) -> Arc<Revision> {
        let store = self.store().expect("a deployed function is in one");
        match spec.function(name, &self.config(), store) {
            (function, Ok(())) => Revision::new(function, &self.host.cells),
            (function, Err(why)) => Revision::unusable(function, why),
        }
    }

    /// Call it in the entry's turn. One that is the same needs no trial, if it `has_worked`.
    async fn roll_over(
        &self,
        entry: &Entry,
        revision: Arc<Revision>,
        has_worked: bool,
    ) -> Result<(), Rejection> {
        let deployment = entry.deployment();
        if has_worked && revision.function.is_same_as(&deployment.current().function) {
            return Ok(());
        }
        // The operator's functions never wait for a deployer's.
        let _place = match deployment.is_deployed {
            true => self.trials.acquire().await.ok(),
            false => None,
        };
        let outcome = entry.pool().update(revision).await;
        match &outcome {
            Ok(()) => deployment.log(Level::Info, "updated", json!({})),
            Err(Rejection::Failed(fault)) => self.log_failure(&deployment.name, fault),
            Err(Rejection::Draining) => {}
        }
        outcome
    }

    fn log_failure(&self, function: &str, fault: &Fault) {
        let details = json!({"function": function, "cause": fault.cause()});
        self.host
            .log
            .write(Level::Warning, "update_failed", details);
    }
}

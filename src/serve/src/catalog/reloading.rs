//! Following a new config: each function that differs rolls over by itself, or stays as it was.

use std::collections::BTreeSet;
use std::sync::Arc;

use jumpjack_error::{Error, Result};
use serde_json::json;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::{Catalog, Entry, Phase};
use crate::call::Fault;
use crate::events::Identity;
use crate::log::Level;
use crate::plan::{Config, Function};
use crate::pool::Trial;
use crate::revision::Revision;

impl Catalog {
    /// Never returns. A config's credentials hold at once, however long the functions take to follow.
    pub async fn follow(self: &Arc<Self>, mut configs: mpsc::Receiver<Result<Config>>) {
        let mut accepted = self.config.subscribe();
        let accept = async {
            while let Some(config) = configs.recv().await {
                if let Err(error) = async { self.accept(config?).await }.await {
                    let details = json!({"cause": error.in_one_line()});
                    (self.host.log).write(Level::Warning, "reload_failed", details);
                }
            }
        };
        let reconcile = async {
            while accepted.changed().await.is_ok() {
                self.reconcile().await;
            }
        };
        tokio::join!(accept, reconcile);
    }

    async fn accept(&self, config: Config) -> Result<()> {
        let _change = self.changes.lock().await;
        let is_deployed = |name: &str| self.get(name).is_some_and(|it| it.deployment().is_deployed);
        config.check_names(is_deployed)?;
        self.config.send_replace(Arc::new(config));
        Ok(())
    }

    /// Returns once the config's own functions have followed, so that no deployer can hold up the next.
    async fn reconcile(self: &Arc<Self>) {
        let (change, mut work, mut deployed) =
            (self.changes.lock().await, JoinSet::new(), JoinSet::new());
        let config = self.config();
        for entry in self.entries() {
            let name = entry.deployment().name.clone();
            let function = config.functions.iter().find(|it| it.name == name).cloned();
            if function.is_none() && !entry.deployment().is_deployed {
                self.remove(&entry);
                continue;
            }
            let catalog = self.clone();
            let set = if function.is_some() {
                &mut work
            } else {
                &mut deployed
            };
            set.spawn(async move { (!catalog.renew(&entry, function).await).then_some(name) });
        }
        for function in (config.functions.iter()).filter(|it| self.get(&it.name).is_none()) {
            let (catalog, function) = (self.clone(), function.clone());
            work.spawn(async move {
                let error = catalog.introduce(&function).await.err()?;
                catalog.log_failure(&function.name, &Fault::Setup(error));
                Some(function.name)
            });
        }
        drop(change);
        let (own, host) = (work.join_all().await, self.host.clone());
        tokio::spawn(async move {
            let all = own.into_iter().chain(deployed.join_all().await);
            let failed: BTreeSet<_> = all.flatten().collect();
            (host.log).write(Level::Info, "reloaded", json!({"failed": failed}));
        });
    }

    /// `function` is the config's, unless the entry is deployed. Says whether that has worked.
    async fn renew(&self, entry: &Entry, function: Option<Function>) -> bool {
        let _turn = entry.turn.lock().await;
        let revision = match (entry.record(), function) {
            (Some(record), _) => self.revision_of(&record.name, &record.current),
            (None, function) => {
                Revision::new(function.expect("it has no record"), &self.host.cells)
            }
        };
        let has_followed = self.roll_over(entry, revision, true).await.is_ok();
        if !entry.deployment().is_deployed {
            let _ = self.register(&entry.deployment().current().function).await;
        }
        has_followed
    }

    /// It is served only if it starts.
    async fn introduce(&self, function: &Function) -> Result<()> {
        let (pool, verdict) = self.start_on_trial(function);
        let verdict = verdict.await;
        let _change = self.changes.lock().await;
        // A later config may have freed its name, and a deployer taken that.
        if self.get(&function.name).is_some() || self.phase() == Phase::Draining {
            return Err(Error::new("it is no longer wanted"));
        }
        let added = match verdict {
            Ok(Trial::CodeFails(error) | Trial::CannotRun(error)) => Err(error),
            _ => match self.register(function).await {
                Ok(()) => self.add(pool, None).await,
                Err(error) => Err(error),
            },
        };
        let entry = added.inspect_err(|_| self.host.metrics.forget(&function.name))?;
        entry.deployment().log(Level::Info, "created", json!({}));
        Ok(())
    }

    async fn register(&self, function: &Function) -> Result<()> {
        let identity = Identity::of(function, &self.host.plan, &self.config().credentials);
        self.events.register(identity).await
    }
}

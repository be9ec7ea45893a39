//! Creating, updating and deleting functions. Each change is in the store before it is acknowledged.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_base::lock;
use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_image::Image;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::task::spawn_blocking;

use super::record::{Failure, Record, Spec, Zip, no_runtime};
use super::{Catalog, Entry, Phase, store};
use crate::deployment::Deployment;
use crate::events::Identity;
use crate::log::Level;
use crate::pool::{Pool, Rejection};

pub const MAX_FUNCTIONS: usize = 1000;

/// Why a change is not made. Only `Server` may name things of the host.
pub enum Denial {
    Invalid(String),
    Conflict(String),
    /// The caller's revision id is not the latest.
    Stale,
    Gone,
    TooMany,
    Draining,
    Server(Error),
}

impl From<Error> for Denial {
    fn from(error: Error) -> Self {
        Self::Server(error)
    }
}

/// A zip in the store that no record names yet. It is removed on drop.
pub struct Upload {
    pub zip: Zip,
    path: Option<PathBuf>,
}

impl Upload {
    /// Takes the outcome of the change that was to name it.
    pub fn settle<T>(mut self, outcome: Result<T, Denial>) -> Result<T, Denial> {
        self.path.take_if(|path| match outcome {
            Ok(_) => true,
            // The record may have been written all the same.
            Err(Denial::Server(_)) => store::may_be_named(path),
            Err(_) => false,
        });
        outcome
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = self.path.take().map(fs::remove_file);
    }
}

impl Catalog {
    /// Converts it too, which is the only way to know that it is sound.
    pub async fn upload(&self, bytes: Vec<u8>) -> Result<Upload, Denial> {
        let _place = self.conversions.acquire().await;
        let convert = move |store: &Path| {
            let zip = Zip {
                file: format!("{}.zip", uuid::Uuid::new_v4()),
                size: bytes.len(),
                sha256: BASE64_STANDARD.encode(Sha256::digest(&bytes)),
            };
            let path = store.join(&zip.file);
            write_atomically(&path, &bytes, PRIVATE)?;
            let image = Image::of_zip(&path);
            let path = Some(path);
            Ok((Upload { zip, path }, image))
        };
        match self.in_store(convert).await? {
            (upload, Ok(_)) => Ok(upload),
            (_, Err(error)) if error.kind() == ErrorKind::Invalid => Err(Denial::Invalid(format!(
                "Could not unzip the uploaded file: {}",
                error.in_one_line()
            ))),
            (_, Err(error)) => Err(error.into()),
        }
    }

    pub async fn create(
        self: &Arc<Self>,
        name: String,
        spec: Spec,
        tags: BTreeMap<String, String>,
    ) -> Result<(Arc<Entry>, Record), Denial> {
        let _change = self.changes.lock().await;
        self.check_creation(&name, &spec.runtime)?;
        if self.events.is_taken(&name).await? {
            return Err(Denial::Conflict(format!(
                "A function of the server's config file has left events under the name {name}; choose another"
            )));
        }
        let record = Record {
            name,
            id: uuid::Uuid::new_v4().to_string(),
            tags,
            current: spec.clone(),
            next: vec![spec],
            has_worked: false,
            failure: None,
        };
        (self.events.register(Identity::of_deployed(&record))).await?;
        self.write(record.clone()).await?;
        let entry = self.add_deployed(record.clone()).await?;
        entry.deployment().log(Level::Info, "created", json!({}));
        Ok((entry, record))
    }

    /// All that needs no zip, so that it can be asked before one is converted.
    pub fn check_creation(&self, name: &str, runtime: &str) -> Result<(), Denial> {
        let config = self.config();
        if self.phase() == Phase::Draining {
            Err(Denial::Draining)
        } else if self.get(name).is_some() || config.functions.iter().any(|it| it.name == name) {
            Err(Denial::Conflict(format!("Function already exists: {name}")))
        } else if self
            .entries()
            .iter()
            .filter(|it| it.deployment().is_deployed)
            .count()
            >= MAX_FUNCTIONS
        {
            Err(Denial::TooMany)
        } else {
            self.check_runtime(runtime)
        }
    }

    pub fn check_runtime(&self, runtime: &str) -> Result<(), Denial> {
        let config = self.config();
        match config.runtimes.contains_key(runtime) {
            true => Ok(()),
            false => Err(Denial::Invalid(no_runtime(runtime, &config).in_one_line())),
        }
    }

    /// Gives its record, if it can take an update of `revision` now.
    pub fn check_update(
        &self,
        entry: &Arc<Entry>,
        revision: Option<&str>,
    ) -> Result<Record, Denial> {
        let record = self.record_of(entry)?;
        if !record.next.is_empty() {
            return Err(Denial::Conflict(format!(
                "An update of {} is in progress; wait for it with `aws lambda wait function-updated`",
                record.name
            )));
        }
        match revision {
            Some(given) if given != record.current.revision => Err(Denial::Stale),
            _ => Ok(record),
        }
    }

    /// Returns once the update is stored, with the record of that moment. The pool rolls over afterwards.
    pub async fn update(
        self: &Arc<Self>,
        entry: &Arc<Entry>,
        revision: Option<&str>,
        change: impl Fn(&mut Spec),
    ) -> Result<Record, Denial> {
        let _change = self.changes.lock().await;
        let mut record = self.check_update(entry, revision)?;
        record.begin_update(change);
        self.write(record.clone()).await?;
        self.replace_record(entry, record.clone(), true).await;
        tokio::spawn(self.clone().carry_out(entry.clone()));
        Ok(record)
    }

    pub async fn delete(self: &Arc<Self>, entry: Arc<Entry>) -> Result<(), Denial> {
        let change = self.changes.lock().await;
        let record = self.record_of(&entry)?;
        let name = record.name.clone();
        self.in_store(move |it| store::remove(it, &name)).await?;
        self.remove(&entry);
        let purged = self.events.delete_events_of(&record.name).await;
        drop(change);
        let catalog = self.clone();
        tokio::spawn(async move {
            // Until then, an accepted call may need its code.
            entry.pool().ended().await;
            let remove = move |store: &Path| {
                store::remove_zips(store, record.zips());
                Ok(())
            };
            catalog.in_store(remove).await
        });
        Ok(purged?)
    }

    pub(super) async fn add_deployed(self: &Arc<Self>, record: Record) -> Result<Arc<Entry>> {
        let revision = self.revision_of(&record.name, &record.current);
        if let Err(error) = revision.check() {
            self.log_failure(&record.name, &crate::call::Fault::Setup(error));
        }
        let pool = Pool::start(Deployment::new(&self.host, revision, true), None);
        let is_due = !record.next.is_empty();
        let entry = self.add(pool, Some(record)).await?;
        if is_due {
            tokio::spawn(self.clone().carry_out(entry.clone()));
        }
        Ok(entry)
    }

    /// If the server stops first, the next one carries it out.
    async fn carry_out(self: Arc<Self>, entry: Arc<Entry>) {
        let _turn = entry.turn.lock().await;
        let mut record = entry.record().expect("it is deployed");
        for spec in std::mem::take(&mut record.next) {
            let revision = self.revision_of(&record.name, &spec);
            match self.roll_over(&entry, revision, record.has_worked).await {
                Ok(()) => {
                    (record.current, record.has_worked, record.failure) = (spec, true, None);
                    break;
                }
                // The reason is that of the change by itself.
                Err(Rejection::Failed(fault)) => match &mut record.failure {
                    Some(failure) => failure.spec = spec,
                    none => *none = Some(Failure::of(spec, &fault)),
                },
                Err(Rejection::Draining) => return,
            }
        }
        let _change = self.changes.lock().await;
        if self.has(&entry) {
            let stored = self.write(record.clone()).await.inspect_err(|error| {
                let details = json!({"cause": error.in_one_line()});
                (entry.deployment()).log(Level::Warning, "store_failed", details);
            });
            self.replace_record(&entry, record, stored.is_ok()).await;
        }
    }

    fn has(&self, entry: &Arc<Entry>) -> bool {
        (self.get(&entry.deployment().name)).is_some_and(|it| Arc::ptr_eq(&it, entry))
    }

    fn record_of(&self, entry: &Arc<Entry>) -> Result<Record, Denial> {
        if self.phase() == Phase::Draining {
            return Err(Denial::Draining);
        }
        if !self.has(entry) {
            return Err(Denial::Gone);
        }
        entry.record().ok_or_else(|| {
            Denial::Conflict(format!(
                "The function {} is in the server's config file, and can be changed only there",
                entry.deployment().name
            ))
        })
    }

    /// The zips that it no longer names go only if it `is_stored`, since the stored one needs them.
    async fn replace_record(&self, entry: &Entry, new: Record, is_stored: bool) {
        if let Some(old) = entry.record().filter(|_| is_stored) {
            let kept: Vec<_> = new.zips().map(str::to_owned).collect();
            let remove = move |store: &Path| {
                store::remove_zips(
                    store,
                    old.zips().filter(|zip| !kept.iter().any(|it| it == zip)),
                );
                Ok(())
            };
            let _ = self.in_store(remove).await;
        }
        *lock(&entry.record) = Some(new);
    }

    async fn write(&self, record: Record) -> Result<()> {
        self.in_store(move |it| store::write(it, &record)).await
    }

    async fn in_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Path) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.store()?.to_owned();
        (spawn_blocking(move || work(&store)).await).map_err(Error::new)?
    }
}

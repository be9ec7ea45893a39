//! What tells a function from another of its name, so that each gets only its own events.

use base64::prelude::{BASE64_STANDARD, Engine};
use jumpjack_error::Result;
use rusqlite::Connection;
use sha2::{Digest, Sha256};

use super::Store;
use crate::catalog::Record;
use crate::plan::{Credentials, Function, Plan};

/// A row of the table `functions`.
pub struct Identity([String; 4]);

impl Identity {
    pub fn of(function: &Function, plan: &Plan, credentials: &Credentials) -> Self {
        let settings = (
            &function.command,
            &function.environment,
            &credentials.keys,
            &credentials.tokens,
        );
        let settings = Sha256::digest(serde_json::to_vec(&settings).expect("its keys are strings"));
        Self([
            function.name.clone(),
            plan.address.to_string(),
            function.source.clone(),
            BASE64_STANDARD.encode(settings),
        ])
    }

    /// It is the same at any address and with any code, and never the same as another.
    pub fn of_deployed(record: &Record) -> Self {
        Self([&record.name, &record.id, &record.id, &record.id].map(String::clone))
    }

    pub(super) fn insert(&self, database: &Connection) -> rusqlite::Result<()> {
        let insert = "INSERT OR REPLACE INTO functions VALUES (?, ?, ?, ?)";
        database.execute(insert, self.0.each_ref()).map(drop)
    }
}

/// A server that has no store has no events either, so these then have nothing to do.
impl Store {
    pub async fn register(&self, identity: Identity) -> Result<()> {
        self.if_any(move |it| identity.insert(it)).await
    }

    /// Whether a function of the config has left events under a name that no function has now. Those
    /// of a deployed one are what its deletion could not remove, and go here.
    pub async fn is_taken(&self, name: &str) -> Result<bool> {
        let name = name.to_owned();
        self.if_any(move |database| {
            let leftovers = "DELETE FROM events WHERE function IN
                             (SELECT name FROM functions WHERE name = ? AND address = settings)";
            database.execute(leftovers, [&name])?;
            (database.prepare("SELECT 1 FROM events WHERE function = ?")?).exists([&name])
        })
        .await
    }

    pub async fn delete_events_of(&self, function: &str) -> Result<()> {
        let name = function.to_owned();
        self.if_any(move |database| {
            database.execute("DELETE FROM events WHERE function = ?", [&name])?;
            (database.execute("DELETE FROM functions WHERE name = ?", [&name])).map(drop)
        })
        .await
    }
}

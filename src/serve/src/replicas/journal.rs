//! The SQLite file of one function's checkpoint and of its calls since. docs/replicas.md has the format.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use jumpjack_base::output::PRIVATE;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::state::Kind;
use rusqlite::{Connection, OptionalExtension, Transaction};

use super::state::{Entries, Entry, State};
use super::vote::{Digest, Input};
use crate::events::database::{self, failed};

pub const EXTENSION: &str = "state";
/// After a kill, all that are stored may run before one that had succeeded comes again.
const REMEMBERED_EVENTS: u32 = 2 * crate::events::MAX_EVENTS;
const SCHEMA: &str = "
    BEGIN;
    CREATE TABLE entries (path BLOB PRIMARY KEY, kind TEXT NOT NULL, mode INTEGER NOT NULL, bytes BLOB NOT NULL);
    CREATE TABLE calls (
        number INTEGER PRIMARY KEY,
        request TEXT NOT NULL,
        time INTEGER NOT NULL,
        headers TEXT NOT NULL,
        event BLOB NOT NULL,
        answer BLOB NOT NULL
    );
    CREATE TABLE events (number INTEGER PRIMARY KEY, request TEXT NOT NULL UNIQUE);
    CREATE TABLE clock (time INTEGER NOT NULL);
    INSERT INTO clock VALUES (0);
    PRAGMA user_version = 1;
    COMMIT;";
const KINDS: [(Kind, &str); 3] = [
    (Kind::Folder, "folder"),
    (Kind::File, "file"),
    (Kind::Link, "link"),
];

/// Each change is on the disk when it returns.
pub struct Journal(Connection);

pub struct Contents {
    pub checkpoint: State,
    pub log: Vec<(Arc<Input>, Digest)>,
    /// That of the last call.
    pub time: Duration,
}

pub fn path_in(store: &Path, function: &str) -> PathBuf {
    store.join(format!("{function}.{EXTENSION}"))
}

impl Journal {
    pub fn open(path: &Path) -> Result<(Self, Contents)> {
        let open = || {
            if !path.exists() {
                File::options()
                    .write(true)
                    .create_new(true)
                    .mode(PRIVATE)
                    .open(path)?;
                database::sync_folders(path.parent().expect("it is in a store"))?;
            }
            let journal = Self(database::open_file(path, SCHEMA)?);
            journal.read().map(|contents| (journal, contents))
        };
        open()
            .context(|| format!("cannot use {path:?}"))
            .help("restore the file; or move it away, and import a state")
    }

    fn read(&self) -> Result<Contents> {
        let entry = |row: &rusqlite::Row| {
            let (path, kind, mode, bytes): (Vec<u8>, String, _, Vec<u8>) = row.try_into()?;
            let kind = KINDS
                .iter()
                .find(|it| it.1 == kind)
                .ok_or(rusqlite::Error::InvalidQuery)?
                .0;
            Ok((
                path.into(),
                Entry {
                    kind,
                    mode,
                    bytes: bytes.into(),
                },
            ))
        };
        let call = |row: &rusqlite::Row| {
            let (id, time, headers, event, digest): (_, _, _, Vec<u8>, _) = row.try_into()?;
            Ok((
                Arc::new(Input {
                    id,
                    time: from_millis(time),
                    headers,
                    event: event.into(),
                }),
                digest,
            ))
        };
        let read = || {
            let entries: rusqlite::Result<Entries> = self
                .0
                .prepare("SELECT * FROM entries")?
                .query_map((), entry)?
                .collect();
            let calls = "SELECT request, time, headers, event, answer FROM calls ORDER BY number";
            let log: rusqlite::Result<_> = self.0.prepare(calls)?.query_map((), call)?.collect();
            let latest =
                "SELECT max(time) FROM (SELECT time FROM clock UNION SELECT time FROM calls)";
            Ok((
                entries?,
                log?,
                self.0.query_one(latest, (), |row| row.get(0))?,
            ))
        };
        let (entries, log, time) = read().map_err(failed)?;
        Ok(Contents {
            checkpoint: State::default().with(&entries, u32::MAX)?,
            log,
            time: from_millis(time),
        })
    }

    /// An event that has succeeded is remembered, since a kill could have it delivered again.
    pub fn add_call(
        &mut self,
        input: &Input,
        answer: &Digest,
        is_finished_event: bool,
    ) -> Result<()> {
        let time = i64::try_from(input.time.as_millis()).unwrap_or(i64::MAX);
        self.change(|it| {
            let insert =
                "INSERT INTO calls (request, time, headers, event, answer) VALUES (?, ?, ?, ?, ?)";
            it.prepare_cached(insert)?.execute((
                &input.id,
                time,
                &input.headers,
                &input.event[..],
                answer,
            ))?;
            if is_finished_event {
                it.execute("INSERT INTO events (request) VALUES (?)", [&input.id])?;
                it.execute(
                    "DELETE FROM events WHERE number <= last_insert_rowid() - ?",
                    [REMEMBERED_EVENTS],
                )?;
            }
            Ok(())
        })
    }

    pub fn has_finished(&self, event: &str) -> Result<bool> {
        let found = self.0.query_one(
            "SELECT 1 FROM events WHERE request = ?",
            [event],
            |_| Ok(()),
        );
        Ok(found.optional().map_err(failed)?.is_some())
    }

    /// Applies `changes` to the checkpoint, which then covers the log's first so many `calls`.
    pub fn checkpoint(&mut self, changes: &Entries, calls: usize) -> Result<()> {
        self.change(|it| apply(it, changes, calls))
    }

    /// Replaces the checkpoint, and empties the log.
    pub fn import(&mut self, entries: &Entries) -> Result<()> {
        self.change(|it| {
            it.execute("DELETE FROM entries", ())?;
            apply(it, entries, usize::MAX)
        })
    }

    fn change(&mut self, change: impl FnOnce(&Transaction) -> rusqlite::Result<()>) -> Result<()> {
        let done = self
            .0
            .transaction()
            .and_then(|it| change(&it).and_then(|()| it.commit()));
        (done
            .map_err(Error::new)
            .context(|| "cannot store the function's state"))
        .help("make room under XDG_STATE_HOME")
    }
}

fn apply(to: &Transaction, changes: &Entries, calls: usize) -> rusqlite::Result<()> {
    for (path, Entry { kind, mode, bytes }) in changes {
        match KINDS.iter().find(|it| it.0 == *kind) {
            Some((_, kind)) => (to.prepare_cached("REPLACE INTO entries VALUES (?, ?, ?, ?)")?)
                .execute((&path[..], kind, mode, &bytes[..])),
            None => to
                .prepare_cached("DELETE FROM entries WHERE path = ?")?
                .execute([&path[..]]),
        }?;
    }
    let calls = i64::try_from(calls).unwrap_or(i64::MAX);
    let covered = format!(
        "FROM calls WHERE number IN (SELECT number FROM calls ORDER BY number LIMIT {calls})"
    );
    to.execute_batch(&format!(
        "UPDATE clock SET time = coalesce((SELECT max(time) {covered}), time); DELETE {covered}"
    ))
}

fn from_millis(millis: i64) -> Duration {
    Duration::from_millis(millis.try_into().unwrap_or(0))
}

//! Which images of this host have a block, in an SQLite database that all readers share.
//!
//! It only gives hints. After any failure the worst that happens is that a block is fetched again.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use jumpjack_image::cache;
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, Result, TransactionBehavior};

const FOLDER: &str = "finder";
const FILE: &str = "blocks-1.sqlite";
const BUSY_PATIENCE: Duration = Duration::from_secs(1);
const SET_UP: &str = "
    PRAGMA synchronous = OFF;
    PRAGMA temp_store = MEMORY;
    PRAGMA journal_mode = WAL;
    PRAGMA wal_autocheckpoint = 256;
    PRAGMA journal_size_limit = 0;
    CREATE TABLE IF NOT EXISTS entries (entry INTEGER PRIMARY KEY);
    CREATE TABLE IF NOT EXISTS blocks (
        hash INTEGER, entry INTEGER, position INTEGER, PRIMARY KEY (hash, entry)
    ) WITHOUT ROWID;";

pub struct Finder {
    folder: PathBuf,
    /// With its hold on the folder. A boot that lacks no block never opens it.
    open: Option<(Connection, File)>,
    /// Then it knows of no block. SQLite is not to read a hostile file in a process that is not confined.
    pub is_off: bool,
}

impl Finder {
    pub fn in_folder(cache: &Path) -> Self {
        let folder = cache.join(FOLDER);
        Self {
            folder,
            open: None,
            is_off: false,
        }
    }

    /// Keeps it from being pruned, until the result is dropped.
    pub fn hold(&self) -> Option<File> {
        cache::hold(&self.folder).ok()
    }

    /// Entries, and positions in them.
    pub fn places(&mut self, hash: i64) -> Vec<(i64, u32)> {
        self.with(|database| {
            let mut query = database
                .prepare_cached("SELECT entry, position FROM blocks WHERE hash = ? LIMIT 64")?;
            query.query_map([hash], |row| row.try_into())?.collect()
        })
    }

    /// `rows` are hashes and their positions in `entry`.
    pub fn add(&mut self, entry: i64, rows: &[(i64, u32)]) {
        if rows.is_empty() {
            return;
        }
        self.with(|database| {
            let transaction = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            transaction
                .prepare_cached("INSERT OR IGNORE INTO entries VALUES (?)")?
                .execute([entry])?;
            let mut insert = transaction.prepare_cached(
                "INSERT INTO blocks VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET position = ?3",
            )?;
            rows.iter()
                .try_for_each(|it| insert.execute((it.0, entry, it.1)).map(drop))?;
            drop(insert);
            transaction.commit()
        });
    }

    pub fn forget_all_but(&mut self, exists: impl Fn(i64) -> bool) {
        self.with(|database| {
            let mut query = database.prepare_cached("SELECT entry FROM entries LIMIT 65536")?;
            let entries: Vec<i64> = query.query_map([], |row| row.get(0))?.collect::<Result<_>>()?;
            let gone: Vec<_> = entries.into_iter().filter(|&it| !exists(it)).map(|it| it.to_string()).collect();
            match gone.join(",") {
                list if list.is_empty() => Ok(()),
                list => database.execute_batch(&format!(
                    "DELETE FROM blocks WHERE entry IN ({list}); DELETE FROM entries WHERE entry IN ({list});"
                )),
            }
        });
    }

    /// A database that is damaged is replaced by an empty one.
    fn with<T: Default>(&mut self, work: impl Fn(&mut Connection) -> Result<T>) -> T {
        if self.is_off {
            return T::default();
        }
        let attempt = |this: &mut Self| match &mut this.open {
            Some((database, _)) => work(database),
            None => work(&mut this.open.insert(this.connect()?).0),
        };
        let is_passing = |code| {
            use ErrorCode::{DatabaseBusy, DiskFull, FileLockingProtocolFailed, SystemIoFailure};
            matches!(
                code,
                DatabaseBusy | DiskFull | FileLockingProtocolFailed | SystemIoFailure
            )
        };
        match attempt(self) {
            Err(error) if !error.sqlite_error_code().is_some_and(is_passing) => {
                self.open = None;
                let _ = fs::remove_dir_all(&self.folder).or_else(|_| fs::remove_file(&self.folder));
                attempt(self).unwrap_or_default()
            }
            result => result.unwrap_or_default(),
        }
    }

    fn connect(&self) -> Result<(Connection, File)> {
        let path = self.folder.join(FILE);
        let make = || {
            let _ = fs::create_dir(&self.folder);
            if !self.folder.symlink_metadata()?.is_dir() {
                return Err(std::io::ErrorKind::NotADirectory.into());
            }
            // SQLite gives its other files this one's mode. Closing it drops this process's locks on it.
            if !path.exists() {
                super::create(&path)?;
            }
            cache::hold(&self.folder)
        };
        let hold = make().map_err(|_| rusqlite::Error::InvalidPath(path.clone()))?;
        let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NOFOLLOW;
        let database = Connection::open_with_flags(&path, flags)?;
        database.busy_timeout(BUSY_PATIENCE)?;
        // These could make a query of ours run another's code.
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        database.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_VIEW, false)?;
        database.execute_batch(SET_UP)?;
        Ok((database, hold))
    }
}

//! The SQLite file of one server's events. docs/events.md has the format.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, SystemTime};

use jumpjack_error::{Error, Result};
use rusqlite::{Connection, OpenFlags};

pub const FILE: &str = "events.sqlite";
const FORMAT: u32 = 1;

/// With one user, the log needs no shared memory, which the emulated host's shared folder lacks.
const SETTINGS: &str = "
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA journal_size_limit = 8388608;
    PRAGMA synchronous = FULL;";
const SCHEMA: &str = "
    BEGIN;
    CREATE TABLE functions (name TEXT PRIMARY KEY, address TEXT NOT NULL, image TEXT NOT NULL, settings TEXT NOT NULL);
    CREATE TABLE events (
        request TEXT PRIMARY KEY,
        function TEXT NOT NULL,
        accepted INTEGER NOT NULL,
        due INTEGER,
        attempts INTEGER NOT NULL,
        error TEXT,
        headers TEXT NOT NULL,
        event BLOB NOT NULL
    );
    CREATE INDEX by_state ON events (function, due, accepted);
    PRAGMA user_version = 1;
    COMMIT;";

pub fn failed(error: rusqlite::Error) -> Error {
    Error::new(error)
}

pub fn open(folder: &Path) -> Result<Connection> {
    open_file(&folder.join(FILE), SCHEMA)
}

/// An empty file is given the `schema`.
pub fn open_file(path: &Path, schema: &str) -> Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let database = Connection::open_with_flags(path, flags).map_err(failed)?;
    database.execute_batch(SETTINGS).map_err(failed)?;
    let format = database.pragma_query_value(None, "user_version", |row| row.get::<_, u32>(0));
    match format.map_err(failed)? {
        0 => database.execute_batch(schema).map_err(failed)?,
        FORMAT => {}
        later => {
            let cause = format!("it has format {later}, and this release reads format {FORMAT}");
            return Err(Error::new(cause).help("serve it with the release that wrote it"));
        }
    }
    Ok(database)
}

pub fn make_private_folder(folder: &Path) -> std::io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

/// Makes a private folder with an empty file, whose names survive a loss of power. The result is its lock.
pub fn make(folder: &Path) -> Result<File> {
    make_private_folder(folder)?;
    let lock = File::open(folder)?;
    // It fails only where the server holds it already.
    let _ = lock.try_lock();
    let mut options = File::options();
    (options.write(true).create_new(true).mode(0o600)).open(folder.join(FILE))?;
    sync_folders(folder).map(|()| lock)
}

/// With the folders above it, which may be new.
pub fn sync_folders(folder: &Path) -> Result<()> {
    let mut folders = folder.ancestors().flat_map(File::open).take(5);
    Ok(folders.try_for_each(|it| it.sync_all())?)
}

/// Times are stored as microseconds since 1970.
pub fn micros(time: SystemTime) -> i64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    (since.unwrap_or_default().as_micros().try_into()).unwrap_or(i64::MAX)
}

pub fn time(micros: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(micros.try_into().unwrap_or(0))
}

//! Each server keeps its events in a folder of its own, and takes over those that earlier ones left.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use rusqlite::Connection;

use super::Identity;
use super::database::{self, FILE, failed};

/// A function is the same if it has the same name and address. At another address, it also needs
/// the same image and settings: it may be another tenant's, or a test of the real one.
const OURS: &str = "function IN (
    SELECT name FROM main.functions AS ours JOIN earlier.functions AS theirs USING (name)
    WHERE ours.address = theirs.address OR (ours.image, ours.settings) = (theirs.image, theirs.settings))";

/// It is locked for as long as this lives.
pub struct EventFolder {
    path: PathBuf,
    /// One for each earlier folder whose events no server is running.
    pub warnings: Vec<Error>,
    _lock: File,
}

impl EventFolder {
    /// Makes one in `parent`, for a server of `functions`.
    pub fn claim(parent: &Path, functions: &[Identity]) -> Result<Self> {
        (Self::try_claim(parent, functions))
            .context(|| format!("cannot keep events in {parent:?}"))
            .help("point XDG_STATE_HOME at a local folder that you can write to, and that has room")
    }

    fn try_claim(parent: &Path, functions: &[Identity]) -> Result<Self> {
        database::make_private_folder(parent)?;
        let parent = parent.canonicalize()?;
        // Servers take turns, so that none mistakes another's new folder for one that is left over.
        let turn = File::open(&parent)?;
        turn.lock()?;
        let earlier: Vec<_> = fs::read_dir(&parent)?.collect::<Result<_, _>>()?;
        let path = parent.join(uuid::Uuid::new_v4().to_string());
        let _lock = database::make(&path)?;
        let ours = database::open(&path)?;
        ours.execute_batch("BEGIN").map_err(failed)?;
        (functions.iter().try_for_each(|it| it.insert(&ours))).map_err(failed)?;
        ours.execute_batch("COMMIT").map_err(failed)?;
        let warning = |folder: PathBuf| {
            let result = take_over(&ours, &folder);
            result.context(|| format!("the events in {folder:?}")).err()
        };
        let folders = earlier.iter().map(fs::DirEntry::path);
        let warnings = (folders.filter(|it| it.join(FILE).exists())).filter_map(warning);
        Ok(Self {
            warnings: warnings.collect(),
            path,
            _lock,
        })
    }

    /// Absolute, and free of links.
    pub fn path(&self) -> &Path {
        &self.path
    }
}

fn take_over(ours: &Connection, folder: &Path) -> Result<()> {
    let lock = File::open(folder)?;
    if lock.try_lock().is_err() {
        return Ok(());
    }
    // This checks its format.
    drop(database::open(folder)?);
    let path = folder.join(FILE);
    (ours.execute(
        "ATTACH CAST(? AS TEXT) AS earlier",
        [path.as_os_str().as_encoded_bytes()],
    ))
    .map_err(failed)?;
    // Two commits, so that a kill between them doubles events and loses none.
    let moved = ours.execute_batch(&format!(
        "INSERT OR IGNORE INTO main.events SELECT * FROM earlier.events WHERE {OURS};
         DELETE FROM earlier.events WHERE {OURS};"
    ));
    let rest = "SELECT group_concat(DISTINCT function) FROM earlier.events";
    let rest = moved.and_then(|()| ours.query_row(rest, (), |row| row.get::<_, Option<String>>(0)));
    ours.execute_batch("DETACH earlier").map_err(failed)?;
    match rest.map_err(failed)? {
        Some(names) => Err(
            Error::new(format!("they wait for a server of {names}")).help(
                "serve that at its former address or with its former image and settings, or remove the folder",
            ),
        ),
        None => Ok(fs::remove_dir_all(folder)?),
    }
}

//! The folder in which deployed functions last: `NAME.json` for each, and their zips. Replicated functions keep their states there too.

use std::collections::HashSet;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_error::{Context, Error, Result};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, percent_encode};
use serde::{Deserialize, Serialize};

use super::record::Record;
use crate::events::database::sync_folders;
use crate::events::make_private_folder;
use crate::replicas::journal;

const FORMAT: u32 = 1;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'/').add(b'%');

#[derive(Serialize, Deserialize)]
struct Stored<R> {
    format: u32,
    #[serde(flatten)]
    record: R,
}

/// It is locked for as long as this lives.
pub struct FunctionStore {
    path: PathBuf,
    _lock: File,
}

impl FunctionStore {
    /// The name of the store of a server whose settings give none.
    pub fn name_for(config: &Path) -> Result<String> {
        let config = std::path::absolute(config)?;
        // The file may be a link to each new version of itself.
        let folder = config.with_file_name("").canonicalize()?;
        let path = folder.join(config.file_name().unwrap_or_default());
        Ok(percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string())
    }

    pub fn claim(path: &Path) -> Result<Self> {
        (make_private_folder(path).context(|| format!("cannot make {path:?}"))).help(
            "point XDG_STATE_HOME at a folder that you can write to, or set a shorter store",
        )?;
        let _lock = File::open(path)?;
        _lock.try_lock().map_err(|_| {
            Error::new(format!("another server has the functions in {path:?}"))
                .help("stop it, or give this one a store = \"NAME\" of its own")
        })?;
        let path = path.canonicalize()?;
        Ok(Self { path, _lock })
    }

    /// Absolute, and free of links.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// One for each store beside this one whose config file has been moved or removed.
    pub fn orphans(&self) -> Vec<Error> {
        let warning = |store| {
            Error::new(format!(
                "the config file of the functions in {store:?} is gone"
            ))
            .help(format!(
                "to serve them here, move its files into {:?} and start again",
                self.path
            ))
        };
        orphans(&self.path)
            .filter(|it| has_functions(it))
            .map(warning)
            .collect()
    }
}

impl Drop for FunctionStore {
    fn drop(&mut self) {
        // Only if it is empty.
        let _ = fs::remove_dir(&self.path);
    }
}

fn orphans(store: &Path) -> impl Iterator<Item = PathBuf> {
    let is_orphan = |store: &PathBuf| {
        let name = percent_decode(store.file_name().unwrap_or_default().as_bytes());
        let config = PathBuf::from(std::ffi::OsStr::from_bytes(&name.collect::<Vec<_>>()));
        config.is_absolute() && !config.exists()
    };
    files(&store.with_file_name(""))
        .unwrap_or_default()
        .into_iter()
        .filter(is_orphan)
}

/// A replicated function must not begin again from nothing because its config file has been moved.
pub fn check_for_stray_state(store: &Path, function: &str) -> Result<()> {
    let stray = orphans(store)
        .map(|it| journal::path_in(&it, function))
        .find(|it| it.exists());
    match stray.filter(|_| !journal::path_in(store, function).exists()) {
        Some(stray) => Err(Error::new(format!("it has no state here, and {stray:?} is that of a config file which is gone"))
            .help(format!("move that file, and any that ends in -wal, into {store:?} to go on with it, or elsewhere to begin anew"))),
        None => Ok(()),
    }
}

fn files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|it| Ok(it?.path())).collect()
}

fn has_extension(path: &Path, extension: &str) -> bool {
    path.extension().is_some_and(|it| it == extension)
}

pub fn has_functions(store: &Path) -> bool {
    files(store).is_ok_and(|files| files.iter().any(|it| has_extension(it, "json")))
}

pub fn read_all(store: &Path) -> Result<Vec<Record>> {
    let files = files(store).context(|| format!("cannot read {store:?}"))?;
    let records = files.iter().filter(|it| has_extension(it, "json"));
    (records.map(|it| read(it).context(|| format!("cannot read the function in {it:?}")))).collect()
}

fn read(path: &Path) -> Result<Record> {
    const RESTORE: &str = "restore the file, or remove it and deploy the function again";
    #[derive(Deserialize)]
    struct Any {}
    let bytes = fs::read(path)?;
    let damaged = |error| Error::new(error).help(RESTORE);
    let Stored::<Any> { format, .. } = serde_json::from_slice(&bytes).map_err(damaged)?;
    if format != FORMAT {
        let cause = format!("it has format {format}, and this release reads format {FORMAT}");
        return Err(Error::new(cause).help("serve it with the release that wrote it"));
    }
    let record: Record = serde_json::from_slice(&bytes).map_err(damaged)?;
    let is_named = crate::plan::is_name(&record.name) && path.ends_with(file_of(&record.name));
    if !is_named || record.zips().any(|it| it.contains('/')) {
        return Err(Error::new("its name or its zip's has been changed").help(RESTORE));
    }
    Ok(record)
}

fn file_of(name: &str) -> String {
    format!("{name}.json")
}

/// Returns once it is on the disk, and with it the names of its zips.
pub fn write(store: &Path, record: &Record) -> Result<()> {
    let format = FORMAT;
    let text = serde_json::to_vec_pretty(&Stored { format, record }).map_err(Error::new)?;
    sync_folders(store)?;
    write_atomically(&store.join(file_of(&record.name)), &text, PRIVATE)?;
    sync_folders(store)
}

pub fn remove(store: &Path, name: &str) -> Result<()> {
    match fs::remove_file(store.join(file_of(name))) {
        Err(error) if error.kind() != std::io::ErrorKind::NotFound => Err(error.into()),
        _ => sync_folders(store),
    }
}

/// Whether a record beside `zip` names it, or cannot be read.
pub fn may_be_named(zip: &Path) -> bool {
    let names = |record: &Record| record.zips().any(|it| zip.ends_with(it));
    read_all(&zip.with_file_name("")).map_or(true, |all| all.iter().any(names))
}

/// What is left stays until the next [`sweep`].
pub fn remove_zips<'a>(store: &Path, zips: impl Iterator<Item = &'a str>) {
    zips.for_each(|it| drop(fs::remove_file(store.join(it))));
}

/// Removes the zips of changes that a kill has cut short.
pub fn sweep(store: &Path, records: &[Record]) {
    let zips = records.iter().flat_map(Record::zips);
    let used: HashSet<_> = zips.map(|it| store.join(it)).collect();
    let all = files(store).unwrap_or_default().into_iter();
    let unused = all.filter(|it| has_extension(it, "zip") && !used.contains(it));
    unused.for_each(|it| drop(fs::remove_file(it)));
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("format-1.json");

    fn store_with(text: &str) -> tempfile::TempDir {
        let store = tempfile::tempdir().unwrap();
        fs::write(store.path().join("hello.json"), text).unwrap();
        store
    }

    #[test]
    fn format_1_opens_whole_and_a_sweep_keeps_its_zips() {
        let store = store_with(FORMAT_1);
        let records = read_all(store.path()).unwrap();
        write(store.path(), &records[0]).unwrap();
        let written = fs::read_to_string(store.path().join("hello.json")).unwrap();
        assert_eq!(written, FORMAT_1.trim_end());

        let zips = ["current.zip", "failed.zip", "stray.zip"].map(|it| store.path().join(it));
        zips.iter().for_each(|it| fs::write(it, "").unwrap());
        sweep(store.path(), &records);
        assert_eq!(zips.map(|it| it.exists()), [true, true, false]);
    }

    #[test]
    fn a_later_or_damaged_record_is_refused() {
        for (old, new, words) in [
            ("\"format\": 1", "\"format\": 2", "it has format 2"),
            ("\"hello\"", "\"other\"", "has been changed"),
            ("failed.zip", "../failed.zip", "has been changed"),
            ("\"current\"", "\"torn", "restore the file"),
        ] {
            let store = store_with(&FORMAT_1.replace(old, new));
            let error = read_all(store.path()).err().unwrap().in_one_line();
            assert!(
                error.contains(words) && error.contains("hello.json"),
                "{error}"
            );
        }
    }
}

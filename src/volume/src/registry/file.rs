//! The registry of one machine. A change overwrites the older of two pages, so it costs one sync, and
//! a power cut leaves the other whole.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Mutex;

use jumpjack_base::lock;
use jumpjack_base::output::PRIVATE;
use jumpjack_error::{Context, Result};

use super::Change;
use crate::ballots::Record;
use crate::cipher::Signer;
use crate::format::PAGE;
use crate::medium::Medium;

pub struct RegistryFile {
    /// The file's lock does not keep this process's threads apart.
    medium: Mutex<Medium>,
    signer: Signer,
}

impl RegistryFile {
    pub fn open(path: &Path, signer: Signer) -> Result<Self> {
        let mut options = File::options();
        let file = options
            .read(true)
            .write(true)
            .create(true)
            .mode(PRIVATE)
            .open(path);
        let medium = Medium(file.context(|| format!("cannot open {path:?}"))?).into();
        Ok(Self { medium, signer })
    }

    pub fn read(&self) -> Result<Option<Record>> {
        self.locked(|_, newest| Ok(newest.map(|it| it.1)))
    }

    pub fn replace(&self, change: &mut Change) -> Result<Record> {
        self.locked(|medium, newest| {
            let (revision, old) = newest.unzip();
            let record = change(old.as_ref())?;
            if Some(&record) != old.as_ref() {
                let revision = revision.map_or(0, |it| it + 1);
                let mut bytes = self.signer.sign(&(revision, &record));
                assert!(bytes.len() <= PAGE, "its lists have limits");
                bytes.resize(PAGE, 0);
                let written = medium.write(&bytes, revision % 2 * PAGE as u64);
                (written.map_err(|it| it.1).and_then(|()| medium.sync()))
                    .context(|| "cannot write to its registry")
                    .help("check the disk of XDG_STATE_HOME, and make room there")?;
            }
            Ok(record)
        })
    }

    fn locked<T>(
        &self,
        work: impl FnOnce(&Medium, Option<(u64, Record)>) -> Result<T>,
    ) -> Result<T> {
        let medium = lock(&self.medium);
        medium.0.lock()?;
        let mut bytes = [0; 2 * PAGE];
        // A page that cannot be read may be the newer, so the other does not stand in for it.
        let read = medium.0.metadata().and_then(|status| {
            let length = usize::try_from(status.len()).map_or(2 * PAGE, |it| it.min(2 * PAGE));
            medium.0.read_exact_at(&mut bytes[..length], 0)
        });
        let records = bytes
            .chunks(PAGE)
            .filter_map(|it| self.signer.verify::<(u64, Record)>(it));
        let result = read.map(|()| work(&medium, records.max_by_key(|it| it.0)));
        medium.0.unlock()?;
        result?
    }
}

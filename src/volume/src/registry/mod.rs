//! The registry: one trusted record for each volume, in a private file or in etcd.

mod etcd;
mod file;

use std::path::Path;

pub use etcd::EtcdAccess;
use jumpjack_error::{Context, Error, ErrorKind, Result};

use crate::ballots::{Fenced, Record};
use crate::cipher::Signer;
use crate::key::Key;

pub enum Registry {
    File(file::RegistryFile),
    Etcd(etcd::Etcd),
}

/// Gives the record to store in place of the one that is there, if any.
type Change<'a> = dyn FnMut(Option<&Record>) -> Result<Record> + 'a;

impl Registry {
    /// `home` is the volume's private folder.
    pub fn open(home: &Path, key: &Key, access: &EtcdAccess) -> Result<Self> {
        let signer = Signer::new(key, "record");
        Ok(match key.registry.is_empty() {
            true => Self::File(file::RegistryFile::open(&home.join("registry"), signer)?),
            false => Self::Etcd(etcd::Etcd::new(key, access, signer)?),
        })
    }

    pub fn find(&self) -> Result<Option<Record>> {
        match self {
            Self::File(file) => file.read(),
            Self::Etcd(etcd) => etcd.read().map(|it| it.0),
        }
        .context(|| "cannot read its registry")
    }

    pub fn read(&self) -> Result<Record> {
        self.find()?.ok_or_else(missing)
    }

    /// Atomic. `change` may be called again, if another's change came first. After an error of the kind
    /// `Unavailable`, it may have been stored or not.
    pub fn replace(&self, change: &mut Change) -> Result<Record> {
        match self {
            Self::File(file) => file.replace(change),
            Self::Etcd(etcd) => etcd.replace(change),
        }
    }

    /// As [`Registry::replace`], for a record that must exist.
    pub fn update(&self, mut change: impl FnMut(&mut Record) -> Result<()>) -> Result<Record> {
        self.replace(&mut |old| {
            let mut record = old.cloned().ok_or_else(missing)?;
            change(&mut record).map(|()| record)
        })
    }
}

fn missing() -> Error {
    Error::new("its registry has no record of it, so its latest state cannot be proved")
        .with_kind(ErrorKind::NotFound)
        .help(
            "check that this is its registry; if the record is lost, see `jumpjack volume recover`",
        )
}

impl From<Fenced> for Error {
    fn from(Fenced: Fenced) -> Self {
        Self::new("it has been fenced: another primary has taken it over")
            .with_kind(ErrorKind::Busy)
            .help("use one primary at a time; `jumpjack volume status` names the new one")
    }
}

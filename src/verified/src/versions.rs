//! Version floors: the last manifest that this user accepted, for each key and name.
//!
//! They go by no URL, so a mirror cannot take an image back either.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_error::{Context, Error, ErrorKind, Result};
use sha2::{Digest, Sha256};

use crate::{Address, PublicKey, Signed, Store, invalid};

/// The version to use.
pub struct Latest {
    /// Its manifest.
    pub signed: Signed,
    /// Says so if the store could not be asked, and this is the last one accepted.
    pub warning: Option<Error>,
}

/// Asks the store for its manifest, and checks that against the keys and the floors.
pub fn latest(store: &Store, trusted: &[PublicKey]) -> Result<Latest> {
    let address = store.address();
    // Before the store is asked: another process may accept a later version meanwhile.
    let floors = trusted.iter().map(|key| Floor::of(key, address)?.read());
    let floors: Vec<_> = floors
        .filter_map(Result::transpose)
        .collect::<Result<_>>()?;
    let last = floors.into_iter().max_by_key(|it| it.manifest.version);
    let (signed, warning) = match (store.manifest(), last) {
        // Another store's image of that name may be quite another image.
        (Err(error), Some(signed))
            if error.kind() == ErrorKind::Unavailable
                && Floor::of(&signed.signer, address)?.source().exists() =>
        {
            let version = signed.manifest.version;
            let using = format!("using version {version} of {address}, the last one accepted");
            (signed, Some(error.context(using)))
        }
        (file, last) => {
            let signed = Signed::check(&file?, address.name(), trusted)?;
            last.iter()
                .try_for_each(|last| check_order(last, &signed))?;
            (signed, None)
        }
    };
    Ok(Latest { signed, warning })
}

impl Latest {
    /// Raises the floor to it. `address` is where it was found.
    pub fn accept(&self, address: &Address) -> Result<()> {
        let floor = Floor::of(&self.signed.signer, address)?;
        match floor.source().exists() && floor.has(&self.signed) {
            true => Ok(()),
            false => floor.raise(&self.signed),
        }
    }
}

fn check_order(last: &Signed, offered: &Signed) -> Result<()> {
    let (floor, version) = (last.manifest.version, offered.manifest.version);
    if version > floor || last.manifest == offered.manifest {
        return Ok(());
    }
    let cause = match version == floor {
        true => format!(
            "the store offers another version {version} than the one that was accepted here"
        ),
        false => format!(
            "the store offers version {version}, and version {floor} has been accepted here"
        ),
    };
    Err(invalid(cause).help(format!(
        "bring the store up to date, or publish what should run with --as-version {}",
        floor.saturating_add(1)
    )))
}

struct Floor<'a> {
    folder: PathBuf,
    key: PublicKey,
    address: &'a Address,
}

impl<'a> Floor<'a> {
    fn of(key: &PublicKey, address: &'a Address) -> Result<Self> {
        let folder = jumpjack_base::state_folder()?
            .join("verified")
            .join(hex::encode(key.0));
        Ok(Self {
            folder,
            key: *key,
            address,
        })
    }

    fn path(&self) -> PathBuf {
        self.folder.join(self.address.name())
    }

    /// An empty file that exists if this address has ever given a version under this key.
    fn source(&self) -> PathBuf {
        let hash = hex::encode(Sha256::digest(self.address.to_string()));
        self.folder.join(format!(".from-{hash}"))
    }

    fn has(&self, signed: &Signed) -> bool {
        fs::read(self.path()).is_ok_and(|it| it == signed.text.as_bytes())
    }

    fn read(&self) -> Result<Option<Signed>> {
        let path = self.path();
        let read = match fs::read(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file
                .map_err(Error::from)
                .and_then(|it| Signed::check(&it, self.address.name(), &[self.key])),
        };
        read.map(Some).map_err(|error| {
            invalid(format!("cannot read the version floor {path:?}: {error}"))
                .help("restore it, or remove it to accept any version once")
        })
    }

    fn raise(&self, signed: &Signed) -> Result<()> {
        let raise = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&self.folder)?;
            let lock = File::open(&self.folder)?;
            lock.lock()?;
            if self
                .read()?
                .is_none_or(|it| it.manifest.version < signed.manifest.version)
            {
                write_atomically(&self.path(), signed.text.as_bytes(), PRIVATE)
                    .map_err(|error| Error::new(&error).with_kind(error.kind()))?;
            }
            File::create(self.source())?;
            // The folders up to the state's own may be new too.
            let sync = |folder: &Path| File::open(folder)?.sync_all();
            Ok::<_, Error>(self.folder.ancestors().take(3).try_for_each(sync)?)
        };
        (raise().context(|| "cannot record its version, which keeps older ones out"))
            .help("point XDG_STATE_HOME at a folder that you can write to, and that has room")
    }
}

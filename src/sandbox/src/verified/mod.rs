//! Booting from a verified image: its manifest, its kernel, and the confined process that reads its disk.

mod confinement;
mod kernel;
pub mod process;
mod reader;

use std::fs::File;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
pub use jumpjack_verified::Address;
use jumpjack_verified::{Latest, Manifest, Part, PublicKey, Store, Volume, latest};
pub use kernel::{SealedKernel, kernel_to_publish};
pub use reader::Reader;
use serde::{Deserialize, Serialize};

use crate::terminal::warn;

/// A version whose manifest has been checked.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct VerifiedImage {
    /// Where it is.
    pub address: Address,
    /// What its publisher says of it.
    pub manifest: Manifest,
    signer: PublicKey,
}

impl VerifiedImage {
    /// The latest version of `named` that one of the keys in the files `trusted` has signed. If the store
    /// cannot be reached, it is the last one accepted, with a warning.
    pub fn open(named: &Path, trusted: &[PathBuf]) -> Result<Self> {
        let (image, warning) = Self::ask(named, trusted)?;
        warning.iter().for_each(warn);
        Ok(image)
    }

    /// As [`VerifiedImage::open`], but the warning is the caller's to show.
    pub fn ask(named: &Path, trusted: &[PathBuf]) -> Result<(Self, Option<Error>)> {
        Self::find(named, trusted, Latest::accept)
    }

    /// As [`VerifiedImage::open`], but the floor stays, so the version that this host has can still boot.
    pub fn inspect(named: &Path, trusted: &[PathBuf]) -> Result<Self> {
        let (image, warning) = Self::find(named, trusted, |_, _| Ok(()))?;
        warning.iter().for_each(warn);
        Ok(image)
    }

    fn find(
        named: &Path,
        trusted: &[PathBuf],
        accept: fn(&Latest, &Address) -> Result<()>,
    ) -> Result<(Self, Option<Error>)> {
        // Without its text, which may hold a login.
        let address = Address::parse(named).context(|| "cannot use the verified image")?;
        let find = || {
            let found = latest(&Store::at(address.clone()), &PublicKey::read_all(trusted)?)?;
            accept(&found, &address).map(|()| found)
        };
        let Latest { signed, warning } = find().context(|| format!("cannot use {address}"))?;
        let image = Self {
            address,
            manifest: signed.manifest,
            signer: signed.signer,
        };
        Ok((image, warning))
    }

    /// Whether its key is in one of the files `trusted`.
    pub fn is_signed_by(&self, trusted: &[PathBuf]) -> bool {
        PublicKey::read_all(trusted).is_ok_and(|keys| keys.contains(&self.signer))
    }

    /// Confines this thread and its later ones as a reader is, and then gives them the volumes.
    pub fn confine(&self) -> Result<impl Fn(Part, Option<File>) -> Result<Volume>> {
        let rights = confinement::confine(&self.address, |it| warn(&it))?;
        Ok(move |part, local| {
            let _kept = &rights;
            self.open_volume(part, local)
        })
    }

    /// For a process that is not confined. It looks for no block in other images.
    pub(crate) fn volume(&self, part: Part) -> Result<Volume> {
        self.open_volume(part, None).map(Volume::without_finder)
    }

    fn open_volume(&self, part: Part, local: Option<File>) -> Result<Volume> {
        let address = self.address.to_string();
        let warn = move |error: &Error| warn(&error.clone().context(&address));
        Volume::open(&self.address, &self.manifest, part, local, warn)
    }
}

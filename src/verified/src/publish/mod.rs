//! Adding a version to a store. Its files are whole and in place before the manifest names them.

mod free_blocks;
mod packing;
mod recording;

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use jumpjack_base::output::{PUBLIC, write_atomically};
use jumpjack_base::{InputFile, TempFolder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::{Arranged, Placement, Progress, arrange};
pub use recording::Recorder;
use sha2::{Digest, Sha256};

use crate::address::check_name;
use crate::manifest::{self, FORMAT};
use crate::tree::{BLOCK, Shape};
use crate::{Address, Manifest, Part, SecretKey, Signed, invalid, start_up};

const PLACEMENT: &str = "placement";
/// Enough for the most files that an image may have.
const MAX_PLACEMENT_MIB: u64 = 2048;
const MAKE_ROOM: &str =
    "give --to a folder that you can write to, with room for three times the image";

/// What to publish.
pub struct Publication<'a> {
    /// Anything that `run` takes as a root, but a verified image.
    pub image: &'a Path,
    /// Its name in the store.
    pub name: &'a str,
    /// What signs it.
    pub key: SecretKey,
    /// The store's folder.
    pub store: &'a Path,
    /// By default, one more than the store's latest.
    pub version: Option<u64>,
    /// The image of the store whose files' places it keeps. By default, its own latest version.
    pub base: Option<&'a str>,
    /// What it boots with.
    pub kernel: Option<SignedKernel>,
    /// Without one, it has no start-up set.
    pub recorder: Option<Recorder<'a>>,
}

/// A kernel to publish.
pub struct SignedKernel {
    /// The prepared file.
    pub file: PathBuf,
    /// For [`Manifest::kernel_facts`].
    pub facts: serde_json::Value,
}

/// What the store has now.
pub struct Published {
    /// How to name it on this host.
    pub address: Address,
    /// Its latest version.
    pub manifest: Manifest,
    /// False if the store had all of this already.
    pub is_new: bool,
}

/// Publishers of one name take turns.
pub fn publish(publication: &Publication) -> Result<Published> {
    let Publication {
        image, name, store, ..
    } = *publication;
    publication
        .base
        .into_iter()
        .chain([name])
        .try_for_each(check_name)?;
    if Address::is_meant(image) {
        return Err(invalid("it is published already").help("copy its folder from store to store"));
    }
    let folder = store.join(name);
    let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
    let lock = lock
        .context(|| format!("cannot make {folder:?}"))
        .help(MAKE_ROOM)?;
    lock.lock()?;
    let added =
        TempFolder::under(&folder, "").and_then(|work| publication.add_version(&folder, &work));
    // A first version that has failed leaves no folder.
    let (manifest, is_new) = added
        .inspect_err(|_| drop(fs::remove_dir(&folder)))
        .help(MAKE_ROOM)?;
    lock.sync_all()?;
    let address = Address::in_folder(store, name)?;
    Ok(Published {
        address,
        manifest,
        is_new,
    })
}

impl Publication<'_> {
    fn add_version(&self, folder: &Path, work: &TempFolder) -> Result<(Manifest, bool)> {
        let last = self.latest_of(self.name).ok();
        let version = self.next_version(folder, last.as_ref())?;
        let placement = match (self.base, &last) {
            (Some(base), _) => (self.latest_of(base).and_then(|it| self.placement_of(&it)))
                .context(|| format!("cannot use {base:?} as the base"))
                .help("name an image of this store that the same key has signed")?,
            // Without it, readers only fetch more of the tree.
            (None, last) => last
                .as_ref()
                .and_then(|it| self.placement_of(it).ok())
                .unwrap_or_default(),
        };
        let files = work.path().join("version");
        fs::create_dir(&files)?;
        let mut manifest = self.write_files(placement, last.as_ref(), work.path(), &files)?;
        if let Some(last) = last.filter(|_| self.version.is_none()) {
            manifest.version = last.version;
            if manifest == last && has_all(&folder.join(last.version.to_string()), &files)? {
                return Ok((last, false));
            }
        }
        manifest.version = version;
        let text = manifest.sign(&self.key)?.text;
        write_atomically(&files.join(manifest::FILE), text.as_bytes(), PUBLIC)?;
        File::open(&files)?.sync_all()?;
        fs::rename(files, folder.join(version.to_string()))?;
        File::open(folder)?.sync_all()?;
        write_atomically(&folder.join(manifest::FILE), text.as_bytes(), PUBLIC)?;
        Ok((manifest, true))
    }

    /// Gives all of the manifest but its version.
    fn write_files(
        &self,
        placement: Placement,
        last: Option<&Manifest>,
        work: &Path,
        files: &Path,
    ) -> Result<Manifest> {
        let disk = work.join("disk");
        let Arranged {
            settings,
            placement,
        } = arrange(self.image, placement, &disk)
            .context(|| format!("cannot use {:?}", self.image))?;
        let placement = match placement {
            Some(placement) => {
                let bytes = postcard::to_stdvec(&placement).map_err(Error::new)?;
                write_atomically(&files.join(PLACEMENT), &bytes, PUBLIC)?;
                Some(digest(&bytes))
            }
            None => free_blocks::erase(&disk).map(|()| None)?,
        };
        let padded = File::options().write(true).open(&disk)?;
        padded.set_len(padded.metadata()?.len().next_multiple_of(BLOCK as u64))?;
        let progress = Progress::shown(self.name);
        let pack =
            |part, file: &Path| packing::pack(part, &InputFile::open(file)?, files, &progress);
        let mut manifest = Manifest {
            format: FORMAT,
            name: self.name.into(),
            version: 0,
            disk: pack(Part::Disk, &disk)?,
            kernel: self
                .kernel
                .as_ref()
                .map(|it| pack(Part::Kernel, &it.file))
                .transpose()?,
            kernel_facts: self.kernel.as_ref().map(|it| it.facts.clone()),
            settings,
            placement,
            recorded: self
                .recorder
                .as_ref()
                .map(|it| digest(it.description.as_bytes())),
            start_up: Vec::new(),
        };
        drop(progress);
        let Some(recorder) = &self.recorder else {
            return Ok(manifest);
        };
        let (disk, shape) = (InputFile::open(disk)?, Shape::of(manifest.disk.size));
        let boot_of =
            |it: &Manifest| (it.disk, it.kernel, it.settings.clone(), it.recorded.clone());
        let blocks = match last.filter(|last| boot_of(last) == boot_of(&manifest)) {
            Some(last) => start_up::decode(&last.start_up, &shape)?,
            None => recorder.record(&disk, &manifest.settings)?,
        };
        manifest.start_up = start_up::encode(&blocks);
        packing::pack_start_up(blocks, &disk, files).map(|()| manifest)
    }

    /// The store is not believed here either.
    fn latest_of(&self, name: &str) -> Result<Manifest> {
        let file = InputFile::open(self.store.join(name).join(manifest::FILE))?;
        Ok(Signed::check(&file.bytes(manifest::MAX_MIB)?, name, &[self.key.public()])?.manifest)
    }

    fn placement_of(&self, manifest: &Manifest) -> Result<Placement> {
        let expected = (manifest.placement.as_ref())
            .ok_or_else(|| invalid("it was published from an ext4 file"))?;
        let folder = self
            .store
            .join(&manifest.name)
            .join(manifest.version.to_string());
        let bytes = InputFile::open(folder.join(PLACEMENT))?.bytes(MAX_PLACEMENT_MIB)?;
        let placement = (digest(&bytes) == *expected).then(|| postcard::from_bytes(&bytes).ok());
        placement
            .flatten()
            .ok_or_else(|| invalid("its placement is damaged"))
    }

    /// The folders count too: another key may have signed the latest, or its publisher was killed.
    fn next_version(&self, folder: &Path, last: Option<&Manifest>) -> Result<u64> {
        let numbers =
            fs::read_dir(folder)?.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
        let highest: u64 = numbers.chain(last.map(|it| it.version)).max().unwrap_or(0);
        match self.version.unwrap_or(highest.saturating_add(1)) {
            version if version > highest => Ok(version),
            _ => Err(invalid(format!("the store has version {highest} already"))
                .help("give --as-version a higher number")),
        }
    }
}

fn digest(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// Whether `version` has each file of `made`, unchanged. If not, publishing again mends the store.
fn has_all(version: &Path, made: &Path) -> Result<bool> {
    let next = |file: &File| {
        let mut chunk = Vec::new();
        file.take(1 << 20).read_to_end(&mut chunk).map(|_| chunk)
    };
    for entry in fs::read_dir(made)?.collect::<io::Result<Vec<_>>>()? {
        let Ok(stored) = InputFile::open(version.join(entry.file_name())) else {
            return Ok(false);
        };
        let ours = File::open(entry.path())?;
        loop {
            match next(&ours)? {
                chunk if chunk != next(stored.as_file())? => return Ok(false),
                chunk if chunk.is_empty() => break,
                _ => {}
            }
        }
    }
    Ok(true)
}

//! Preparing any kernel for the monitor, and keeping the result in the cache.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_base::InputFile;
use jumpjack_base::output::{PUBLIC, write_atomically};
use jumpjack_error::{Error, Result};
use jumpjack_image::cache::{self, PREPARED};
use jumpjack_rando::prepare::{Facts, OPTIONS, Options, prepare};
use jumpjack_rando::{ErrorKind, Format, Kernel, Mode};
use serde::{Deserialize, Serialize};

use crate::terminal::warn;

/// What a kernel has built in, which takes long to find out.
#[derive(Serialize, Deserialize)]
pub struct KernelFacts {
    /// As `uname -r` gives it.
    pub release: Option<String>,
    /// Names such as `CONFIG_VIRTIO_BLK`.
    pub built_in: BTreeSet<String>,
}

impl KernelFacts {
    pub fn read(kernel: &Path) -> Result<Self> {
        let Facts {
            release, built_in, ..
        } = Facts::read(kernel)?;
        let built_in = built_in.iter().map(|option| option.name.into()).collect();
        Ok(Self { release, built_in })
    }
}

fn is_prepared(file: InputFile) -> Result<bool> {
    Ok(Format::read(&file)? == Format::Elf && Kernel::read(file, None, Mode::None)?.is_prepared())
}

/// The bytes of a prepared kernel, from anything that [`get`] takes.
pub fn prepare_afresh(path: &Path) -> Result<Vec<u8>> {
    match !path.is_dir() && is_prepared(InputFile::open(path)?)? {
        true => Ok(fs::read(path)?),
        false => Ok(prepare(path, &Options::default())?),
    }
}

/// Takes a prepared kernel, a bzImage, a vmlinux or a build folder. The path that it returns is that
/// of a prepared kernel, unless the kernel has no relocation table; the monitor then says so.
pub fn get(path: &Path) -> Result<(PathBuf, KernelFacts)> {
    let (kind, file) = match path.is_dir() {
        true => ("folder", InputFile::open(path.join("vmlinux"))?),
        false => ("file", InputFile::open(path)?),
    };
    // Any change to a file changes its ctime, so nothing need be read to recognize it.
    let status = file.path().metadata()?;
    let identity = format!("{}-{}-{}", status.dev(), status.ino(), status.size());
    let changed = format!("{}.{}", status.ctime(), status.ctime_nsec());
    let version = env!("CARGO_PKG_VERSION");
    let base = PREPARED.path(&format!("{kind}-{identity}-{changed}-{version}"))?;
    // If this fails, so does the write that needs it, and that says why.
    let _ = fs::create_dir_all(base.with_file_name(""));

    let ready = match !path.is_dir() && is_prepared(file)? {
        true => path.to_owned(),
        false => prepared(path, base.with_added_extension("kernel"))?,
    };
    // A list that was made when fewer options were looked for would deny the newer ones.
    let cached = base.with_added_extension(format!("facts-{}.json", OPTIONS.len()));
    facts(&ready, &cached).map(|facts| (ready, facts))
}

fn prepared(original: &Path, cached: PathBuf) -> Result<PathBuf> {
    if !cache::hold_until_exit(&cached) {
        match prepare(original, &Options::default()) {
            Err(error) if matches!(error.kind(), ErrorKind::NoTable) && !original.is_dir() => {
                return Ok(original.to_owned());
            }
            bytes => write_atomically(&cached, &bytes?, PUBLIC)?,
        }
        cache::hold_until_exit(&cached);
        PREPARED.keep_in_bounds().unwrap_or_else(|it| warn(&it));
    }
    Ok(cached)
}

fn facts(kernel: &Path, cached: &Path) -> Result<KernelFacts> {
    if let Ok(facts) = serde_json::from_slice(&fs::read(cached).unwrap_or_default()) {
        return Ok(facts);
    }
    let facts = KernelFacts::read(kernel)?;
    // With a read-only cache, each run just looks again.
    if write_atomically(
        cached,
        &serde_json::to_vec(&facts).map_err(Error::new)?,
        PUBLIC,
    )
    .is_ok()
    {
        PREPARED.keep_in_bounds().unwrap_or_else(|it| warn(&it));
    }
    Ok(facts)
}

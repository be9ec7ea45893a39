//! Preparing any kernel for the monitor, and keeping the result in the cache.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_base::InputFile;
use jumpjack_base::output::{PUBLIC, write_atomically};
use jumpjack_error::Result;
use jumpjack_image::cache::{self, PREPARED};
use jumpjack_rando::prepare::{Facts, OPTIONS, Options, prepare};
use jumpjack_rando::{ErrorKind, Format, Kernel, Mode};

use crate::terminal::warn;

/// A kernel to hand to the monitor.
pub struct PreparedKernel {
    /// Prepared, unless the kernel has no relocation table; the monitor then says so.
    pub path: PathBuf,
    /// As `uname -r` gives it.
    pub release: Option<String>,
    /// Names such as `CONFIG_VIRTIO_BLK`.
    pub built_in: Vec<&'static str>,
}

/// Takes a prepared kernel, a bzImage, a vmlinux or a build folder.
pub fn get(path: &Path) -> Result<PreparedKernel> {
    let file = InputFile::open(if path.is_dir() {
        path.join("vmlinux")
    } else {
        path.to_owned()
    })?;
    // Any change to a file changes its ctime, so nothing need be read to recognize it.
    let status = file.path().metadata()?;
    let (kind, version) = (
        if path.is_dir() { "folder" } else { "file" },
        env!("CARGO_PKG_VERSION"),
    );
    let name = format!(
        "{kind}-{}-{}-{}-{}.{}-{version}",
        status.dev(),
        status.ino(),
        status.size(),
        status.ctime(),
        status.ctime_nsec()
    );
    let base = PREPARED.path(&name)?;
    // If this fails, so does the write that needs it, and that says why.
    let _ = fs::create_dir_all(base.with_file_name(""));
    let entry = |extension: &str| base.with_added_extension(extension);

    let is_prepared = !path.is_dir()
        && Format::read(&file)? == Format::Elf
        && Kernel::read(file, None, Mode::None)?.is_prepared();
    let ready = if is_prepared {
        path.to_owned()
    } else {
        prepared(path, entry("kernel"))?
    };
    // A list that was made when fewer options were looked for would deny the newer ones.
    let facts = facts(&ready, &entry(&format!("facts-{}", OPTIONS.len())))?;
    let mut lines = facts.lines();
    let release = lines
        .next()
        .filter(|release| !release.is_empty())
        .map(str::to_owned);
    let built_in = lines
        .filter_map(|line| {
            OPTIONS
                .iter()
                .map(|option| option.name)
                .find(|&name| name == line)
        })
        .collect();
    Ok(PreparedKernel {
        path: ready,
        release,
        built_in,
    })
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

/// The release, and then a built-in option on each line.
fn facts(kernel: &Path, cached: &Path) -> Result<String> {
    if let Ok(text) = fs::read_to_string(cached) {
        return Ok(text);
    }
    let facts = Facts::read(kernel)?;
    let lines = [facts.release.as_deref().unwrap_or_default()]
        .into_iter()
        .chain(facts.built_in.iter().map(|option| option.name));
    let text: String = lines.flat_map(|line| [line, "\n"]).collect();
    // With a read-only cache, each run just looks again.
    if write_atomically(cached, text.as_bytes(), PUBLIC).is_ok() {
        PREPARED.keep_in_bounds().unwrap_or_else(|it| warn(&it));
    }
    Ok(text)
}

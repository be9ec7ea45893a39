//! Turns what `--rootfs` names into an ext4 image.

use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use jumpjack_error::{Context, Error, Result};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

use crate::child::output_of;
use crate::places;
use crate::scratch::Scratch;

const BLOCK: u64 = 4096;
const EXT_MAGIC_OFFSET: u64 = 1080;
const EXT_MAGIC: [u8; 2] = [0x53, 0xef];
/// An image of a folder's earlier state stays this long, for a run that is about to open it.
const KEEP_OUTDATED: Duration = Duration::from_secs(600);
/// Any image stays this long after its last use; its folder may be gone.
const KEEP_UNUSED: Duration = Duration::from_secs(30 * 24 * 3600);

/// The absolute path of an image with the content of `source`, which is an image or a folder.
pub fn image_for(source: &Path) -> Result<PathBuf> {
    let help = "give --rootfs a folder or an ext4 image";
    let source = source.canonicalize().help(help)?;
    let kind = source.metadata()?.file_type();
    if kind.is_dir() {
        return cached_image(&source);
    }
    // Opening a FIFO would wait for a writer.
    if !(kind.is_file() || kind.is_block_device()) || !is_ext(&File::open(&source)?) {
        return Err(Error::new("it holds no ext4 file system").help(help));
    }
    Ok(source)
}

fn is_ext(image: &File) -> bool {
    let mut magic = [0; 2];
    image.read_exact_at(&mut magic, EXT_MAGIC_OFFSET).is_ok() && magic == EXT_MAGIC
}

fn cached_image(folder: &Path) -> Result<PathBuf> {
    let cache = places::cache_folder("folder-images")?;
    if cache.starts_with(folder) {
        return Err(
            Error::new(format!("its image would be made inside it, in {cache:?}"))
                .help("point XDG_CACHE_HOME at a folder outside it"),
        );
    }
    let survey = Survey::of(folder)?;
    let family = short_hex(&Sha256::digest(folder.as_os_str().as_bytes()));
    let image = cache.join(format!("{family}-{}.ext4", survey.key));
    match File::open(&image) {
        // The time only guides pruning.
        Ok(file) => drop(file.set_modified(SystemTime::now())),
        Err(_) => {
            prune(&cache, &family);
            build(folder, &survey, &cache, &image)?;
        }
    }
    Ok(image)
}

/// What one walk through a folder tells.
struct Survey {
    /// Changes when anything in the folder does.
    key: String,
    entries: u64,
    blocks: u64,
}

impl Survey {
    fn of(folder: &Path) -> Result<Self> {
        let (mut hash, mut entries, mut blocks) = (Sha256::new(), 0, 0);
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let entry = entry.map_err(Error::new)?;
            let file = entry.metadata().map_err(Error::new)?;
            // The change time covers the content, mode, owner and attributes, and cannot be set back.
            let state = (
                file.ino(),
                file.len(),
                file.mode(),
                file.ctime(),
                file.ctime_nsec(),
            );
            hash.update(format!("{:?} {state:?}\n", entry.path()));
            entries += 1;
            // One more block for its share of the folder, its attributes and its extent tree.
            blocks += file.len().div_ceil(BLOCK) + 1;
        }
        Ok(Self {
            key: short_hex(&hash.finalize()),
            entries,
            blocks,
        })
    }
}

fn short_hex(hash: &[u8]) -> String {
    super::hex(&hash[..12])
}

/// Two runs may do this at once. Each renames a whole image into place, and they are alike.
fn build(folder: &Path, survey: &Survey, cache: &Path, image: &Path) -> Result<()> {
    let scratch = Scratch::under(cache)?;
    let draft = scratch.path().join("image");
    let inodes = survey.entries + survey.entries / 8 + 1024;
    // Room to spare is free, since the file is sparse.
    let blocks = survey.blocks + survey.blocks / 8 + inodes / 8 + 4096;
    let file = File::create_new(&draft)?;
    // The folder may hold files that others are not to read.
    file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    file.set_len(blocks * BLOCK)?;
    output_of(
        Command::new(places::mke2fs()?)
            .args([
                "-q",
                "-t",
                "ext4",
                "-m",
                "0",
                "-O",
                "^has_journal,^resize_inode",
            ])
            .args(["-b", &BLOCK.to_string(), "-N", &inodes.to_string(), "-d"])
            .args([folder, &draft]),
    )
    .help(
        "every file in the folder must be readable by you, and the cache must have room for them",
    )?;
    file.sync_all()?;
    Ok(fs::rename(draft, image)?)
}

/// Only frees space, so whatever fails is left for next time.
fn prune(cache: &Path, family: &str) {
    for entry in fs::read_dir(cache).into_iter().flatten().flatten() {
        let is_outdated = entry.file_name().as_bytes().starts_with(family.as_bytes());
        let limit = if is_outdated {
            KEEP_OUTDATED
        } else {
            KEEP_UNUSED
        };
        let idle = entry
            .metadata()
            .and_then(|it| it.modified())
            .ok()
            .and_then(|it| it.elapsed().ok());
        if idle.is_some_and(|idle| idle > limit) {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_key_follows_an_edit_that_keeps_size_and_time() {
        let folder = tempfile::tempdir().unwrap();
        let (path, key) = (folder.path().join("file"), || {
            Survey::of(folder.path()).unwrap().key
        });
        let write = |text| {
            fs::write(&path, text).unwrap();
            File::open(&path)
                .unwrap()
                .set_modified(SystemTime::UNIX_EPOCH)
                .unwrap();
        };
        write("one");
        let before = key();
        assert_eq!(key(), before);
        // File times move in ticks of the kernel's clock.
        std::thread::sleep(Duration::from_millis(20));
        write("two");
        assert_ne!(key(), before);
    }

    #[test]
    fn pruning_spares_what_a_run_may_still_want() {
        let cache = tempfile::tempdir().unwrap();
        let images = [
            ("ours-fresh", Duration::ZERO, true),
            ("ours-old", KEEP_OUTDATED * 2, false),
            ("other-old", KEEP_OUTDATED * 2, true),
            ("other-forgotten", KEEP_UNUSED * 2, false),
        ];
        for (name, idle, _) in images {
            let file = File::create(cache.path().join(name)).unwrap();
            file.set_modified(SystemTime::now() - idle).unwrap();
        }
        prune(cache.path(), "ours");
        for (name, _, stays) in images {
            assert_eq!(cache.path().join(name).exists(), stays, "{name}");
        }
    }
}

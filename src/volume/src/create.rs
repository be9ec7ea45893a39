//! Making a volume, and giving it its first contents.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::PathBuf;
use std::process::Command;

use jumpjack_base::MIB;
use jumpjack_base::sparse::data_ranges;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::ballots::Record;
use crate::cipher::random;
use crate::copy::{Access, Copy};
use crate::home::{Home, check_backups};
use crate::key::Key;
use crate::{Address, EtcdAccess, Name, Primary, Volume};

/// Pieces of this size that are all zeros take no room.
const PIECE: usize = 64 << 10;

/// What a new volume holds.
pub enum Contents {
    /// An empty ext4 file system.
    Ext4,
    /// Zeros.
    Raw,
    /// What a raw disk image does, and then zeros.
    Image(PathBuf),
}

/// A volume to make.
pub struct Plan {
    /// Its name.
    pub name: Name,
    /// In bytes.
    pub size: u64,
    /// What it holds.
    pub contents: Contents,
    /// The folder for this host's copy.
    pub data: PathBuf,
    /// They are filled by the first primary.
    pub backups: Vec<Address>,
    /// The URLs of etcd, or none.
    pub registry: Vec<String>,
    /// This host's way into etcd.
    pub etcd: EtcdAccess,
}

impl Home {
    /// If it fails, there is no such volume.
    pub fn create(&self, plan: &Plan) -> Result<Volume> {
        let create = || {
            let key = Key::generate(&plan.name.0, plan.size, plan.registry.clone())?;
            check_backups(&key, &plan.backups)?;
            let copy = Copy::path_in(&plan.data, &key);
            (self.add(key, &plan.data, &plan.etcd, |volume| fill(volume, plan)))
                .inspect_err(|_| drop(fs::remove_file(copy)))
        };
        create().context(|| format!("cannot create volume \"{}\"", plan.name))
    }
}

fn fill(volume: &Volume, plan: &Plan) -> Result<()> {
    let registry = volume.registry()?;
    let image = match &plan.contents {
        Contents::Ext4 => Some(make_ext4(plan).context(|| "cannot make its file system")?),
        Contents::Raw => None,
        Contents::Image(path) => {
            Some(open_image(path, plan.size).context(|| format!("cannot use {path:?}"))?)
        }
    };
    volume
        .open_copy(Access::Create)
        .help("give a folder that you can write to")?;
    let mut record = Record::default();
    record.base.version = random();
    registry.replace(&mut |_| Ok(record.clone()))?;
    let primary = Primary::start_without_threads(volume, drop)?;
    let mut piece = vec![0; PIECE];
    if let Some((file, length)) = image {
        for range in data_ranges(&file, length)? {
            for offset in range.clone().step_by(PIECE) {
                let piece = &mut piece
                    [..usize::try_from(range.end - offset).map_or(PIECE, |it| it.min(PIECE))];
                file.read_exact_at(piece, offset)
                    .context(|| "cannot read the image")?;
                if piece.iter().any(|&it| it != 0) {
                    primary.write_at(piece, offset, None)?;
                }
            }
        }
    }
    primary.stop()?;
    volume.change_backups(&plan.backups, &[]).map(drop)
}

fn open_image(path: &PathBuf, size: u64) -> Result<(File, u64)> {
    // Before opening it, since a FIFO would wait for a writer.
    let kind = path.metadata().help("name a raw disk image")?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(
            Error::new("it is neither a file nor a block device").help("name a raw disk image")
        );
    }
    let mut file = File::open(path)?;
    match file.seek(SeekFrom::End(0))? {
        length if length <= size => Ok((file, length)),
        length => Err(Error::new("it is larger than the volume")
            .with_kind(ErrorKind::Invalid)
            .help(format!("give --size {}M or more", length.div_ceil(MIB)))),
    }
}

/// In sparse memory. mke2fs sees that holes are zeros, and writes only what is not.
fn make_ext4(plan: &Plan) -> Result<(File, u64)> {
    // Below this, mke2fs leaves the journal out, and a crash would damage the file system.
    if plan.size < 8 * MIB {
        return Err(
            Error::new("its journal needs a volume of 8M").help("give a larger --size, or --raw")
        );
    }
    let file = File::from(memfd_create("ext4", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
    file.set_len(plan.size)?;
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(if path.is_empty() {
        "/usr/sbin:/sbin"
    } else {
        ":/usr/sbin:/sbin"
    });
    let output = Command::new("mkfs.ext4")
        .args([
            "-q",
            "-F",
            "-b",
            "4096",
            "-E",
            "lazy_itable_init=1,lazy_journal_init=1",
            "/proc/self/fd/0",
        ])
        .env("PATH", path)
        .stdin(file.try_clone()?)
        .output()
        .context(|| "cannot run mkfs.ext4")
        .help("install e2fsprogs, or give --raw")?;
    match output.status.success() {
        true => Ok((file, plan.size)),
        false => Err(Error::new(String::from_utf8_lossy(&output.stderr).trim())
            .help("give --raw, and make one in a guest")),
    }
}

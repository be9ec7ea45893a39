//! `jumpjack image attach`, `pull` and `verify`.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use jumpjack_base::output::PRIVATE;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_image::Progress;
use jumpjack_image::cache::VERIFIED;
use jumpjack_machine::FileLock;
use jumpjack_sandbox::terminal::say;
use jumpjack_sandbox::verified::{Reader, VerifiedImage};
use jumpjack_sandbox::{await_stop, drives};
use jumpjack_verified::{Damage, Part};
use rustix::fs::{Mode, OFlags};

use crate::output::print;

#[derive(clap::Args)]
pub struct Named {
    /// The image; URL is the store's, with http, https or file
    #[arg(value_name = "verified:URL/NAME")]
    image: PathBuf,
    /// The public key of its publisher; may be repeated
    #[arg(long, value_name = "KEY.pub", required = true)]
    trust: Vec<PathBuf>,
}

impl Named {
    pub fn attach(&self, socket: &Path, local: Option<&Path>) -> Result<()> {
        let image = VerifiedImage::open(&self.image, &self.trust)?;
        let (copy, _lock) = local.map(|it| open_local(it, &image)).transpose()?.unzip();
        await_stop(|| {
            let reader = Reader::start(&image, socket, PRIVATE, copy)?;
            let (address, manifest) = (&image.address, &image.manifest);
            say(format_args!(
                "jumpjack: version {} of {address} is on {socket:?}",
                manifest.version
            ));
            Ok(reader)
        })
    }

    pub fn pull(&self, local: Option<&Path>) -> Result<()> {
        let image = VerifiedImage::open(&self.image, &self.trust)?;
        let (mut copy, _lock) = local.map(|it| open_local(it, &image)).transpose()?.unzip();
        let open = image.confine()?;
        let (address, progress) = (&image.address, Progress::shown(&image.address.to_string()));
        // All stay open, so that one is not pruned for the other.
        let (mut volumes, mut replaced) = (Vec::new(), 0);
        for part in image.manifest.parts() {
            let is_cached = copy.is_none();
            let volume = volumes.push_mut(open(part, copy.take())?);
            progress.begin(format!("pulling the {}", part.name()), Some(volume.size()));
            let pull = || {
                is_cached
                    .then(|| volume.check_room(VERIFIED.bound()?))
                    .transpose()?;
                volume.repair(|bytes| progress.advance(bytes))
            };
            replaced += pull().context(|| format!("cannot pull {address}"))?;
        }
        drop(progress);
        print(&format!(
            "pulled version {} of {address}; blocks replaced: {replaced}\n",
            image.manifest.version
        ))
    }

    pub fn verify(&self, local: Option<&Path>, is_cached_only: bool) -> Result<()> {
        let image = VerifiedImage::inspect(&self.image, &self.trust)?;
        let mut copy = local.map(open_to_read).transpose()?;
        let open = image.confine()?;
        print(&format!(
            "version {} of {}\n",
            image.manifest.version, image.address
        ))?;
        let mut way_out = None;
        for part in image
            .manifest
            .parts()
            .filter(|&it| it == Part::Disk || local.is_none())
        {
            let (name, volume) = (part.name(), open(part, copy.take())?);
            let mut places = vec![if local.is_some() {
                "local copy"
            } else {
                "cache"
            }];
            places.extend((local.is_none() && !is_cached_only).then_some("store"));
            for place in places {
                let progress = Progress::shown(&image.address.to_string());
                progress.begin(
                    format!("checking the {name} in the {place}"),
                    Some(volume.size()),
                );
                let (found, help) = match place {
                    "store" => (
                        volume.check_store(|it| progress.advance(it)),
                        "publish it again",
                    ),
                    _ => (
                        volume.check_copy(|it| progress.advance(it)),
                        "`jumpjack image pull` repairs it",
                    ),
                };
                drop(progress);
                let Damage {
                    blocks,
                    absent,
                    wrong,
                } = found.context(|| format!("cannot check the {place}"))?;
                let absent = if absent > 0 {
                    format!(", {absent} not fetched")
                } else {
                    String::new()
                };
                print(&format!(
                    "{name} in the {place}: {wrong} of {blocks} blocks damaged{absent}\n"
                ))?;
                way_out = (wrong > 0).then_some(help).or(way_out);
            }
        }
        way_out.map_or(Ok(()), |help| {
            Err(Error::new("it is damaged")
                .with_kind(ErrorKind::Invalid)
                .help(help))
        })
    }
}

/// Before opening it, since a FIFO would wait for a writer.
fn check_kind(path: &Path) -> Result<()> {
    match path.metadata().map(|it| it.file_type()) {
        Ok(kind) if !kind.is_file() && !kind.is_block_device() => {
            Err(Error::new("it is neither a file nor a block device"))
        }
        _ => Ok(()),
    }
}

fn about(path: &Path) -> String {
    format!("cannot use {path:?} as the local copy")
}

/// It takes no lock, so that a repair can be watched.
fn open_to_read(path: &Path) -> Result<File> {
    (check_kind(path).and_then(|()| Ok(File::open(path)?)))
        .context(|| about(path))
        .help("check its path")
}

/// The lock keeps two versions from repairing one file against each other.
fn open_local(path: &Path, image: &VerifiedImage) -> Result<(File, FileLock)> {
    let open = || {
        check_kind(path)?;
        // For a device, `O_EXCL` refuses one that is mounted.
        let flags = match path.metadata().is_ok_and(|it| !it.is_file()) {
            true => OFlags::EXCL,
            false => OFlags::CREATE,
        };
        let flags = flags | OFlags::RDWR | OFlags::CLOEXEC;
        let opened = rustix::fs::open(path, flags, Mode::from_raw_mode(PRIVATE));
        let mut file = File::from(opened.map_err(io::Error::from)?);
        let (has, needs) = (file.seek(SeekFrom::End(0))?, image.manifest.disk_size());
        if !file.metadata()?.is_file() && has < needs {
            return Err(
                Error::new(format!("it has {has} bytes, and the image has {needs}"))
                    .help("use a larger device"),
            );
        }
        let lock = drives::lock(file.try_clone()?, false).map_err(|error| {
            (Error::new(&error).with_kind(error.kind()))
                .help("stop what uses it, or give each its own copy")
        })?;
        Ok((file, lock))
    };
    open()
        .context(|| about(path))
        .help("name a file that you can write to, or a device that is not mounted")
}

//! The options for the root, and what a run holds of it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_image::{Image, Pull, Settings};
use jumpjack_sandbox::emulated::Offers;
use jumpjack_sandbox::folders::RootDisk;
use jumpjack_sandbox::terminal::warn;
use jumpjack_sandbox::verified::{Address, Reader, VerifiedImage};
use jumpjack_sandbox::{RootWatch, places};

/// The socket of a root's NBD server, in the monitor's folder.
pub const SOCKET: &str = "root";

#[derive(clap::Args)]
pub struct RootOptions {
    /// A folder, a tar, a container image, docker://REGISTRY/NAME:TAG, verified:URL/NAME or an ext4 file; it is never changed [default: the BusyBox root]
    #[arg(long, value_name = "FOLDER|IMAGE")]
    rootfs: Option<PathBuf>,
    /// The public key of a verified: image's publisher; may be repeated
    #[arg(long, value_name = "KEY.pub")]
    trust: Vec<PathBuf>,
    /// When to ask the registry for a docker:// image
    #[arg(long, value_name = "WHEN", default_value = "missing")]
    pull: PullOption,
    /// For `image publish`: the socket of its NBD server, and the image's settings as JSON
    #[arg(long, hide = true, num_args = 2, conflicts_with = "rootfs")]
    recorded_root: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum PullOption {
    /// If the cache lacks it
    Missing,
    /// Each time, for what its tag names now
    Always,
    /// Fail if the cache lacks it
    Never,
}

pub enum Root {
    File(Image, RootWatch),
    Verified(Box<VerifiedImage>, Arc<Reader>),
    Recorded(Arc<PathBuf>, Settings),
}

impl RootOptions {
    /// A root that an NBD server gives, if it is one. It can then be reached at [`SOCKET`] in `folder`.
    pub fn served(&self, folder: &TempFolder) -> Result<Option<Root>> {
        let socket = folder.path().join(SOCKET);
        if let [server, settings] = &self.recorded_root[..] {
            std::os::unix::fs::symlink(server, &socket)?;
            let settings =
                serde_json::from_slice(settings.as_encoded_bytes()).map_err(Error::new)?;
            return Ok(Some(Root::Recorded(socket.into(), settings)));
        }
        let Some(named) = self.rootfs.as_deref().filter(|it| Address::is_meant(it)) else {
            return match self.trust.is_empty() {
                true => Ok(None),
                false => Err(Error::new("--trust is given, but the root is no verified image, so nothing would be checked")
                    .help("give --rootfs verified:URL/NAME, or leave --trust out")),
            };
        };
        let image = VerifiedImage::open(named, &self.trust)?;
        let reader = Reader::start(&image, &socket, 0o600, None)?;
        Ok(Some(Root::Verified(image.into(), reader.into())))
    }

    /// Any other root, which may have to be pulled and converted.
    pub fn file(&self) -> Result<Root> {
        let named = (self.rootfs.clone()).map_or_else(|| places::GUEST_ROOT.find(), Ok)?;
        let pull = match self.pull {
            PullOption::Missing => Pull::Missing,
            PullOption::Always => Pull::Always,
            PullOption::Never => Pull::Never,
        };
        let image =
            Image::pulled(&named, pull).context(|| format!("cannot use {named:?} as the root"))?;
        image.warning.iter().for_each(warn);
        RootWatch::begin(&image.disk).map(|watch| Root::File(image, watch))
    }
}

impl Root {
    /// Its file, or its server's socket.
    pub fn path(&self) -> &Path {
        match self {
            Self::File(image, _) => &image.disk,
            Self::Verified(_, reader) => reader.socket(),
            Self::Recorded(socket, _) => socket,
        }
    }

    pub fn is_served(&self) -> bool {
        !matches!(self, Self::File(..))
    }

    pub fn settings(&self) -> &Settings {
        match self {
            Self::File(image, _) => &image.settings,
            Self::Verified(image, _) => &image.manifest.settings,
            Self::Recorded(_, settings) => settings,
        }
    }

    pub fn disk(&self) -> RootDisk<'_> {
        match self {
            Self::Verified(image, _) => RootDisk::Verified(image),
            _ => RootDisk::File(self.path()),
        }
    }

    /// Lets the emulated host reach its server.
    pub fn offer(&self, offers: &Offers) {
        match self {
            Self::File(..) => {}
            Self::Verified(_, reader) => offers.add(self.path(), reader),
            Self::Recorded(socket, _) => offers.add(socket, socket),
        }
    }

    /// Fails if a file was written to meanwhile.
    pub fn end(self) -> Result<()> {
        match self {
            Self::File(_, watch) => watch.end(),
            _ => Ok(()),
        }
    }
}

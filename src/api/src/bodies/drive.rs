//! An entry of `drives`.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_machine::{CacheMode, Drive, IoRing, Root, Storage};
use serde::{Deserialize, Serialize};

use super::{Body, LimiterBody};

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a drive object")]
pub struct DriveBody {
    pub drive_id: String,
    pub partuuid: Option<String>,
    pub is_root_device: bool,
    pub cache_type: Option<CacheType>,
    pub is_read_only: Option<bool>,
    pub path_on_host: Option<PathBuf>,
    pub rate_limiter: Option<LimiterBody>,
    pub io_engine: Option<IoEngine>,
    pub socket: Option<PathBuf>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum CacheType {
    Unsafe,
    Writeback,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub enum IoEngine {
    Sync,
    Async,
}

impl Body for DriveBody {}

impl DriveBody {
    /// Fills in the defaults, too. `storage` is the drive's, if that is open already.
    pub(crate) fn open(
        &mut self,
        storage: Option<Storage>,
        new_ring: impl FnOnce() -> Result<IoRing>,
    ) -> Result<Drive> {
        let storage = storage.map_or_else(|| self.open_storage(), Ok)?;
        let mut drive = Drive::new(&self.drive_id, storage);
        if self.socket.is_none() {
            self.is_read_only.get_or_insert(false);
            // An NBD server has many requests at a time in any case.
            let has_ring = *self.io_engine.get_or_insert(IoEngine::Sync) == IoEngine::Async
                && !self.is_remote();
            drive.ring = has_ring.then(new_ring).transpose()?;
        }
        drive.cache = match self.cache_type.get_or_insert(CacheType::Writeback) {
            CacheType::Unsafe => CacheMode::Unsafe,
            CacheType::Writeback => CacheMode::Writeback,
        };
        drive.is_shared = self.shared == Some(true);
        drive.limit = LimiterBody::limit(self.rate_limiter);
        if self.is_root_device {
            let partition = self
                .partuuid
                .as_deref()
                .filter(|uuid| !uuid.is_empty())
                .map(Root::partition);
            drive.root = Some(
                partition
                    .transpose()
                    .context(|| "partuuid")?
                    .unwrap_or_else(Root::whole_drive),
            );
        }
        Ok(drive)
    }

    fn open_storage(&self) -> Result<Storage> {
        self.check_fields()?;
        match (&self.socket, &self.path_on_host) {
            (Some(socket), _) => Storage::connect(socket),
            (_, Some(path)) => Storage::open(path, self.reads_only()),
            _ => {
                Err(Error::new("it has no path_on_host").help("give the path of a raw disk image"))
            }
        }
    }

    /// A back end decides all of these itself, so a value here would promise what nothing enforces.
    fn check_fields(&self) -> Result<()> {
        let given = [
            ("path_on_host", self.path_on_host.is_some()),
            ("is_read_only", self.is_read_only.is_some()),
            ("rate_limiter", self.rate_limiter.is_some()),
            ("io_engine", self.io_engine.is_some()),
            ("shared", self.shared.is_some()),
        ];
        match given
            .iter()
            .find(|(_, is_given)| *is_given && self.socket.is_some())
        {
            Some((field, _)) => Err(Error::new(format!(
                "it has both a vhost-user socket and {field}"
            ))
            .help(format!("take {field} out, and set that in the back end"))),
            None => Ok(()),
        }
    }

    fn reads_only(&self) -> bool {
        self.is_read_only == Some(true)
    }

    fn is_remote(&self) -> bool {
        self.path_on_host.as_deref().is_some_and(Storage::is_remote)
    }

    pub(crate) fn has_same_export(&self, other: &Self) -> bool {
        (self.is_remote() || self.socket.is_some() && other.check_fields().is_ok())
            && self.socket == other.socket
            && self.path_on_host == other.path_on_host
            && self.reads_only() == other.reads_only()
    }

    /// For a running guest. Its threads are confined by then, and only an NBD drive's own may connect.
    pub(crate) fn open_replacement(&self, path: &Path) -> Result<Storage> {
        if self.is_remote() || Storage::is_remote(path) {
            return Err(Error::new("a drive cannot be changed to or from an NBD export after the boot")
                .with_kind(ErrorKind::Unsupported)
                .help("give the export before the boot; to move it, start its server again on the same socket"));
        }
        Storage::open(path, self.reads_only())
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a drive object")]
pub(crate) struct DrivePatch {
    pub drive_id: String,
    pub path_on_host: Option<PathBuf>,
    pub rate_limiter: Option<LimiterBody>,
}

impl Body for DrivePatch {}

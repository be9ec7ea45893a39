//! An entry of `drives`.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_machine::{CacheMode, Drive, Root, Storage};
use serde::{Deserialize, Serialize};

use super::{Body, LimiterBody};
use crate::refuse_if;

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
    pub socket: Option<String>,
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
    pub(crate) fn open(&mut self, storage: Option<Storage>) -> Result<Drive> {
        refuse_if(self.socket.is_some(), "a vhost-user socket")?;
        let engine = self.io_engine.get_or_insert(IoEngine::Sync);
        refuse_if(
            *engine == IoEngine::Async,
            "\"io_engine\": \"Async\" (io_uring)",
        )?;
        self.is_read_only.get_or_insert(false);
        let path = self.path_on_host.as_ref().ok_or_else(|| {
            Error::new("it has no path_on_host").help("give the path of a raw disk image")
        })?;
        let mut drive = Drive::new(
            &self.drive_id,
            storage.map_or_else(|| Storage::open(path, self.reads_only()), Ok)?,
        );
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

    fn reads_only(&self) -> bool {
        self.is_read_only == Some(true)
    }

    fn is_remote(&self) -> bool {
        self.path_on_host.as_deref().is_some_and(Storage::is_remote)
    }

    pub(crate) fn has_same_export(&self, other: &Self) -> bool {
        self.is_remote()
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

//! An entry of `drives`.

use std::path::PathBuf;

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{CacheMode, Drive, FileBackend, Root};
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::refuse_if;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a drive object")]
pub(crate) struct DriveBody {
    pub drive_id: String,
    is_root_device: bool,
    path_on_host: Option<PathBuf>,
    is_read_only: Option<bool>,
    partuuid: Option<String>,
    cache_type: Option<CacheType>,
    io_engine: Option<IoEngine>,
    rate_limiter: Option<IgnoredAny>,
    socket: Option<IgnoredAny>,
}

#[derive(Deserialize)]
enum CacheType {
    Unsafe,
    Writeback,
}

#[derive(Deserialize, PartialEq)]
enum IoEngine {
    Sync,
    Async,
}

impl DriveBody {
    pub fn open(self) -> Result<Drive> {
        refuse_if(self.socket.is_some(), "a vhost-user socket")?;
        refuse_if(self.rate_limiter.is_some(), "rate_limiter")?;
        refuse_if(
            self.io_engine == Some(IoEngine::Async),
            "\"io_engine\": \"Async\"",
        )?;
        let path = self.path_on_host.ok_or_else(|| {
            Error::new("it has no path_on_host").help("give the path of a raw disk image")
        })?;
        let mut drive = Drive::new(
            self.drive_id,
            FileBackend::open(&path, self.is_read_only.unwrap_or(false))?,
        );
        drive.cache = match self.cache_type {
            None | Some(CacheType::Unsafe) => CacheMode::Unsafe,
            Some(CacheType::Writeback) => CacheMode::Writeback,
        };
        if self.is_root_device {
            let partition = self
                .partuuid
                .filter(|uuid| !uuid.is_empty())
                .map(|uuid| Root::partition(&uuid));
            drive.root = Some(
                partition
                    .transpose()
                    .context(|| "partuuid")?
                    .unwrap_or_else(Root::whole_drive),
            );
        }
        Ok(drive)
    }
}

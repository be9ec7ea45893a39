//! Pausing, `snapshot/create` and `snapshot/load`.

use std::path::PathBuf;

use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_machine::{MemorySource, SnapshotKind};
use serde::{Deserialize, Serialize};

use super::Body;
use super::machine_config::HugePagesName;
use crate::description::Description;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with state")]
pub struct StateBody {
    pub state: VmState,
}

#[derive(Serialize, Deserialize)]
pub enum VmState {
    Paused,
    Resumed,
}

impl Body for StateBody {}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a snapshot object")]
pub struct CreateSnapshotBody {
    pub snapshot_type: Option<SnapshotType>,
    pub snapshot_path: PathBuf,
    pub mem_file_path: PathBuf,
    pub version: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum SnapshotType {
    Full,
    Diff,
}

impl Body for CreateSnapshotBody {}

impl CreateSnapshotBody {
    pub(crate) fn kind(&self) -> Result<SnapshotKind> {
        let names_a_release = self
            .version
            .as_ref()
            .is_some_and(|version| !version.is_empty());
        if names_a_release {
            return Err(Error::new("a snapshot's version, which asks for the format of a Firecracker release, is not supported")
                .with_kind(ErrorKind::Unsupported)
                .help("take version out; snapshots are in jumpjack's own format"));
        }
        Ok(match self.snapshot_type {
            None | Some(SnapshotType::Full) => SnapshotKind::Full,
            Some(SnapshotType::Diff) => SnapshotKind::Diff,
        })
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a snapshot object")]
pub struct LoadSnapshotBody {
    pub snapshot_path: PathBuf,
    pub mem_backend: Option<Backend>,
    pub mem_file_path: Option<PathBuf>,
    #[serde(default)]
    pub track_dirty_pages: bool,
    pub enable_diff_snapshots: Option<bool>,
    #[serde(default)]
    pub resume_vm: bool,
    #[serde(default)]
    pub clock_realtime: bool,
    pub network_overrides: Option<Vec<NetworkOverride>>,
    pub vsock_override: Option<VsockOverride>,
    pub huge_pages: Option<LoadHugePages>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a mem_backend object")]
pub struct Backend {
    pub backend_type: BackendType,
    pub backend_path: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum BackendType {
    File,
    Uffd,
}

// Firecracker lets unknown fields through in the overrides, so clients may send some.
#[derive(Serialize, Deserialize)]
pub struct NetworkOverride {
    pub iface_id: String,
    pub host_dev_name: String,
}

#[derive(Serialize, Deserialize)]
pub struct VsockOverride {
    pub uds_path: PathBuf,
}

#[derive(Serialize, Deserialize)]
pub enum LoadHugePages {
    Snapshot,
    None,
    Transparent,
    #[serde(rename = "2M")]
    Reserved,
}

impl Body for LoadSnapshotBody {
    fn is_deprecated(&self) -> bool {
        self.mem_file_path.is_some() || self.enable_diff_snapshots == Some(true)
    }
}

impl LoadSnapshotBody {
    pub(crate) fn memory(&self) -> Result<MemorySource> {
        match (&self.mem_backend, &self.mem_file_path) {
            (
                Some(Backend {
                    backend_type: BackendType::Uffd,
                    backend_path,
                }),
                None,
            ) => Ok(MemorySource::PageServer(backend_path.clone())),
            (
                Some(Backend {
                    backend_path: path, ..
                }),
                None,
            )
            | (None, Some(path)) => Ok(MemorySource::File(path.clone())),
            _ => Err(Error::new(
                "a snapshot is loaded with exactly one of mem_backend and mem_file_path",
            )
            .help("give mem_backend")),
        }
    }

    /// Makes the saved machine into the one that is asked for.
    pub(crate) fn change(&self, saved: &mut Description) -> Result<()> {
        let machine = &mut saved.machine_config;
        machine.track_dirty_pages =
            self.track_dirty_pages || self.enable_diff_snapshots == Some(true);
        machine.huge_pages = match self.huge_pages {
            None | Some(LoadHugePages::Snapshot) => machine.huge_pages,
            Some(LoadHugePages::None) => HugePagesName::None,
            Some(LoadHugePages::Transparent) => HugePagesName::Transparent,
            Some(LoadHugePages::Reserved) => HugePagesName::Reserved,
        };
        for change in self.network_overrides.iter().flatten() {
            saved.interface(&change.iface_id)?.host_dev_name = change.host_dev_name.clone();
        }
        if let Some(change) = &self.vsock_override {
            let no_device =
                || Error::new("the snapshot has no vsock device").help("take vsock_override out");
            saved.vsock.as_mut().ok_or_else(no_device)?.uds_path = change.uds_path.clone();
        }
        Ok(())
    }
}

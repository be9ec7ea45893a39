//! What a pod has on the host beside its processes: a cgroup, TAPs, and a folder of mounts.

pub mod cgroup;
#[expect(unsafe_code, reason = "rustix lacks mount_setattr")]
mod mounts;
#[expect(unsafe_code, reason = "it unshares")]
pub mod namespace;
mod netlink;
pub mod network;
pub mod share;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use serde::{Deserialize, Serialize};

/// In the bundle of the pod's first container.
const FILE: &str = "jumpjack.json";

/// What would outlast a shim that is killed. Its processes and mounts go with it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Footprint {
    pub cgroup: PathBuf,
    /// The path of a network namespace that is not ours, and its inode.
    pub network: Option<(PathBuf, u64)>,
    #[serde(skip)]
    file: PathBuf,
}

impl Footprint {
    /// Call it before any of it is made.
    pub fn record(bundle: &Path, cgroup: PathBuf, network: Option<(PathBuf, u64)>) -> Result<Self> {
        let file = bundle.join(FILE);
        let footprint = Self {
            cgroup,
            network,
            file,
        };
        fs::write(
            &footprint.file,
            serde_json::to_vec(&footprint).map_err(Error::new)?,
        )
        .context(|| "cannot write to the bundle")?;
        Ok(footprint)
    }

    pub fn left_in(bundle: &Path) -> Option<Self> {
        let file = bundle.join(FILE);
        let recorded = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
        Some(Self { file, ..recorded })
    }

    /// Ends the pod's processes too.
    pub fn remove(&self) -> Result<()> {
        let cgroup = cgroup::remove(&self.cgroup);
        // A namespace that has gone has taken its TAPs along, and its path may be another's by now.
        if let Some((path, inode)) = &self.network
            && let Ok(file) = File::open(path)
            && file.metadata()?.ino() == *inode
        {
            namespace::within(&file, network::disconnect)?;
        }
        cgroup?;
        let _ = fs::remove_file(&self.file);
        Ok(())
    }
}

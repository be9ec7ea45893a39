//! What the host asks of a pod's guest, whose processes run in containers.

use serde::{Deserialize, Serialize};

use super::Streams;

/// Names a container and its cgroup. The host chooses it.
pub type ContainerId = u32;

/// The tag of the one shared folder, which holds every root and volume.
pub const POD_TAG: &str = "pod";
/// Where that is mounted.
pub const POD_SHARE: &str = "/pod";
/// The OCI runtime's name in that folder.
pub const RUNTIME: &str = "crun";
/// The parent of the containers' cgroups.
pub const POD_CGROUP: &str = "/pod";
/// The interface index of the first network card. The others follow it.
pub const FIRST_CARD: u32 = 2;

/// A pod's network.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PodNetwork {
    /// How many cards it has.
    pub cards: u32,
    /// Requests of rtnetlink that set them up, each with what it does. Each asks for an acknowledgement.
    pub requests: Vec<(String, Vec<u8>)>,
}

/// A process to start in a container. [`Report::Started`](super::Report::Started) or
/// [`Report::NotStarted`](super::Report::NotStarted) follows.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    /// Its container.
    pub container: ContainerId,
    /// Whether that runs already. Otherwise it begins and ends with this process.
    pub is_exec: bool,
    /// The OCI configuration of the container, or for an exec that of the process.
    pub spec: String,
    /// Its standard streams. `merge_stderr` is not used.
    pub streams: Streams,
    /// The entries of the shared folder that it mounts.
    pub shares: Vec<String>,
    /// Files under `/proc/sys/net` and their values. The runtime sets them only in a network namespace.
    pub network_settings: Vec<(String, String)>,
}

/// Something to do with a container. [`Report::Done`](super::Report::Done) follows.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Answer with these files of its cgroup.
    Read(Vec<String>),
    /// Write files of its cgroup.
    Write(Vec<(String, String)>),
    /// Send this signal to all of its processes.
    SignalAll(u8),
    /// Remove it, and let go of these entries of the shared folder.
    Remove(Vec<String>),
}

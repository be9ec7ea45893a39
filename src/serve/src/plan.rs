//! What to serve, with every default filled in and every file made.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::network::Uplink;
use serde::{Deserialize, Serialize};

/// The whole server. Paths are absolute.
#[derive(Clone, Serialize, Deserialize)]
pub struct Plan {
    /// Where clients reach it, for the log.
    pub address: SocketAddr,
    /// `jumpjack-vmm`.
    pub monitor: PathBuf,
    /// `jumpjack-jailer`, if it is installed.
    pub jailer: Option<PathBuf>,
    /// Whether to use it.
    pub jailing: Jailing,
    /// Each jail has its own user and group, from this number up.
    pub first_jail_user: u32,
    /// The guests' kernel.
    pub kernel: PathBuf,
    /// How their layouts are randomized.
    pub randomization: Randomization,
    /// With init and the kernel's modules.
    pub initramfs: PathBuf,
    /// That of an [`EventFolder`](crate::events::EventFolder). Without one, asynchronous calls are refused.
    pub events: Option<PathBuf>,
    /// What functions are told that they run in.
    pub region: String,
    /// If there are none, every client is served.
    pub credentials: Credentials,
    /// How long accepted calls get once the server is to stop.
    pub drain_timeout: Duration,
    /// Their names differ.
    pub functions: Vec<Function>,
}

/// Whether the monitors run in jails.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Jailing {
    /// If a jail can be made. If not, the log says why.
    #[default]
    Auto,
    /// Or the server does not start.
    Required,
    /// Never.
    Off,
}

/// What a client may show.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Credentials {
    /// The secret of each access key id, for AWS's Signature Version 4.
    pub keys: BTreeMap<String, String>,
    /// For `Authorization: Bearer`.
    pub tokens: Vec<String>,
}

impl Credentials {
    /// Whether every client is served.
    pub fn is_empty(&self) -> bool {
        self.keys.is_empty() && self.tokens.is_empty()
    }
}

/// One function. No text in it holds a NUL.
#[derive(Clone, Serialize, Deserialize)]
pub struct Function {
    /// As Lambda allows it.
    pub name: String,
    /// An ext4 image.
    pub disk: PathBuf,
    /// If it is empty, one of Lambda's bootstraps.
    pub command: Vec<String>,
    /// If it is empty, Lambda's.
    pub working_folder: String,
    /// Over Lambda's defaults, and under the variables that it reserves.
    pub environment: BTreeMap<String, String>,
    /// A sandbox's RAM.
    pub memory_mib: u32,
    /// A sandbox's vCPUs.
    pub cpus: u8,
    /// For a call, from when the runtime takes it.
    pub timeout: Duration,
    /// For a sandbox, until its runtime asks for an event.
    pub start_timeout: Duration,
    /// How often an event that has failed runs again.
    pub retries: u32,
    /// Before the first of those times. The second waits twice as long.
    pub retry_delay: Duration,
    /// How many sandboxes there are.
    pub rules: Rules,
    /// Each sandbox takes one. If there are none, it has no network.
    pub uplinks: Vec<Uplink>,
    /// Control files of each sandbox's cgroup, and their values.
    pub cgroup: BTreeMap<String, String>,
}

/// The size of a pool, and when its sandboxes are replaced.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Rules {
    /// Calls at once.
    pub concurrency: usize,
    /// Sandboxes that are kept ready; at most `concurrency`.
    pub warm: usize,
    /// Calls that may wait beyond `concurrency`.
    pub queue: usize,
    /// From when a sandbox is ready.
    pub max_age: Duration,
    /// Calls that a sandbox takes.
    pub max_calls: Option<u32>,
    /// For the sandboxes beyond `warm`.
    pub idle_timeout: Duration,
}

impl Rules {
    /// The busy ones, their successors, and those that are being destroyed.
    pub fn max_sandboxes(&self) -> usize {
        3 * self.concurrency
    }
}

impl Plan {
    /// No real account has this number.
    pub(crate) fn arn(&self, function: &str) -> String {
        format!(
            "arn:aws:lambda:{}:000000000000:function:{function}",
            self.region
        )
    }
}

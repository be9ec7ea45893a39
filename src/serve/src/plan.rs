//! What to serve, with every default filled in and every file made.

use std::any::Any;
use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use jumpjack_error::{Error, Result};
use jumpjack_image::Image;
use jumpjack_sandbox::ScratchSize;
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::network::Uplink;
use serde::{Deserialize, Serialize};

/// Lambda's limit.
pub const MAX_NAME: usize = 64;

/// What is fixed for as long as the server runs. Paths are absolute.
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
    /// That of a [`FunctionStore`](crate::catalog::FunctionStore). Without one, nothing can be deployed.
    pub store: Option<PathBuf>,
    /// What functions are told that they run in.
    pub region: String,
}

/// What SIGHUP replaces.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    /// If there are none, every client is served.
    pub credentials: Credentials,
    /// How long accepted calls get once the server is to stop.
    pub drain_timeout: Option<Duration>,
    /// Their names differ.
    pub functions: Vec<Function>,
    /// What deployed zips may run on.
    pub runtimes: BTreeMap<String, Runtime>,
    /// The variables that give a function each role's credentials.
    pub roles: BTreeMap<String, Variables>,
    /// The operator's part of a deployed function's settings.
    pub template: Function,
    /// In its place, for the functions of these names.
    pub templates: Vec<Function>,
}

pub type Variables = BTreeMap<String, String>;

/// A sandbox's first disk.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Root {
    /// An ext4 image, or the socket of a verified image's reader.
    pub disk: PathBuf,
    /// Only a verified image has it.
    pub signed: Option<Signed>,
    /// Keeps the image in the cache, or its reader running.
    #[serde(skip)]
    pub hold: Option<Arc<dyn Any + Send + Sync>>,
}

/// What a verified image's manifest adds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Signed {
    /// For the log.
    pub version: u64,
    /// Its own kernel, and the initramfs for that.
    pub boot_files: Option<[PathBuf; 2]>,
}

impl Root {
    /// Those that take the place of the plan's.
    pub fn boot_files(&self) -> Option<&[PathBuf; 2]> {
        self.signed.as_ref()?.boot_files.as_ref()
    }

    /// The regular files that its sandboxes boot from.
    pub fn files(&self) -> impl Iterator<Item = &PathBuf> {
        let disk = self.signed.is_none().then_some(&self.disk);
        disk.into_iter()
            .chain(self.boot_files().into_iter().flatten())
    }
}

/// A root for zips.
#[derive(Clone, Serialize, Deserialize)]
pub struct Runtime {
    /// Its disk.
    pub root: Root,
    /// It gets the handler as its argument. If it is empty, one of Lambda's bootstraps runs.
    pub entry_point: Vec<String>,
    /// The image's own.
    pub environment: Variables,
}

/// What is on `/var/task`.
#[derive(Clone, Serialize, Deserialize)]
pub enum Code {
    /// An ext4 image.
    Disk(PathBuf),
    /// It is converted when a sandbox first needs it.
    Zip(PathBuf),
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
    /// The access key ids and tokens that may manage functions. By default all may.
    pub deployers: Option<Vec<String>>,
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
    /// Its image as that was named, from any folder.
    pub source: String,
    /// Its own, or its runtime's.
    pub root: Root,
    /// Only a zip has any.
    pub code: Option<Code>,
    /// What that zip runs on.
    pub runtime: Option<String>,
    /// Keeps the disk of that zip in the cache.
    #[serde(skip)]
    pub code_image: Option<Arc<Image>>,
    /// If it is empty, one of Lambda's bootstraps.
    pub command: Vec<String>,
    /// If it is empty, Lambda's.
    pub working_folder: String,
    /// Over Lambda's defaults, and under the variables that it reserves.
    pub environment: Variables,
    /// The room in `/tmp`.
    pub scratch: ScratchSize,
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
    /// If it has this, its sandboxes are replicas, and of its rules only the queue counts.
    pub replication: Option<Replication>,
    /// Each sandbox takes one. If there are none, it has no network.
    pub uplinks: Vec<Uplink>,
    /// Control files of each sandbox's cgroup, and their values.
    pub cgroup: BTreeMap<String, String>,
}

/// The settings of a replicated function.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Replication {
    /// How many of its replicas may lie at once.
    pub tolerate: u8,
    /// The time between two replacements.
    pub epoch: Duration,
    /// In bytes.
    pub state_limit: u32,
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

impl Function {
    /// Gives it the root `runtime`, whose variables go under its own.
    pub fn run_on(&mut self, name: &str, runtime: &Runtime) {
        (self.runtime, self.root) = (Some(name.into()), runtime.root.clone());
        self.working_folder = "/var/task".into();
        if self.command.is_empty() && !runtime.entry_point.is_empty() {
            let handler = self.environment.get("_HANDLER");
            self.command = runtime.entry_point.iter().chain(handler).cloned().collect();
        }
        let own = std::mem::replace(&mut self.environment, runtime.environment.clone());
        (self.environment).insert("AWS_EXECUTION_ENV".into(), format!("AWS_Lambda_{name}"));
        self.environment.extend(own);
    }

    /// Counting those that are being destroyed.
    pub fn max_sandboxes(&self) -> usize {
        let replicas = self
            .replication
            .map(|it| 2 * (2 * usize::from(it.tolerate) + 1) + 1);
        replicas.unwrap_or(self.rules.max_sandboxes())
    }

    /// Whether its sandboxes would be the same.
    pub fn is_same_as(&self, other: &Self) -> bool {
        serde_json::to_value(self).ok() == serde_json::to_value(other).ok()
    }
}

/// Whether Lambda allows it as a function's name.
pub fn is_name(name: &str) -> bool {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || it == '-' || it == '_';
    (1..=MAX_NAME).contains(&name.len()) && name.chars().all(is_allowed)
}

impl Config {
    /// Its own functions, and the templates of the deployed ones.
    pub fn all(&self) -> impl Iterator<Item = &Function> {
        (self.functions.iter().chain(&self.templates)).chain([&self.template])
    }

    /// Of its functions and its runtimes.
    pub fn verified_roots(&mut self) -> impl Iterator<Item = &mut Root> {
        let functions = self.functions.iter_mut().map(|it| &mut it.root);
        let runtimes = self.runtimes.values_mut().map(|it| &mut it.root);
        functions.chain(runtimes).filter(|it| it.signed.is_some())
    }

    /// A name is the config's or a deployer's, and never both.
    pub fn check_names(&self, is_deployed: impl Fn(&str) -> bool) -> Result<()> {
        let taken = self.functions.iter().find(|it| is_deployed(&it.name));
        taken.map_or(Ok(()), |Function { name, .. }| {
            Err(Error::new(format!(
                "the function {name:?} is in the config, and is also deployed"
            ))
            .help("give it another name, or delete the deployed one first"))
        })
    }

    pub fn has_networks(&self) -> bool {
        self.all().any(|it| !it.uplinks.is_empty())
    }

    pub fn has_cgroups(&self) -> bool {
        self.all().any(|it| !it.cgroup.is_empty())
    }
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

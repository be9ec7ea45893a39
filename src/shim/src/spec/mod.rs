//! A container's OCI configuration: what the host needs of it, and what the guest's runtime gets.

mod refusals;
mod resources;
#[cfg(test)]
mod tests;
mod translation;

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
pub use resources::{Demand, Resources};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
pub use translation::Source;

/// The start of the annotations that containerd's CRI plugin sets.
const CRI: &str = "io.kubernetes.cri.";

/// Fields that are not named here reach the guest as they are. They can name nothing of the host's.
type Others = Map<String, Value>;

#[derive(Clone, Deserialize, Serialize)]
pub struct Spec {
    pub root: Root,
    pub process: Process,
    #[serde(default)]
    mounts: Vec<Mount>,
    #[serde(default, skip_serializing)]
    annotations: BTreeMap<String, String>,
    #[serde(default, skip_serializing)]
    hooks: BTreeMap<String, Option<Vec<Value>>>,
    linux: Linux,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Root {
    pub path: PathBuf,
    #[serde(default)]
    pub readonly: bool,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Process {
    #[serde(default)]
    pub terminal: bool,
    #[serde(default, skip_serializing)]
    apparmor_profile: String,
    #[serde(default, skip_serializing)]
    selinux_label: String,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Deserialize, Serialize)]
struct Mount {
    destination: String,
    #[serde(default, rename = "type")]
    kind: String,
    #[serde(default)]
    source: PathBuf,
    #[serde(default)]
    options: Vec<String>,
    #[serde(default, rename = "uidMappings", skip_serializing)]
    uid_mappings: Vec<Value>,
}

#[derive(Clone, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Linux {
    #[serde(default)]
    namespaces: Vec<Namespace>,
    #[serde(default)]
    cgroups_path: String,
    #[serde(default)]
    resources: Resources,
    #[serde(default)]
    sysctl: BTreeMap<String, String>,
    #[serde(default, skip_serializing)]
    devices: Vec<Value>,
    #[serde(flatten)]
    others: Others,
}

#[derive(Clone, Deserialize, Serialize)]
struct Namespace {
    #[serde(rename = "type")]
    kind: String,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    path: String,
}

pub fn from_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json).map_err(|it| {
        (Error::new(it).context("cannot read the OCI configuration")).with_kind(ErrorKind::Invalid)
    })
}

/// An error for what a microVM cannot do. containerd would take `Unsupported` for a missing method.
pub fn refusal(what: impl std::fmt::Display, way_out: &str) -> Error {
    (Error::new(format!("a container in a microVM cannot have {what}")))
        .with_kind(ErrorKind::Invalid)
        .help(way_out)
}

impl Spec {
    pub fn read(bundle: &Path) -> Result<Self> {
        let path = bundle.join("config.json");
        from_json(&fs::read(&path).context(|| format!("cannot read {path:?}"))?)
    }

    fn annotation(&self, name: &str) -> Option<&str> {
        self.annotations
            .get(&format!("{CRI}{name}"))
            .map(String::as_str)
    }

    /// The id of its pod's sandbox, which may be itself.
    pub fn sandbox(&self) -> Option<&str> {
        self.annotation("sandbox-id")
    }

    pub fn cgroup(&self) -> &str {
        &self.linux.cgroups_path
    }

    /// The network namespace that it is to join, rather than get an empty one.
    pub fn network(&self) -> Option<&Path> {
        let namespace = self
            .linux
            .namespaces
            .iter()
            .find(|it| it.kind == "network")?;
        (!namespace.path.is_empty()).then_some(namespace.path.as_ref())
    }

    /// What its microVM must hold: a sandbox's whole pod, or else itself.
    pub fn demand(&self) -> Demand {
        if self.sandbox().is_none() {
            return self.linux.resources.demand();
        }
        let number = |name| self.annotation(name).and_then(|it| it.parse().ok());
        Demand::new(
            number("sandbox-memory"),
            number("sandbox-cpu-quota").zip(number("sandbox-cpu-period")),
            number("sandbox-cpu-shares"),
        )
    }
}

impl Mount {
    fn has(&self, option: &str) -> bool {
        self.options.iter().any(|it| it == option)
    }

    fn is_bind(&self) -> bool {
        self.kind == "bind" || self.has("bind") || self.has("rbind")
    }
}

//! From the host's paths and processes to the guest's.

use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::protocol::{ContainerId, Launch, POD_CGROUP};

use super::{Mount, Spec, refusal};

const PROPAGATIONS: [&str; 4] = ["private", "rprivate", "slave", "rslave"];

/// A file or folder of the host's that a container mounts.
#[derive(Debug, PartialEq)]
pub struct Source {
    pub path: PathBuf,
    pub is_read_only: bool,
    /// Whether the mounts below it come with it.
    pub is_recursive: bool,
    /// Whether later ones do too.
    pub follows_mounts: bool,
}

impl Spec {
    /// `share` gives the guest's path for a source. A relative one starts at `bundle`.
    pub fn translate_mounts(
        &mut self,
        bundle: &Path,
        mut share: impl FnMut(&Source) -> Result<PathBuf>,
    ) -> Result<()> {
        let shared_memory = self.sandbox().map(|id| format!("sandboxes/{id}/shm"));
        for mount in self.mounts.iter_mut().filter(|it| it.is_bind()) {
            mount.source = if shared_memory.iter().any(|it| mount.source.ends_with(it)) {
                // The pod's /dev/shm is memory, and the guest's own is far quicker.
                "/dev/shm".into()
            } else if mount.source == Path::new("/dev/null") {
                continue;
            } else {
                share(&mount.source_in(bundle)).context(|| {
                    format!("cannot mount {:?} on {:?}", mount.source, mount.destination)
                })?
            };
            mount
                .options
                .retain(|it| !PROPAGATIONS.contains(&it.as_str()));
        }
        Ok(())
    }

    /// `guest_pid` gives the guest's pid of the container that the host knows by a pid.
    pub fn into_launch(
        mut self,
        container: ContainerId,
        guest_pid: impl Fn(u32) -> Option<u32>,
    ) -> Result<Launch> {
        let linux = &mut self.linux;
        // The guest is the pod's network.
        linux.namespaces.retain(|it| it.kind != "network");
        for namespace in linux.namespaces.iter_mut().filter(|it| !it.path.is_empty()) {
            let inside = (namespace.path.strip_prefix("/proc/"))
                .and_then(|it| it.split_once('/'))
                .and_then(|(pid, rest)| {
                    Some(format!("/proc/{}/{rest}", guest_pid(pid.parse().ok()?)?))
                });
            namespace.path = inside.ok_or_else(|| {
                let what = format!("the namespace {:?}", namespace.path);
                refusal(what, "name one of a running container of the same pod")
            })?;
        }
        linux.cgroups_path = format!("{POD_CGROUP}/{container}");
        linux.resources.unified = linux.resources.files()?;
        for field in ["mountLabel", "rootfsPropagation"] {
            linux.others.remove(field);
        }
        let is_for_network = |name: &String, _: &mut String| name.starts_with("net.");
        let network_settings = (linux.sysctl.extract_if(.., is_for_network))
            .map(|(name, value)| Ok((network_file(&name)?, value)))
            .collect::<Result<_>>()?;
        Ok(Launch {
            container,
            spec: serde_json::to_string(&self).map_err(Error::new)?,
            network_settings,
            ..Launch::default()
        })
    }
}

/// In a sysctl's name, a slash stands for a dot of the file's.
fn network_file(name: &str) -> Result<String> {
    let parts: Vec<_> = name
        .split('.')
        .skip(1)
        .map(|it| it.replace('/', "."))
        .collect();
    match parts.iter().any(|it| it == "..") {
        true => Err(Error::new(format!("{name:?} is no sysctl")).with_kind(ErrorKind::Invalid)),
        false => Ok(parts.join("/")),
    }
}

impl Mount {
    fn source_in(&self, bundle: &Path) -> Source {
        let access = self
            .options
            .iter()
            .rfind(|it| matches!(it.as_str(), "ro" | "rro" | "rw"));
        // It is the pod's own. With one view of it, a socket or a lock there works between a
        // container that may write and one that may not.
        let is_scratch = (self.source.parent())
            .is_some_and(|it| it.ends_with("volumes/kubernetes.io~empty-dir"));
        Source {
            path: bundle.join(&self.source),
            is_read_only: access.is_some_and(|it| it != "rw") && !is_scratch,
            is_recursive: self.has("rbind"),
            follows_mounts: self.has("slave") || self.has("rslave"),
        }
    }
}

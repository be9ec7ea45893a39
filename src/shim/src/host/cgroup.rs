//! The host's cgroup of a pod's monitor and virtiofsd.

use std::fs::{self, File};
use std::io::ErrorKind::{NotFound, ResourceBusy};
use std::path::{Component, Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_sandbox::child;

const MOUNT: &str = "/sys/fs/cgroup";
/// A killed monitor first has to free its guest's memory.
const EMPTYING_TIMEOUT: Duration = Duration::from_secs(30);

/// The folder for a spec's `cgroupsPath`, which must not be in use.
pub fn folder(named: &str, id: &str) -> Result<PathBuf> {
    if !Path::new(MOUNT).join("cgroup.controllers").exists() {
        return Err(Error::new(format!("{MOUNT} is not of cgroup v2"))
            .help("boot the node with systemd.unified_cgroup_hierarchy=1"));
    }
    let folder = Path::new(MOUNT).join(relative_path(named, id)?);
    let events = fs::read_to_string(folder.join("cgroup.events")).unwrap_or_default();
    if events.contains("populated 1") {
        // All that is in it would be killed with the pod.
        return Err(
            Error::new(format!("the cgroup {folder:?} has processes already"))
                .with_kind(ErrorKind::Invalid)
                .help("give the container a cgroup of its own"),
        );
    }
    Ok(folder)
}

/// systemd's form is `SLICE:PREFIX:NAME`, and the slice `a-b.slice` lies in `a.slice`.
fn relative_path(named: &str, id: &str) -> Result<PathBuf> {
    let path = match named.split(':').collect::<Vec<_>>()[..] {
        [""] => Path::new("jumpjack").join(id),
        [slice, prefix, name] if !named.contains('/') => {
            let slice = if slice.is_empty() {
                "system"
            } else {
                slice.trim_end_matches(".slice")
            };
            let ends = slice.match_indices('-').map(|it| it.0).chain([slice.len()]);
            let slices = ends
                .filter(|_| slice != "-")
                .map(|end| format!("{}.slice", &slice[..end]));
            slices.chain([format!("{prefix}-{name}.scope")]).collect()
        }
        _ => named.trim_start_matches('/').into(),
    };
    let is_plain = path
        .components()
        .all(|it| matches!(it, Component::Normal(_)));
    if !is_plain || path.as_os_str().is_empty() {
        let error = Error::new(format!("{named:?} names no cgroup below the root"));
        return Err(error.with_kind(ErrorKind::Invalid));
    }
    Ok(path)
}

pub fn create(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).context(|| format!("cannot make the cgroup {folder:?}"))
}

/// The least limit on memory of the cgroup and those above it, in MiB.
pub fn memory_limit(folder: &Path) -> Option<u64> {
    let limit = |it: &Path| {
        fs::read_to_string(it.join("memory.max"))
            .ok()?
            .trim()
            .parse::<u64>()
            .ok()
    };
    folder
        .ancestors()
        .filter_map(limit)
        .min()
        .map(|it| it >> 20)
}

/// Whether the cgroup right above it, which is the pod's, limits memory. The kubelet sets that
/// only if every container has a limit.
pub fn is_in_limited_pod(folder: &Path) -> bool {
    fs::read_to_string(folder.with_file_name("memory.max")).is_ok_and(|it| it.trim() != "max")
}

/// The child starts in the cgroup.
pub fn place(command: &mut Command, folder: &Path) -> Result<()> {
    let processes = File::options()
        .write(true)
        .open(folder.join("cgroup.procs"));
    let processes = processes.context(|| format!("cannot join the cgroup {folder:?}"))?;
    child::write_first(command, processes.into(), "0");
    Ok(())
}

/// Kills all that is in it.
pub fn remove(folder: &Path) -> Result<()> {
    let _ = fs::write(folder.join("cgroup.kill"), "1");
    let start = Instant::now();
    loop {
        match fs::remove_dir(folder) {
            Err(it) if it.kind() == ResourceBusy && start.elapsed() < EMPTYING_TIMEOUT => {
                thread::sleep(Duration::from_millis(2));
            }
            Err(error) if error.kind() == NotFound => return Ok(()),
            result => return result.context(|| format!("cannot remove the cgroup {folder:?}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_forms_lead_below_the_pods_cgroup() {
        for (named, path) in [
            ("/kubepods/pod1/abc", "kubepods/pod1/abc"),
            (
                "kubepods-pod1.slice:cri-containerd:abc",
                "kubepods.slice/kubepods-pod1.slice/cri-containerd-abc.scope",
            ),
            (":ctr:abc", "system.slice/ctr-abc.scope"),
            ("-.slice:ctr:abc", "ctr-abc.scope"),
            ("", "jumpjack/id"),
        ] {
            assert_eq!(relative_path(named, "id").unwrap(), Path::new(path));
        }
    }

    #[test]
    fn no_path_names_the_root_or_leaves_it() {
        for named in ["/", "/a/../..", "."] {
            assert!(relative_path(named, "id").is_err(), "{named}");
        }
    }
}

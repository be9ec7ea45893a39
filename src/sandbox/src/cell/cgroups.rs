//! The cgroups that the jailer makes for us.

use std::fs;
use std::path::{Path, PathBuf};

/// Each hierarchy, and whether it is of version 2.
fn mounts() -> Vec<(PathBuf, bool)> {
    let mounts = fs::read("/proc/self/mounts").unwrap_or_default();
    let hierarchy = |line: &str| match line.split(' ').collect::<Vec<_>>()[..] {
        [_, place, kind @ ("cgroup" | "cgroup2"), ..] => {
            Some((place.replace("\\040", " ").into(), kind == "cgroup2"))
        }
        _ => None,
    };
    String::from_utf8_lossy(&mounts)
        .lines()
        .filter_map(hierarchy)
        .collect()
}

/// For the jailer's `--cgroup-version`: 2 if that has the controller of `file`.
pub fn version_for(file: &str) -> &'static str {
    let offers = |(mount, is_two): &(PathBuf, bool)| {
        let offered = fs::read_to_string(mount.join("cgroup.controllers")).unwrap_or_default();
        *is_two
            && offered
                .split_whitespace()
                .any(|name| file.split('.').next() == Some(name))
    };
    if mounts().iter().any(offers) {
        "2"
    } else {
        "1"
    }
}

/// The folder that `group` has, or would have, in each hierarchy.
pub fn folders(group: &Path) -> Vec<PathBuf> {
    mounts()
        .iter()
        .map(|(mount, _)| mount.join(group))
        .collect()
}

//! The monitor's control groups, in either version.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};

use crate::arguments::{CgroupVersion, Settings};

/// Version 2's files of this prefix belong to no controller.
const CORE: &str = "cgroup";

/// The monitor's group in one hierarchy.
pub struct Group {
    version: CgroupVersion,
    mount: PathBuf,
    /// From the mount.
    path: PathBuf,
    files: Vec<(String, String)>,
}

/// Finds the hierarchy of each `--cgroup`, and changes nothing.
pub fn plan(settings: &Settings, program: &OsStr) -> Result<Vec<Group>> {
    let version = settings.cgroup_version;
    let parent = settings
        .parent_cgroup
        .clone()
        .unwrap_or_else(|| program.into());
    let mounts = fs::read("/proc/self/mounts").context(|| "cannot read /proc/self/mounts")?;
    let mounts = String::from_utf8_lossy(&mounts);
    let group = |mount, path| Group {
        version,
        mount,
        path,
        files: Vec::new(),
    };

    let mut groups: Vec<Group> = Vec::new();
    for (file, value) in &settings.cgroup_files {
        let mount = hierarchy(&mounts, version, controller(file))
            .context(|| format!("cannot set {file}"))?;
        let place = groups.iter().position(|group| group.mount == mount);
        let place = place.unwrap_or_else(|| {
            groups.push(group(mount, parent.join(&settings.id)));
            groups.len() - 1
        });
        groups[place].files.push((file.clone(), value.clone()));
    }
    if groups.is_empty() {
        let mount = hierarchy(&mounts, version, CORE).ok();
        match mount.filter(|mount| mount.join(&parent).is_dir()) {
            Some(mount) => groups.push(group(mount, parent)),
            None if settings.parent_cgroup.is_some() => eprintln!(
                "warning: --parent-cgroup has no effect: without --cgroup, it must be a group of version 2 that exists"
            ),
            None => {}
        }
    }
    Ok(groups)
}

fn controller(file: &str) -> &str {
    file.split('.').next().unwrap_or_default()
}

fn hierarchy(mounts: &str, version: CgroupVersion, controller: &str) -> Result<PathBuf> {
    let holds_it = |line: &str| {
        let [_, mount, kind, options, ..] = line.split(' ').collect::<Vec<_>>()[..] else {
            return None;
        };
        let mount = PathBuf::from(mount.replace("\\040", " "));
        let has = |list: &str| list.split([',', ' ', '\n']).any(|name| name == controller);
        let offered = || fs::read_to_string(mount.join("cgroup.controllers")).unwrap_or_default();
        match version {
            CgroupVersion::One => kind == "cgroup" && has(options),
            CgroupVersion::Two => kind == "cgroup2" && (controller == CORE || has(&offered())),
        }
        .then_some(mount)
    };
    mounts.lines().find_map(holds_it).ok_or_else(|| {
        let [ours, other] = if version == CgroupVersion::One {
            [1, 2]
        } else {
            [2, 1]
        };
        Error::new(format!(
            "no cgroups of version {ours} with the controller \"{controller}\" are mounted"
        ))
        .help(format!(
            "check its name in /proc/cgroups, or use --cgroup-version {other}"
        ))
    })
}

impl Group {
    /// Makes the group, sets its files, and moves this process into it.
    pub fn join(&self) -> Result<()> {
        let mut folder = self.mount.clone();
        for name in &self.path {
            let parent = folder.clone();
            folder.push(name);
            self.make(&parent, &folder)?;
        }
        for (file, value) in &self.files {
            set(&folder.join(file), value)
                .help("check the file's name and its value in the kernel's guide to cgroups")?;
        }
        set(
            &folder.join("cgroup.procs"),
            &std::process::id().to_string(),
        )
        .help("a group of version 2 that hands controllers down cannot hold processes itself")
    }

    fn make(&self, parent: &Path, folder: &Path) -> Result<()> {
        if self.version == CgroupVersion::Two {
            let controllers = self.files.iter().map(|(file, _)| controller(file));
            for name in controllers.filter(|&name| name != CORE) {
                set(&parent.join("cgroup.subtree_control"), &format!("+{name}"))
                    .help("give a --parent-cgroup that has no processes in it or above it")?;
            }
        }
        fs::create_dir_all(folder)
            .context(|| format!("cannot make the cgroup \"{}\"", folder.display()))
            .help("mount the cgroups writable")?;
        if self.version == CgroupVersion::One {
            // A new set has no processors and no memory, and so takes no process.
            for file in ["cpuset.cpus", "cpuset.mems"] {
                if fs::read_to_string(folder.join(file)).is_ok_and(|own| own.trim().is_empty()) {
                    set(
                        &folder.join(file),
                        fs::read_to_string(parent.join(file))?.trim(),
                    )?;
                }
            }
        }
        Ok(())
    }
}

fn set(file: &Path, value: &str) -> Result<()> {
    (File::options().write(true).open(file))
        .and_then(|mut file| file.write_all(value.as_bytes()))
        .context(|| format!("cannot write \"{value}\" to \"{}\"", file.display()))
}

//! The containers' cgroups.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Result};
use jumpjack_init::protocol::{ContainerId, POD_CGROUP};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::MountFlags;

use crate::mounts;
use crate::system::await_device;

const MOUNT: &str = "/sys/fs/cgroup";

fn parent() -> PathBuf {
    format!("{MOUNT}{POD_CGROUP}").into()
}

fn folder(container: ContainerId) -> PathBuf {
    parent().join(container.to_string())
}

pub fn mount() -> Result<()> {
    mounts::mount("cgroup2", "cgroup2", MOUNT.as_ref(), MountFlags::NOSUID, "")?;
    fs::write(
        format!("{MOUNT}/cgroup.subtree_control"),
        "+cpu +memory +pids",
    )
    .context(|| "cannot enable the cgroup controllers")
    .help("the kernel needs CONFIG_MEMCG, CONFIG_CGROUP_PIDS and CONFIG_CGROUP_SCHED")?;
    Ok(fs::create_dir(parent())?)
}

pub fn read(container: ContainerId, file: &str) -> Result<String> {
    fs::read_to_string(folder(container).join(file)).context(|| format!("cannot read {file}"))
}

pub fn write(container: ContainerId, file: &str, value: &str) -> Result<()> {
    fs::write(folder(container).join(file), value)
        .context(|| format!("cannot set {file} to {value:?}"))
}

pub fn signal_all(container: ContainerId, number: u8) -> Result<()> {
    if i32::from(number) == libc::SIGKILL {
        // Unlike a list of processes, this cannot miss one that has just forked.
        return write(container, "cgroup.kill", "1");
    }
    for pid in read(container, "cgroup.procs")?
        .lines()
        .flat_map(str::parse)
    {
        super::processes::signal(pid, number);
    }
    Ok(())
}

/// How many of its processes the kernel has killed for memory.
pub fn oom_kills(container: ContainerId) -> u64 {
    let events = read(container, "memory.events").unwrap_or_default();
    crate::memory::count(&events, "oom_kill")
}

/// The memory events of all containers.
pub struct MemoryEvents(File);

impl MemoryEvents {
    pub fn open() -> io::Result<Self> {
        File::open(parent().join("memory.events")).map(Self)
    }

    pub fn await_change(&self) -> io::Result<()> {
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&self.0, PollFlags::PRI)], None))?;
        // Only a read marks the change as seen.
        self.0.read_at(&mut [0], 0).map(drop)
    }
}

/// Waits for its processes, which have been killed.
pub fn remove(container: ContainerId) -> Result<()> {
    await_device(|| match remove_tree(&folder(container)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    })
    .context(|| "cannot remove the container's cgroup")
}

fn remove_tree(cgroup: &Path) -> io::Result<()> {
    for entry in fs::read_dir(cgroup)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_tree(&entry.path())?;
        }
    }
    fs::remove_dir(cgroup)
}

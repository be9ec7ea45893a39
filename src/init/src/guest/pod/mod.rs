//! A pod's guest: an OCI runtime starts the containers, and init looks after their processes.

mod cgroup;
mod launch;
mod network;
mod processes;

use std::io::Read;
use std::path::Path;
use std::{fs, thread};

use jumpjack_error::{Error, Result};
use jumpjack_init::protocol::{
    ContainerId, Control, Link, POD_SHARE, POD_TAG, PodNetwork, Report, Request, StreamId,
};
use processes::Processes;
use rustix::mount::{MountFlags, UnmountFlags, unmount};
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::hardening;
use crate::mounts::{self, NEW_ROOT};
use crate::requests::forward;

const MAX_FILES: u64 = 1 << 20;

/// Answers the host until it hangs up.
pub fn serve(network: &PodNetwork, link: &Link, reader: &mut impl Read) -> Result<()> {
    set_up(network)?;
    let processes = Processes::watch(link.clone())?;
    link.send(Report::Ready, &[])?;
    while let Ok((request, _)) = link.receive(reader) {
        match request {
            Request::Launch(id, launch) => processes.launch(id, launch)?,
            Request::Signal(id, number) => processes.signal(id, number),
            Request::Resize(id, size) => processes.resize(id, size),
            Request::Control(ticket, container, control) => {
                let link = link.clone();
                // A removal waits for processes, and those for their streams.
                thread::spawn(move || {
                    link.send(Report::Done(ticket, carry_out(container, control)), &[])
                });
            }
            Request::Connect(number, port) => forward(link, StreamId::Connection(number), port),
            Request::Ping => link.send(Report::Pong, &[])?,
            _ => return Err(Error::new("the host's request is not for a pod")),
        }
    }
    Ok(())
}

fn set_up(network: &PodNetwork) -> Result<()> {
    hardening::restrict_kernel()?;
    // Containers inherit this, as they do containerd's on a node.
    let limit = Rlimit {
        current: Some(MAX_FILES),
        maximum: Some(MAX_FILES),
    };
    setrlimit(Resource::Nofile, limit).map_err(std::io::Error::from)?;
    // The runtime's pivot_root cannot leave an initramfs.
    mounts::mount_memory(NEW_ROOT.as_ref(), "755")?;
    mounts::switch_root()?;
    mounts::mount_system_folders("/".as_ref())?;
    cgroup::mount()?;
    let share = Path::new(POD_SHARE);
    mounts::mount("virtiofs", POD_TAG, share, MountFlags::NODEV, "")?;
    network::configure(network)
}

fn carry_out(container: ContainerId, control: Control) -> Result<Vec<String>> {
    match control {
        Control::Read(files) => {
            return files.iter().map(|it| cgroup::read(container, it)).collect();
        }
        Control::Write(files) => {
            (files.iter()).try_for_each(|(file, value)| cgroup::write(container, file, value))?;
        }
        Control::SignalAll(number) => cgroup::signal_all(container, number)?,
        Control::Remove(shares) => {
            cgroup::remove(container)?;
            // A container that never started has neither a state nor mounts.
            let _ = fs::remove_dir_all(launch::state_folder(container));
            for name in shares {
                // The host keeps a file system open for as long as the guest knows any of its files.
                let _ = unmount(Path::new(POD_SHARE).join(name), UnmountFlags::DETACH);
            }
        }
    }
    Ok(Vec::new())
}

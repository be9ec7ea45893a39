//! Serving from the emulated host. The port, the images and the events stay on the real one.

use std::fs;
use std::net::{Ipv4Addr, TcpListener};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use jumpjack_serve::{Listeners, Plan, StateFolder};
use rustix::mount::{MountFlags, mount};

use crate::emulate::{self, EMULATED_HOST_MIB, Emulation};
use crate::memory_size::MemorySize;
use crate::scratch::Scratch;
use crate::session::Forward;

const PLAN: &str = "plan.json";
const LISTENING: &str = "listening";
/// Of the emulated host's own loopback: for the clients of the server's own user, and for others.
const PORTS: [u16; 2] = [9001, 9002];

pub fn check(function: &str, has_network: bool) -> Result<()> {
    if has_network {
        return Err(Error::new(format!(
            "the TAPs of \"{function}\" cannot be led to the emulated host"
        ))
        .help(
            "use a host whose KVM works, or make them and run the server under `jumpjack emulate`",
        ));
    }
    Ok(())
}

pub fn run(plan: &Plan, listener: TcpListener, state: &StateFolder, reason: &Error) -> Result<u8> {
    let (launcher, folder) = (emulate::announce_fallback(reason)?, state.path());
    let text = serde_json::to_vec(plan)
        .map_err(Error::new)
        .help("rename the file whose path is not UTF-8")?;
    fs::write(folder.join(PLAN), text).context(|| format!("cannot write in {folder:?}"))?;
    let shared = shared_folder(plan, folder);
    let disks = plan.functions.iter().map(|function| &function.disk);
    let needed_files = disks
        .chain([&plan.kernel, &plan.monitor, &launcher])
        .chain(&plan.jailer);
    let emulation = Emulation {
        cpus: 1,
        memory: memory_for(plan),
        counts_instructions: false,
        command: vec![
            launcher.clone().into(),
            "serve-emulated".into(),
            folder.into(),
        ],
        writable_folder: Some(shared.into()),
        needed_files: needed_files.cloned().collect(),
        forwards: vec![Forward::awaiting(shared.join(LISTENING), listener, PORTS)],
        disks: Vec::new(),
        tap: None,
    };
    emulation.run_in(Scratch::under(folder)?)
}

/// The one that the emulated host can write to.
fn shared_folder<'a>(plan: &'a Plan, state: &'a Path) -> &'a Path {
    plan.events.as_deref().unwrap_or(state)
}

/// It takes only what it touches, but Linux refuses to promise more than this host has.
fn memory_for(plan: &Plan) -> MemorySize {
    let guests = plan
        .functions
        .iter()
        .map(|it| u64::from(it.memory_mib) * it.rules.max_sandboxes() as u64);
    let host = rustix::system::sysinfo();
    let most = (host.totalram * u64::from(host.mem_unit) / 4 * 3) >> 20;
    let mib = guests.sum::<u64>().min(most).try_into().unwrap_or(u32::MAX);
    MemorySize {
        mib: EMULATED_HOST_MIB.saturating_add(mib),
    }
}

#[derive(clap::Args)]
pub struct SecondHalf {
    /// The first half's state folder.
    folder: PathBuf,
}

impl SecondHalf {
    pub fn run(self) -> Result<u8> {
        super::behave_as_a_server();
        let plan: Plan =
            serde_json::from_slice(&fs::read(self.folder.join(PLAN))?).map_err(Error::new)?;
        if plan
            .functions
            .iter()
            .any(|function| !function.cgroup.is_empty())
        {
            (mount(
                "none",
                "/sys/fs/cgroup",
                "cgroup2",
                MountFlags::empty(),
                None,
            ))
            .map_err(std::io::Error::from)
            .context(|| "cannot mount the emulated host's cgroups")?;
        }
        // A shared folder can hold no sockets and no devices. This one is in memory.
        let state = StateFolder::claim(Path::new("/dev/shm"))?;
        let [main, other] = PORTS.map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
        let listeners = Listeners {
            main: main?,
            for_strangers: Some(other?),
        };
        fs::write(shared_folder(&plan, &self.folder).join(LISTENING), "")?;
        jumpjack_serve::serve(plan, listeners, state).map(|()| 0)
    }
}

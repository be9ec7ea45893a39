//! Serving from the emulated host. The port, the images and the events stay on the real one.

use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::Path;

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::emulated::{HandOff, Task, received};
use jumpjack_sandbox::{Forward, terminal};
use rustix::mount::{MountFlags, mount};

use crate::front::{Listeners, Peer};
use crate::plan::Plan;
use crate::server;

/// The second half makes this file once it listens.
const READY_FILE: &str = "listening";
/// Of the emulated host's own loopback: for the clients of the server's own user, and for others.
const PORTS: [u16; 2] = [9001, 9002];

pub fn check(function: &str, has_network: bool) -> Result<()> {
    if has_network {
        return Err(Error::new(format!(
            "the TAPs of \"{function}\" cannot be bridged to the emulated host"
        ))
        .help(
            "use a host whose KVM works, or make them and run the server under `jumpjack emulate`",
        ));
    }
    Ok(())
}

pub fn run(plan: &Plan, listener: TcpListener, state: &TempFolder, reason: &Error) -> Result<u8> {
    let mut hand_off = HandOff::announce(reason, guest_mib(plan));
    let (host, shared) = (&mut hand_off.host, shared_folder(plan, state.path()));
    let disks = plan.functions.iter().map(|function| &function.disk);
    let files = disks
        .chain([&plan.kernel, &plan.monitor])
        .chain(&plan.jailer);
    host.needed_files = files.cloned().collect();
    host.writable_folder = Some(shared.into());
    host.forwards.push(Forward {
        listener,
        guest_port: Box::new(port_for),
        ready_file: Some(shared.join(READY_FILE)),
    });
    hand_off.run(Task::Serve, plan, state)
}

/// On the emulated host every client seems to be root, so the port tells the server who it is.
fn port_for(client: &TcpStream) -> u16 {
    let is_owner = Peer::of(client.peer_addr(), client.local_addr()).is_some_and(Peer::is_owner);
    PORTS[usize::from(!is_owner)]
}

/// The one that the emulated host can write to.
fn shared_folder<'a>(plan: &'a Plan, state: &'a Path) -> &'a Path {
    plan.events.as_deref().unwrap_or(state)
}

/// QEMU takes only what it touches, but Linux refuses to promise more than this host has.
fn guest_mib(plan: &Plan) -> u32 {
    let guests = plan
        .functions
        .iter()
        .map(|it| u64::from(it.memory_mib) * it.rules.max_sandboxes() as u64);
    let host = rustix::system::sysinfo();
    let most = (host.totalram * u64::from(host.mem_unit) / 4 * 3) >> 20;
    guests.sum::<u64>().min(most).try_into().unwrap_or(u32::MAX)
}

/// What [`run`](crate::run) starts on the emulated host. `folder` is the first half's state folder.
pub fn second_half(folder: &Path) -> Result<u8> {
    terminal::behave_as_a_server();
    let plan: Plan = received(folder)?;
    if plan.functions.iter().any(|it| !it.cgroup.is_empty()) {
        mount(
            "none",
            "/sys/fs/cgroup",
            "cgroup2",
            MountFlags::empty(),
            None,
        )
        .map_err(std::io::Error::from)
        .context(|| "cannot mount the emulated host's cgroups")?;
    }
    // A shared folder can hold no sockets and no devices. This one is in memory, and not
    // beside the first half's, whose lock does not show here and which a sweep would take.
    let state = super::make_state_folder("/dev/shm/serve".as_ref())?;
    let [main, other] = PORTS.map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listeners = Listeners {
        main: main?,
        for_strangers: Some(other?),
    };
    fs::write(shared_folder(&plan, folder).join(READY_FILE), "")?;
    server::serve(plan, listeners, state).map(|()| 0)
}

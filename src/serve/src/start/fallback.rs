//! Serving from the emulated host. The port, the images, the events and the store stay on the real one.
//!
//! The two halves leave each other files in a mailbox, which each looks into now and then.

use std::collections::HashMap;
use std::fs;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use jumpjack_base::TempFolder;
use jumpjack_base::output::{PRIVATE, write_atomically};
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::emulated::{Bridge, Bridged, HandOff, Task, received};
use jumpjack_sandbox::{Forward, terminal};
use rustix::mount::{MountFlags, mount};
use tokio::sync::mpsc;

use super::reloader::{Hangups, Reloader};
use crate::catalog::Phase;
use crate::front::{Listeners, Peer};
use crate::plan::{Config, Plan};
use crate::server::{self, Control};

/// The second half makes these files, once it listens and once it is ready.
const LISTENING_FILE: &str = "listening";
const READY_FILE: &str = "ready";
/// The first half makes this one for each new config.
const CONFIG_FILE: &str = "reload";
const MAIL_PAUSE: Duration = Duration::from_millis(500);
/// For the sandboxes of functions that are deployed, or that a SIGHUP adds.
const SPARE_MIB: u64 = 3072;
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

pub fn run(
    mut work: (Plan, Config),
    listener: TcpListener,
    state: &TempFolder,
    reason: &Error,
    (reloader, hangups): (Reloader, Hangups),
) -> Result<u8> {
    // The second half holds the readers, so that each ends with the last sandbox of its version.
    work.1.verified_roots().for_each(|it| it.hold = None);
    let (plan, config) = &work;
    let mut hand_off = HandOff::announce(reason, guest_mib(plan, config));
    let (host, mailbox) = (&mut hand_off.host, mailbox(plan, state.path()));
    let disks = config
        .functions
        .iter()
        .flat_map(|function| function.root.files());
    let files = disks
        .chain([&plan.kernel, &plan.monitor])
        .chain(&plan.jailer);
    host.needed_files = files.cloned().collect();
    // The events and the store are both below it.
    let has_store = |folder: &&Path| plan.store.iter().all(|it| it.starts_with(folder));
    host.writable_folder = mailbox.ancestors().find(has_store).map(Into::into);
    let mail = [LISTENING_FILE, READY_FILE, CONFIG_FILE].map(|it| mailbox.join(it));
    let empty_mailbox = || mail.iter().for_each(|it| drop(fs::remove_file(it)));
    empty_mailbox();
    let [listening, ready, reload] = mail.clone();
    host.forwards.push(Forward {
        listener,
        guest_port: Box::new(port_for),
        ready_file: Some(listening),
    });
    thread::spawn(move || {
        while !ready.exists() {
            thread::sleep(MAIL_PAUSE);
        }
        super::tell_systemd(Phase::Ready);
    });
    host.offers = Some(reloader.sources.offers.clone());
    reloader.start(hangups, move |config| {
        while reload.exists() {
            thread::sleep(MAIL_PAUSE);
        }
        let text = serde_json::to_vec(&config).map_err(Error::new);
        let sent = text.and_then(|it| write_atomically(&reload, &it, PRIVATE));
        sent.err().iter().for_each(terminal::warn);
    });
    let status = hand_off.run(Task::Serve, &work, state);
    empty_mailbox();
    status
}

/// On the emulated host every client seems to be root, so the port tells the server who it is.
fn port_for(client: &TcpStream) -> u16 {
    let is_owner = Peer::of(client.peer_addr(), client.local_addr()).is_some_and(Peer::is_owner);
    PORTS[usize::from(!is_owner)]
}

/// A folder that is this server's alone.
fn mailbox(plan: &Plan, state: &Path) -> PathBuf {
    (plan
        .events
        .as_deref()
        .or(plan.store.as_deref())
        .unwrap_or(state))
    .into()
}

/// QEMU takes only what it touches, but Linux refuses to promise more than this host has.
fn guest_mib(plan: &Plan, config: &Config) -> u32 {
    let spare = plan.store.as_ref().map_or(0, |_| SPARE_MIB);
    let guests = config
        .functions
        .iter()
        .map(|it| u64::from(it.memory_mib) * it.max_sandboxes() as u64);
    let host = rustix::system::sysinfo();
    let most = (host.totalram * u64::from(host.mem_unit) / 4 * 3) >> 20;
    (guests.sum::<u64>() + spare)
        .min(most)
        .try_into()
        .unwrap_or(u32::MAX)
}

/// What [`run`](crate::run) starts on the emulated host. `folder` is the first half's state folder.
pub fn second_half(folder: &Path) -> Result<u8> {
    terminal::behave_as_a_server();
    let (plan, config): (Plan, Config) = received(folder)?;
    if config.has_cgroups() {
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
    let mut readers = Readers {
        bridge: Bridge::listen()?,
        folder: state.path().into(),
        open: HashMap::new(),
    };
    let config = readers.reach(config)?;
    let [main, other] = PORTS.map(|port| TcpListener::bind((Ipv4Addr::LOCALHOST, port)));
    let listeners = Listeners {
        main: main?,
        for_strangers: Some(other?),
    };
    let mailbox = mailbox(&plan, folder);
    fs::write(mailbox.join(LISTENING_FILE), "")?;
    let (ready, configs) = (
        mailbox.join(READY_FILE),
        receive_configs(mailbox.join(CONFIG_FILE), readers),
    );
    let notify = Box::new(move |phase| {
        if phase == Phase::Ready {
            let _ = fs::write(&ready, "");
        }
    });
    server::serve(
        (plan, config),
        listeners,
        state,
        Control { configs, notify },
    )
    .map(|()| 0)
}

/// The readers of verified images, which run on the real host.
struct Readers {
    bridge: Bridge,
    folder: PathBuf,
    open: HashMap<PathBuf, Weak<Bridged>>,
}

impl Readers {
    /// Has `config` name sockets of this host that lead to them.
    fn reach(&mut self, mut config: Config) -> Result<Config> {
        self.open.retain(|_, it| it.strong_count() > 0);
        for root in config.verified_roots() {
            // Each reader has a folder of its own.
            let socket = self
                .folder
                .join(root.disk.iter().nth_back(1).unwrap_or_default());
            let bridged = match self.open.get(&socket).and_then(Weak::upgrade) {
                Some(bridged) => bridged,
                None => Arc::new(self.bridge.open(&root.disk, &socket)?),
            };
            self.open.insert(socket.clone(), Arc::downgrade(&bridged));
            root.disk = socket;
            root.hold = Some(bridged);
        }
        Ok(config)
    }
}

fn receive_configs(file: PathBuf, mut readers: Readers) -> mpsc::Receiver<Result<Config>> {
    let (deliver, configs) = mpsc::channel(1);
    thread::spawn(move || {
        while !deliver.is_closed() {
            if let Ok(text) = fs::read(&file) {
                let _ = fs::remove_file(&file);
                let config = serde_json::from_slice(&text).map_err(Error::new);
                let _ = deliver.blocking_send(config.flatten().and_then(|it| readers.reach(it)));
            }
            thread::sleep(MAIL_PAUSE);
        }
    });
    configs
}

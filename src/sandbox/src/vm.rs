//! The process of a monitor, or of the emulated host's QEMU, from its start to its exit.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use jumpjack_error::report::Ending;
use jumpjack_error::{Context, Error, ErrorKind, Result};
use jumpjack_init::protocol::VSOCK_PORT;
use rustix::process::{Pid, Resource, Signal, getrlimit, kill_process, setrlimit};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::Child;
use tokio::runtime::{self, Runtime};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use crate::api::ApiClient;
use crate::cell::{Cell, Lease};
use crate::child::die_with_parent;
use crate::config::{Console, VSOCK_SOCKET, VmConfig};
use crate::connection::Connection;
use crate::kvm;
use crate::output::{self, Tail};
use jumpjack_base::with_short_path;

const CONFIG_FILE: &str = "config.json";
const API_SOCKET: &str = "api";
/// Under `pci=off` this initcall only prints an error, and each byte of that costs exits and a wakeup here.
const WITHOUT_PCI: &str = "initcall_blacklist=pci_arch_init ";
/// Far beyond any healthy request, even an emulated one on a busy host.
const API_TIMEOUT: Duration = Duration::from_secs(120);

/// A runtime on the calling thread, for a program that has none.
pub fn runtime() -> Result<Runtime> {
    (runtime::Builder::new_current_thread().enable_all().build())
        .context(|| "cannot set up the event loop")
}

/// Spares a short-lived program the cost of an arena for each of its threads, which hardly allocate.
#[expect(unsafe_code, reason = "rustix has nothing of the allocator's")]
pub fn use_one_arena() {
    // SAFETY: this only changes a setting of the allocator.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Raises this process's limit on descriptors as far as it may.
pub fn raise_file_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}

/// A running virtual machine. Its process is killed when this is dropped, or when the thread that
/// started it ends.
pub struct Vm {
    process: Child,
    /// Where init connects. It takes one connection: init makes that before any other process exists.
    listener: Option<UnixListener>,
    console: Option<JoinHandle<Tail>>,
    log: Option<JoinHandle<(Tail, Option<Ending>)>>,
    folder: PathBuf,
    lease: Option<Lease>,
    is_emulated_host: bool,
}

/// How the process ended, and its last output, which is safe to print.
pub struct Exit {
    /// `None` if it had to be killed.
    pub status: Option<ExitStatus>,
    /// The monitor's or the jailer's own account of a failure.
    pub error: Option<Error>,
    /// The end of the guest's console.
    pub console: Vec<String>,
    /// The end of the process's log.
    pub log: Vec<String>,
}

impl Vm {
    /// Starts a monitor in `cell`. `on_warning` gets each line of its log, which it does not escape.
    pub fn boot(
        mut cell: Cell,
        mut config: VmConfig,
        on_warning: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        config.check_paths()?;
        if let Some((word, line)) = kvm::workaround().zip(config.boot_args()) {
            line.insert_str(0, &format!("{word} "));
        }
        if config.console == Console::Kept && !config.has_pci {
            config
                .boot_args()
                .into_iter()
                .for_each(|line| line.insert_str(0, WITHOUT_PCI));
        }
        let file = cell.folder.join(CONFIG_FILE);
        fs::write(&file, config.to_json()?).context(|| format!("cannot write {file:?}"))?;
        cell.command.args(["--config-file", CONFIG_FILE]);
        cell.command.args(config.has_pci.then_some("--enable-pci"));
        if config.has_api {
            cell.command.args(["--api-sock", API_SOCKET]);
            cell.allow_only(config.files().map(|(_, path)| &**path));
        } else {
            // The monitor then applies Landlock by itself, once its files are open.
            cell.command.arg("--no-api");
        }
        if cell.is_jailed() {
            fs::set_permissions(file, Permissions::from_mode(0o644))?;
            cell.take_taps(&config)?;
        }
        Self::start_monitor(cell, config.console, on_warning)
    }

    /// Starts a monitor with an API and no guest, to load a snapshot that lies in its folder.
    pub fn without_guest(mut cell: Cell) -> Result<Self> {
        cell.command.args(["--api-sock", API_SOCKET]);
        cell.allow_only([]);
        Self::start_monitor(cell, Console::Kept, |_| ())
    }

    fn start_monitor(
        mut cell: Cell,
        console: Console,
        on_warning: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        let for_init = format!("{VSOCK_SOCKET}_{VSOCK_PORT}");
        let sockets = [API_SOCKET, VSOCK_SOCKET, &for_init].map(|it| cell.folder.join(it));
        // An earlier monitor may have left them. If one stays, making it anew fails and says why.
        sockets.iter().for_each(|it| drop(fs::remove_file(it)));
        let [.., socket] = sockets;
        let listener = listen(&socket)?;
        if cell.is_jailed() {
            // Nobody but the jail's user can enter the folder.
            fs::set_permissions(socket, Permissions::from_mode(0o666))?;
        }
        cell.command.args(["--level", "Warn"]);
        let mut vm = Self::spawn(cell.command, listener, console, on_warning)?;
        (vm.folder, vm.lease) = (cell.folder, cell.lease);
        Ok(vm)
    }

    /// Starts QEMU, which connects to `socket` on init's behalf.
    pub(crate) fn emulated_host(qemu: Command, socket: &Path) -> Result<Self> {
        // Its warnings are about the emulated processor, and of interest only after a failure.
        let mut vm = Self::spawn(qemu, listen(socket)?, Console::Kept, |_| ())?;
        vm.is_emulated_host = true;
        Ok(vm)
    }

    fn spawn(
        mut command: Command,
        listener: UnixListener,
        console: Console,
        on_warning: impl FnMut(&str) + Send + 'static,
    ) -> Result<Self> {
        let program = command.get_program().to_owned();
        die_with_parent(&mut command)
            .stdin(Stdio::null())
            .stdout(match console {
                Console::Kept => Stdio::piped(),
                Console::Absent => Stdio::null(),
            })
            .stderr(Stdio::piped())
            // Ctrl-C is for us, and must not reach it.
            .process_group(0);
        let mut command = tokio::process::Command::from(command);
        let spawned = command.kill_on_drop(true).spawn();
        let mut process = spawned.context(|| format!("cannot start {program:?}"))?;
        Ok(Self {
            console: (process.stdout.take()).map(|it| tokio::spawn(output::read_console(it))),
            log: (process.stderr.take()).map(|it| tokio::spawn(output::read_log(it, on_warning))),
            process,
            listener: Some(listener),
            folder: PathBuf::new(),
            lease: None,
            is_emulated_host: false,
        })
    }

    /// The monitor's process id, until it has been waited for.
    pub fn pid(&self) -> Option<u32> {
        self.process.id()
    }

    pub(crate) fn is_emulated_host(&self) -> bool {
        self.is_emulated_host
    }

    /// For a monitor that [has an API](VmConfig::has_api). It listens by the time that init connects.
    pub fn api(&self) -> ApiClient {
        ApiClient::new(self.folder.join(API_SOCKET), API_TIMEOUT)
    }

    /// Waits until the API listens.
    pub async fn await_api(&mut self) -> Result<ApiClient> {
        while self.api().connect().is_err() {
            tokio::select! {
                status = self.process.wait() => return Err(ended(status?)),
                () = sleep(Duration::from_millis(2)) => {}
            }
        }
        Ok(self.api())
    }

    /// Waits for the guest's connection. If the process ends first, the error's kind is
    /// `Unavailable`, and [`Vm::end`] tells more.
    pub async fn accept(&mut self) -> Result<UnixStream> {
        let listener = self.listener.as_ref().expect("the guest connects once");
        let (socket, _) = tokio::select! {
            biased;
            accepted = listener.accept() => accepted?,
            status = self.process.wait() => return Err(ended(status?)),
        };
        self.listener = None;
        Ok(socket)
    }

    /// As [`Vm::accept`], for a guest that runs init.
    pub async fn connect(&mut self) -> Result<Connection> {
        self.accept().await.map(Connection::new)
    }

    /// Keeps a jailed monitor from making files. Call it once the monitor is up, and before the guest
    /// runs anything that is not trusted.
    pub fn seal_jail(&self) -> Result<()> {
        self.lease.iter().try_for_each(|it| it.seal(&self.folder))
    }

    /// Stops or continues every thread of the process. The guest's clock runs on.
    pub fn set_frozen(&self, is_frozen: bool) {
        let signal = if is_frozen {
            Signal::STOP
        } else {
            Signal::CONT
        };
        // It has an id only until it has been waited for, so that is never another's.
        if let Some(pid) = self.pid().and_then(|it| Pid::from_raw(it.cast_signed())) {
            let _ = kill_process(pid, signal);
        }
    }

    /// Kills the process without waiting for it.
    pub fn kill(&mut self) {
        let _ = self.process.start_kill();
    }

    /// Gives the process `grace` to end by itself, and then kills it. Returns once it is gone, and with
    /// it its cell and its hold on any device.
    pub async fn end(&mut self, grace: Duration) -> Exit {
        let status = match grace {
            Duration::ZERO => self.process.try_wait().ok().flatten(),
            _ => timeout(grace, self.process.wait())
                .await
                .ok()
                .and_then(Result::ok),
        };
        let _ = self.process.kill().await;
        if let Some(lease) = self.lease.take() {
            let _ = tokio::task::spawn_blocking(move || drop(lease)).await;
        }
        let (log, ending) = result_of(self.log.take()).await;
        Exit {
            status,
            error: ending.and_then(|it| it.error),
            console: result_of(self.console.take()).await.0.into(),
            log: log.0.into(),
        }
    }
}

async fn result_of<T: Default>(task: Option<JoinHandle<T>>) -> T {
    match task {
        Some(task) => task.await.unwrap_or_default(),
        None => T::default(),
    }
}

fn listen(socket: &Path) -> Result<UnixListener> {
    with_short_path(socket, UnixListener::bind)
        .context(|| format!("cannot make the socket {socket:?}"))
        .help("point TMPDIR, or a server's --state-dir, at a local folder")
}

fn ended(status: ExitStatus) -> Error {
    Error::new(format!("the monitor ended ({status})")).with_kind(ErrorKind::Unavailable)
}

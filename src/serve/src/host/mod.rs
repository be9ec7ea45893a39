//! Where the monitors run: each in a jail if that can be had, else in a folder under Landlock.

mod cgroups;
mod files;
#[expect(unsafe_code, reason = "it runs code between fork and exec")]
mod process;
mod state;

use std::fs::{self, File};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::symlink;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use files::Files;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::interface::give_tap;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
pub use state::StateFolder;

use crate::log::{Level, Log};
use crate::{Function, Jailing, Plan, Uplink};

// A monitor's files, in its folder.
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
pub const DISK: &str = "disk";
/// Far more than there are sandboxes at once.
const JAIL_USERS: u64 = 1 << 24;

pub struct Host {
    state: StateFolder,
    jailer: Option<PathBuf>,
    has_landlock: bool,
    cgroup: Option<PathBuf>,
    files: Files,
    last_id: AtomicU64,
}

/// One monitor's place. Dropping it removes that.
pub struct Cell {
    top: PathBuf,
    folder: PathBuf,
    cgroup: Option<PathBuf>,
    user: Option<JailUser>,
}

/// A user that no other jail of this host has, whichever server made that.
struct JailUser {
    id: u32,
    _claim: UnixDatagram,
}

/// Each one's name in a cell, and where it is.
type BootFiles = [(&'static str, PathBuf)];

impl Cell {
    /// The monitor's current folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }
}

impl Drop for Cell {
    fn drop(&mut self) {
        self.cgroup.iter().for_each(|group| cgroups::remove(group));
        let _ = fs::remove_dir_all(&self.top);
    }
}

impl Host {
    pub fn prepare(plan: &Plan, state: StateFolder, log: &Log) -> Result<Self> {
        // Each client and each sandbox takes some.
        let most = getrlimit(Resource::Nofile).maximum;
        let _ = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: most,
                maximum: most,
            },
        );
        let mut host = Self {
            state,
            jailer: plan.jailer.clone(),
            has_landlock: process::has_landlock(),
            cgroup: None,
            files: Files::default(),
            last_id: 0.into(),
        };
        let limited = plan
            .functions
            .iter()
            .find(|function| !function.cgroup.is_empty());
        match (host.try_jail(plan), limited) {
            (Ok(()), _) => host.cgroup = limited.map(|_| host.state.claim_cgroup()).transpose()?,
            (Err(error), Some(function)) => {
                return Err(
                    error.context(format!("the cgroup of \"{}\" needs a jail", function.name))
                );
            }
            (Err(error), None) if plan.jailing == Jailing::Required => {
                return Err(error.context("a jail is required"));
            }
            (Err(error), None) => {
                host.jailer = None;
                log.write(
                    Level::Warning,
                    "not_jailed",
                    json!({"cause": error.in_one_line(), "landlock": host.has_landlock}),
                );
            }
        }
        host.files = Files::open(plan, host.is_jailed())?;
        Ok(host)
    }

    pub fn is_jailed(&self) -> bool {
        self.jailer.is_some()
    }

    pub fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed) + 1
    }

    /// Root in a container may lack a right that a jail needs, so only trying tells.
    fn try_jail(&self, plan: &Plan) -> Result<()> {
        if plan.jailing == Jailing::Off {
            return Err(Error::new("the jailer is turned off").help("leave that setting out"));
        }
        if !rustix::process::geteuid().is_root() {
            return Err(Error::new("only root can make a jail").help("run the server as root"));
        }
        let jailer = self.jailer.as_ref().ok_or_else(|| {
            Error::new("jumpjack-jailer is not installed").help("put it beside jumpjack")
        })?;
        let (_cell, mut command) = self.jail(
            jailer,
            plan,
            0,
            &[(INITRAMFS, plan.initramfs.clone())],
            false,
        )?;
        let output = (command
            .args(["--", "--version"])
            .stdin(Stdio::null())
            .output())
        .context(|| "cannot start the jailer in namespaces of its own")
        .help("give the server CAP_SYS_ADMIN")?;
        if output.status.success() {
            return Ok(());
        }
        let said = String::from_utf8_lossy(&output.stderr);
        let after = |prefix| said.lines().find_map(|line| line.strip_prefix(prefix));
        Err(Error::new(after("error: ").unwrap_or("the jailer failed"))
            .help(after("help: ").unwrap_or("try it by hand")))
    }

    /// First makes the state folder and each of them again, if it is lost. That may take long.
    pub fn boot_files(&self, plan: &Plan, function: &Function) -> Result<Box<BootFiles>> {
        self.state.restore()?;
        let files = [
            (KERNEL, &plan.kernel),
            (INITRAMFS, &plan.initramfs),
            (DISK, &function.disk),
        ];
        let find = |(name, path): (_, &PathBuf)| {
            Ok((
                name,
                self.files.place_of(path, &plan.cache, self.state.path())?,
            ))
        };
        files.into_iter().map(find).collect()
    }

    /// The monitor's own flags can be added to the command.
    pub fn make_cell(
        &self,
        (plan, function): (&Plan, &Function),
        id: u64,
        files: &BootFiles,
        uplink: Option<&Uplink>,
    ) -> Result<(Cell, Command)> {
        let Some(jailer) = &self.jailer else {
            return self.plain_cell(plan, id, files);
        };
        let (mut cell, mut command) = self.jail(jailer, plan, id, files, uplink.is_some())?;
        if let (Some(parent), Some(file)) = (&self.cgroup, function.cgroup.keys().next()) {
            command
                .args([
                    "--cgroup-version",
                    cgroups::version_for(file),
                    "--parent-cgroup",
                ])
                .arg(parent);
            command.args(
                function
                    .cgroup
                    .iter()
                    .map(|(file, value)| format!("--cgroup={file}={value}")),
            );
            cell.cgroup = Some(parent.join(id.to_string()));
        }
        if let Some((Uplink { tap, .. }, user)) = uplink.zip(cell.user.as_ref()) {
            give_tap(tap, user.id, user.id)
                .context(|| format!("cannot give the TAP \"{tap}\" to a jail"))?;
        }
        // The monitor writes to no file, so one that is taken over cannot fill the disk.
        command.args(["--resource-limit", "fsize=0", "--"]);
        Ok((cell, command))
    }

    fn jail(
        &self,
        jailer: &Path,
        plan: &Plan,
        id: u64,
        files: &BootFiles,
        has_network: bool,
    ) -> Result<(Cell, Command)> {
        let top = self
            .state
            .path()
            .join(plan.monitor.file_name().unwrap_or_default())
            .join(id.to_string());
        let claimed = JailUser::claim(plan, id)?;
        let user = claimed.id.to_string();
        let cell = Cell {
            folder: top.join("root"),
            top,
            cgroup: None,
            user: Some(claimed),
        };
        let places: Vec<_> = files
            .iter()
            .map(|(name, file)| (&**file, cell.folder.join(name)))
            .collect();
        (fs::create_dir_all(&cell.folder))
            .and_then(|()| {
                places
                    .iter()
                    .try_for_each(|(_, place)| File::create_new(place).map(drop))
            })
            .context(|| format!("cannot make {:?}", cell.folder))?;
        let mut command = process::tied(jailer);
        process::isolate(&mut command, &places, has_network)?;
        command.args(["--id", &id.to_string(), "--uid", &user, "--gid", &user]);
        command
            .arg("--exec-file")
            .arg(&plan.monitor)
            .arg("--chroot-base-dir")
            .arg(self.state.path());
        Ok((cell, command))
    }

    fn plain_cell(&self, plan: &Plan, id: u64, files: &BootFiles) -> Result<(Cell, Command)> {
        let top = self.state.path().join(id.to_string());
        let cell = Cell {
            folder: top.clone(),
            top,
            cgroup: None,
            user: None,
        };
        (fs::create_dir(&cell.folder))
            .and_then(|()| {
                files
                    .iter()
                    .try_for_each(|(name, file)| symlink(file, cell.folder.join(name)))
            })
            .context(|| format!("cannot make {:?}", cell.folder))?;
        let mut command = process::tied(&plan.monitor);
        command
            .current_dir(&cell.folder)
            .args(["--id", &id.to_string()]);
        if self.has_landlock {
            let allowed = files.iter().map(|file| file.0).chain(["."]);
            command.args(allowed.flat_map(|path| ["--allow-path", path]));
        }
        Ok((cell, command))
    }
}

impl JailUser {
    /// An abstract socket has one owner on the host, and goes with it.
    fn claim(plan: &Plan, sandbox: u64) -> Result<Self> {
        /// It is odd, so that the steps reach every number.
        const STRIDE: usize = 65_537;
        for number in (sandbox..).step_by(STRIDE).take(1 << 16) {
            let id = u32::try_from(number % JAIL_USERS).expect("it is below the count");
            let id = plan.first_jail_user + id;
            let name = SocketAddr::from_abstract_name(format!("jumpjack-jail-user-{id}"))?;
            match UnixDatagram::bind_addr(&name) {
                Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {}
                claim => return Ok(Self { id, _claim: claim? }),
            }
        }
        Err(Error::new("every user for a jail is taken").help("set another first_jail_user"))
    }
}

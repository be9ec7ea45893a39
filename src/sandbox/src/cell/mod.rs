//! Where a monitor runs: in a folder under Landlock, or in a jail.

mod cgroups;
mod files;
#[expect(unsafe_code, reason = "it runs code between fork and exec")]
mod jail;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::{chown, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub use files::HeldFile;
use files::HeldFiles;
use jail::JailUser;
use jumpjack_base::TempFolder;
use jumpjack_error::report::Record;
use jumpjack_error::{Context, Error, ErrorKind, Result};

use crate::config::{SCRATCH_ID, VmConfig};
use crate::network::tap;

/// It is the first flag of the monitor and of the jailer, so that even their first error is a record.
const JSON_LOG: [&str; 2] = ["--log-format", "json"];

/// One monitor's working folder, and the command that starts it there.
pub struct Cell {
    /// More of the monitor's flags can be added to it.
    pub command: Command,
    pub(crate) folder: PathBuf,
    pub(crate) lease: Option<Lease>,
}

/// What a cell has of the host's. Dropping it gives that back.
pub(crate) struct Lease {
    top: PathBuf,
    cgroups: Vec<PathBuf>,
    user: Option<JailUser>,
}

impl Lease {
    /// Keeps a jailed monitor from making files in its `folder`.
    pub(crate) fn seal(&self, folder: &Path) -> Result<()> {
        (self.user.iter().try_for_each(|_| jail::seal(folder))).context(|| "cannot seal the jail")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        (self.cgroups.iter()).for_each(|cgroup| drop(fs::remove_dir(cgroup)));
        let _ = fs::remove_dir_all(&self.top);
    }
}

impl Cell {
    /// For `monitor`, with our own user and environment, in a private folder of the caller's.
    pub fn in_folder(monitor: &Path, folder: &Path) -> Self {
        let mut command = Command::new(monitor);
        command.args(JSON_LOG).current_dir(folder);
        Self {
            command,
            folder: folder.into(),
            lease: None,
        }
    }

    /// Lets a monitor that is not jailed keep `file`, under the same number. It must stay open until that has started.
    pub fn pass(&mut self, file: impl AsFd) {
        crate::child::inherit(&mut self.command, file.as_fd());
    }

    /// The monitor's working folder.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    fn jail_user(&self) -> Option<u32> {
        Some(self.lease.as_ref()?.user.as_ref()?.id)
    }

    pub(crate) fn is_jailed(&self) -> bool {
        self.jail_user().is_some()
    }

    /// Outside a jail, has Landlock keep the monitor to its folder and `files`, if the host has it.
    pub(crate) fn allow_only<'a>(&mut self, files: impl IntoIterator<Item = &'a Path>) {
        if !self.is_jailed() && has_landlock() {
            for path in files.into_iter().chain([Path::new(".")]) {
                self.command.arg("--allow-path").arg(path);
            }
        }
    }

    /// Makes the jail's user the owner of the guest's TAPs.
    pub(crate) fn take_taps(&self, config: &VmConfig) -> Result<()> {
        for interface in &config.description.network_interfaces {
            let name = &interface.host_dev_name;
            (self
                .jail_user()
                .map_or(Ok(()), |user| tap::set_owner(name, user)))
            .context(|| format!("cannot give the TAP \"{name}\" to a jail"))?;
        }
        Ok(())
    }
}

/// Whether this host's kernel offers Landlock.
#[expect(unsafe_code, reason = "rustix lacks this system call")]
pub fn has_landlock() -> bool {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag, the call takes a null pointer and only gives a number.
    unsafe {
        libc::syscall(
            libc::SYS_landlock_create_ruleset,
            0_usize,
            0_usize,
            ASK_VERSION,
        ) > 0
    }
}

/// How to make jails.
pub struct Jailer {
    /// `jumpjack-jailer`.
    pub program: PathBuf,
    /// Each jail has a user and a group of its own, among the 2^24 from this number up.
    pub first_user: u32,
}

impl Jailer {
    /// The usual `first_user`: above the numbers that distributions give to users and to containers.
    pub const FIRST_USER: u32 = 1_900_000_000;
}

/// Makes cells for many monitors under one folder. Those monitors get no environment.
pub struct Cells {
    folder: TempFolder,
    monitor: PathBuf,
    jailer: Option<Jailer>,
    files: HeldFiles,
}

impl Cells {
    /// Its cells are plain folders, until [`Cells::use_jailer`] succeeds.
    pub fn new(folder: TempFolder, monitor: PathBuf) -> Self {
        Self {
            folder,
            monitor,
            jailer: None,
            files: HeldFiles::default(),
        }
    }

    /// Its cells are jails, untried.
    pub fn jails(folder: TempFolder, monitor: PathBuf, jailer: Jailer) -> Self {
        Self {
            jailer: Some(jailer),
            ..Self::new(folder, monitor)
        }
    }

    /// Tries to make a jail, since root in a container may lack a right that one needs. If that works,
    /// every later cell is a jail.
    pub fn use_jailer(&mut self, jailer: Jailer) -> Result<()> {
        let mut cell = self.jail(&jailer, 0, &[("trial".into(), self.monitor.clone())], false)?;
        let output = (cell
            .command
            .args(["--", "--version"])
            .stdin(Stdio::null())
            .output())
        .context(|| "cannot start the jailer in namespaces of its own")
        .help("give the server CAP_SYS_ADMIN")?;
        if output.status.success() {
            self.jailer = Some(jailer);
            return Ok(());
        }
        let mut lines = output.stderr.split(|&byte| byte == b'\n');
        let error = lines.find_map(|line| match serde_json::from_slice(line) {
            Ok(Record::Ending(ending)) => ending.error,
            _ => None,
        });
        Err((error.unwrap_or_else(|| Error::new("the jailer failed"))).help("try it by hand"))
    }

    /// Whether its cells are jails.
    pub fn is_jailed(&self) -> bool {
        self.jailer.is_some()
    }

    /// Call it if any jail is to have a cgroup. Their parent is named after the folder, and goes with it.
    pub fn use_cgroups(&mut self) -> Result<()> {
        self.folder
            .adopt_cgroups(&cgroups::folders(self.parent_cgroup()))
    }

    fn parent_cgroup(&self) -> &Path {
        self.folder.path().file_name().unwrap_or_default().as_ref()
    }

    /// Keeps a file open that guests boot from, to put it back if it is lost. Call it after `use_jailer`.
    pub fn hold(&self, file: &Path) -> Result<HeldFile> {
        self.files.hold(file, self.is_jailed())
    }

    /// Makes the cell `id`, puts the files of `config` in it, and has `config` name them there. A jail
    /// gets a cgroup with the control files `limits`. It may have to copy a lost file, which takes long.
    pub fn make(
        &self,
        id: u64,
        config: &mut VmConfig,
        limits: &BTreeMap<String, String>,
    ) -> Result<Cell> {
        self.folder.restore().help("start the server again")?;
        let mut files = Vec::new();
        for (name, path) in config.files() {
            files.push((name.into(), self.files.place_of(path, self.folder.path())?));
            *path = name.into();
        }
        let Some(jailer) = &self.jailer else {
            return self.plain_cell(id, &files);
        };
        let description = &config.description;
        let mut drives = description.drives.iter();
        if drives.any(|it| it.is_read_only != Some(true) && it.drive_id != SCRATCH_ID) {
            let error = Error::new("a jailed monitor cannot write to a drive");
            return Err(error
                .with_kind(ErrorKind::Unsupported)
                .help("make it read-only"));
        }
        let mut cell = self.jail(
            jailer,
            id,
            &files,
            !description.network_interfaces.is_empty(),
        )?;
        if let Some((file, lease)) = limits.keys().next().zip(cell.lease.as_mut()) {
            lease.cgroups = cgroups::folders(&self.parent_cgroup().join(id.to_string()));
            (cell
                .command
                .args(["--cgroup-version", cgroups::version_for(file)]))
            .arg("--parent-cgroup")
            .arg(self.parent_cgroup())
            .args((limits.iter()).map(|(file, value)| format!("--cgroup={file}={value}")));
        }
        let mut largest = 0;
        if let Some((_, scratch)) = files.iter().find(|it| it.0.ends_with(SCRATCH_ID)) {
            (chown(scratch, cell.jail_user(), cell.jail_user()))
                .context(|| "cannot give the scratch disk to a jail")?;
            largest = scratch.metadata()?.len();
        }
        if !description.shared_folders.is_empty() {
            // RAM that is shared is a file too.
            largest = largest.max(description.machine_config.mem_size_mib << 20);
        }
        // So a monitor that is taken over cannot fill the disk.
        let limit = format!("fsize={largest}");
        (cell.command.args(["--resource-limit", &limit, "--"])).args(JSON_LOG);
        Ok(cell)
    }

    /// `files` are names in the jail, and the files to show under them.
    fn jail(
        &self,
        jailer: &Jailer,
        id: u64,
        files: &[(PathBuf, PathBuf)],
        has_network: bool,
    ) -> Result<Cell> {
        let program = self.monitor.file_name().unwrap_or_default();
        let top = self.folder.path().join(program).join(id.to_string());
        let (user, folder) = (JailUser::claim(jailer.first_user, id)?, top.join("root"));
        let mut command = Command::new(&jailer.program);
        (command.env_clear().args(JSON_LOG))
            .args(["--id", &id.to_string()])
            .args(["--uid", &user.id.to_string(), "--gid", &user.id.to_string()])
            .args(["--exec-file".as_ref(), self.monitor.as_path()])
            .args(["--chroot-base-dir".as_ref(), self.folder.path()]);
        let (cgroups, user) = (Vec::new(), Some(user));
        let lease = Some(Lease { top, cgroups, user });
        let binds: Vec<_> = (files.iter())
            .map(|(name, file)| (file.clone(), folder.join(name)))
            .collect();
        (fs::create_dir_all(&folder))
            .and_then(|()| {
                binds
                    .iter()
                    .try_for_each(|it| File::create_new(&it.1).map(drop))
            })
            .context(|| format!("cannot make {folder:?}"))?;
        jail::isolate(&mut command, &binds, has_network)?;
        Ok(Cell {
            command,
            folder,
            lease,
        })
    }

    fn plain_cell(&self, id: u64, files: &[(PathBuf, PathBuf)]) -> Result<Cell> {
        let top = self.folder.path().join(id.to_string());
        let mut cell = Cell::in_folder(&self.monitor, &top);
        cell.command.env_clear().args(["--id", &id.to_string()]);
        let (cgroups, user) = (Vec::new(), None);
        cell.lease = Some(Lease { top, cgroups, user });
        let link = |(name, file): &(_, _)| symlink(file, cell.folder.join(name));
        (fs::create_dir(&cell.folder).and_then(|()| files.iter().try_for_each(link)))
            .context(|| format!("cannot make {:?}", cell.folder))?;
        Ok(cell)
    }
}

//! Continuing a command on the emulated host, when this one's KVM cannot boot Linux.
//!
//! The first half does all that needs the real host, and writes what is left to do into a private
//! folder. The same program then runs there as `jumpjack continue TASK FOLDER`. The work may hold a
//! seed or credentials, which is why it is no argument.

use std::fs;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use jumpjack_init::protocol::{RELAYED_TAP, disk_device};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Card, Disk, EmulatedHost, Wire};
use crate::config::{SCRATCH_ID, VmConfig};
use crate::folders::SharedFolders;
use crate::terminal::say;

/// What the emulated host needs for itself, beside its microVMs.
const OWN_MEMORY_MIB: u32 = 768;
const WORK_FILE: &str = "work.json";

/// The commands that can be continued.
#[derive(Clone, Copy, ValueEnum)]
pub enum Task {
    /// `jumpjack run`
    Run,
    /// `jumpjack serve`
    Serve,
    /// `jumpjack doctor --self-test`
    SelfTest,
}

/// A hand-off that is being prepared.
pub struct HandOff {
    /// The caller adds the files, ports and folder that its second half needs.
    pub host: EmulatedHost,
}

impl HandOff {
    /// Tells the user the `reason`. The host has room for guests with `guest_mib` in all.
    pub fn announce(reason: &Error, guest_mib: u32) -> Self {
        say(format_args!(
            "jumpjack: using the emulated host, which is slow: {reason}"
        ));
        let host = EmulatedHost {
            cpus: 1,
            memory_mib: guest_mib.saturating_add(OWN_MEMORY_MIB),
            ..EmulatedHost::default()
        };
        Self { host }
    }

    /// Takes the files and devices of one microVM along, and has `config` name them as they are there.
    /// The root is read where it lies. The other files become disks, and the `wire`, which has an MTU, is bridged.
    pub fn carry(&mut self, config: &mut VmConfig, wire: Option<(Wire, i32)>) -> Result<()> {
        let description = &mut config.description;
        let drives = description.drives.iter_mut().enumerate().skip(1);
        let files = drives.filter(|(place, _)| !config.served.contains(place));
        for (index, (_, drive)) in files.enumerate() {
            let image = drive.path_on_host.replace(disk_device(index).into());
            self.host.disks.push(Disk {
                image: image.unwrap_or_default(),
                is_read_only: drive.is_read_only == Some(true),
                is_kept: drive.drive_id != SCRATCH_ID,
            });
        }
        for interface in &mut description.network_interfaces {
            interface.host_dev_name = RELAYED_TAP.into();
        }
        self.host.card = wire.map(|(wire, mtu)| Card { wire, mtu });
        (self.host.needed_files).extend(config.files().map(|(_, path)| path.clone()));
        config.check_paths()
    }

    /// Shares `folders` with the emulated host, and has them name their places there.
    pub fn carry_folders(&mut self, folders: &mut SharedFolders) {
        self.host.folders = folders.relay();
        self.host.needed_files.push(folders.virtiofsd.clone());
    }

    /// Runs the second half of `task`, which finds `work` in `folder`, and returns its status. Unless
    /// that is the writable folder, what the second half writes there stays on the emulated host.
    pub fn run(mut self, task: Task, work: &impl Serialize, folder: &TempFolder) -> Result<u8> {
        let program = std::env::current_exe().context(|| "cannot find the jumpjack program")?;
        let work = (serde_json::to_vec(work).map_err(Error::new))
            .help("rename the file whose path is not UTF-8")?;
        folder.write(WORK_FILE, &work)?;
        self.host.needed_files.push(program.clone());
        let task = task.to_possible_value().expect("none is skipped");
        let words = [
            program,
            "continue".into(),
            task.get_name().into(),
            folder.path().into(),
        ];
        let command = words.map(PathBuf::into_os_string).into();
        self.host
            .run(command, TempFolder::under(folder.path(), "")?)
    }
}

/// In the second half: the work that the first has left in `folder`.
pub fn received<T: DeserializeOwned>(folder: &Path) -> Result<T> {
    let read = || serde_json::from_slice(&fs::read(folder.join(WORK_FILE))?).map_err(Error::new);
    read().context(|| format!("cannot read the work in {folder:?}"))
}

//! Boots a microVM whose files are all prepared.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use jumpjack_error::Result;
use jumpjack_init::job::VSOCK_PORT;

use super::config;
use crate::scratch::{self, Scratch};
use crate::session::{Hypervisor, Session};
use crate::trace::{Recording, Report};

#[derive(clap::Args)]
pub struct Boot {
    pub monitor: PathBuf,
    /// Holds the configuration and the initramfs.
    pub folder: PathBuf,
    /// The program that the guest is to run, for messages.
    pub program: OsString,
    #[arg(long)]
    pub trace: bool,
    #[command(flatten)]
    pub report: Report,
}

impl Boot {
    /// `boot_files` is the owner of `folder`, unless that is another process.
    pub fn run(self, boot_files: Option<Scratch>, has_user_devices: bool) -> Result<u8> {
        let mut command = Command::new(&self.monitor);
        command
            .current_dir(&self.folder)
            .args(["--no-api", "--config-file", config::FILE])
            .args(["--level", "Warn", "--show-level"]);
        let socket = format!("{}_{VSOCK_PORT}", config::VSOCK_SOCKET);
        let listener = scratch::listen_in(&self.folder, &socket)?;
        let recording = (self.trace.then(|| Recording::start(&mut command))).transpose()?;
        let session = Session {
            hypervisor: Hypervisor::Monitor,
            command,
            listener,
            boot_files,
            program: self.program,
            forwards: Vec::new(),
            has_user_devices,
        };
        let status = session.run();
        // The trace of a boot that failed shows how far it came.
        let shown = recording.map_or(Ok(()), |it| self.report.show(&it.finish()?));
        status.and_then(|status| shown.map(|()| status))
    }

    /// The command with which `launcher` does the same.
    pub fn into_command(self, launcher: PathBuf) -> Vec<OsString> {
        let mut command = vec![launcher.into(), "boot".into()];
        command.extend(self.trace.then(|| "--trace".into()));
        command.extend(self.report.arguments());
        let (monitor, folder) = (self.monitor.into(), self.folder.into());
        command.extend(["--".into(), monitor, folder, self.program]);
        command
    }
}

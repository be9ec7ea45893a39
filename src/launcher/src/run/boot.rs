//! Boots a microVM whose files are all prepared.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use jumpjack_error::Result;
use jumpjack_init::job::VSOCK_PORT;

use super::config;
use crate::scratch::{self, Scratch};
use crate::session::{Hypervisor, Session};

#[derive(clap::Args)]
pub struct Boot {
    pub monitor: PathBuf,
    /// Holds the configuration and the initramfs.
    pub folder: PathBuf,
    /// The program that the guest is to run, for messages.
    pub program: OsString,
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
        let session = Session {
            hypervisor: Hypervisor::Monitor,
            command,
            listener: scratch::listen_in(&self.folder, &socket)?,
            boot_files,
            program: self.program,
            forwards: Vec::new(),
            has_user_devices,
        };
        session.run()
    }

    /// The command with which `launcher` does the same.
    pub fn into_command(self, launcher: PathBuf) -> Vec<OsString> {
        let Self {
            monitor,
            folder,
            program,
        } = self;
        vec![
            launcher.into(),
            "boot".into(),
            "--".into(),
            monitor.into(),
            folder.into(),
            program,
        ]
    }
}

//! The part of `run` that needs KVM, and so may take place on the emulated host.

use std::ffi::OsString;
use std::path::Path;

use jumpjack_base::TempFolder;
use jumpjack_error::{Result, printable};
use jumpjack_sandbox::protocol::{Process, Setup};
use jumpjack_sandbox::terminal::say;
use jumpjack_sandbox::{Cell, Session, Vm, VmConfig};
use serde::{Deserialize, Serialize};

use crate::trace::{Recording, Report};

#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub monitor: OsString,
    pub config: VmConfig,
    pub setup: Setup,
    pub process: Process,
    pub trace: Option<Report>,
}

impl Boot {
    /// `folder` holds the initramfs. `boot_files` is its owner, unless that is another process.
    pub fn run(self, folder: &Path, boot_files: Option<TempFolder>) -> Result<u8> {
        let session = Session {
            setup: self.setup,
            process: self.process,
            forwards: Vec::new(),
            boot_files,
        };
        let mut recording = None;
        let status = session.run(|| {
            let mut cell = Cell::in_folder(self.monitor.as_ref(), folder);
            if self.trace.is_some() {
                recording = Some(Recording::start(&mut cell.command)?);
            }
            Vm::boot(cell, self.config, |text| {
                say(format_args!("warning: {}", printable(text)))
            })
        });
        // The trace of a boot that failed shows how far it came.
        let show = |(report, recording): (Report, Recording)| report.show(&recording.finish()?);
        let shown = self.trace.zip(recording).map_or(Ok(()), show);
        status.and_then(|status| shown.map(|()| status))
    }
}

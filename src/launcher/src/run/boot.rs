//! The part of `run` that needs KVM, and so may take place on the emulated host.

use std::ffi::OsString;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use jumpjack_base::TempFolder;
use jumpjack_error::{Result, printable};
use jumpjack_sandbox::emulated::Bridge;
use jumpjack_sandbox::folders::SharedFolders;
use jumpjack_sandbox::protocol::{Process, Setup};
use jumpjack_sandbox::terminal::say;
use jumpjack_sandbox::verified::SealedKernel;
use jumpjack_sandbox::{Cell, Session, TimeLimit, Vm, VmConfig};
use jumpjack_trace::{Recording, Report};
use serde::{Deserialize, Serialize};

/// How long the monitor's last warnings may wait for a reader.
const LAST_WARNINGS: Duration = Duration::from_secs(2);

#[derive(Serialize, Deserialize)]
pub struct Boot {
    pub monitor: OsString,
    pub config: VmConfig,
    pub setup: Setup,
    pub process: Process,
    pub time_limit: Option<TimeLimit>,
    pub folders: SharedFolders,
    pub trace: Option<Report>,
    /// That of a verified image. The config names it by its descriptor.
    #[serde(skip)]
    pub kernel: Option<SealedKernel>,
}

impl Boot {
    pub fn run_on_emulated_host(self, folder: &Path) -> Result<u8> {
        let mut bridged = Vec::new();
        if !self.config.served.is_empty() {
            let bridge = Bridge::listen()?;
            for socket in self.config.sockets().map(|it| folder.join(it)) {
                bridged.push(bridge.open(&socket, &socket)?);
            }
        }
        self.run(folder, None)
    }

    /// `folder` holds the initramfs. `boot_files` is its owner, unless that is another process.
    pub fn run(self, folder: &Path, boot_files: Option<TempFolder>) -> Result<u8> {
        let session = Session {
            setup: self.setup,
            process: self.process,
            forwards: Vec::new(),
            offers: None,
            boot_files,
            time_limit: self.time_limit,
            helpers: self.folders.serve(folder)?,
        };
        // On a thread of their own, so that a full standard error holds up no signal or timer.
        let ((warnings, to_print), (done, printed)) = (mpsc::channel(), mpsc::channel());
        let print = move || {
            (to_print.iter()).for_each(|text| say(format_args!("warning: {text}")));
            done.send(())
        };
        thread::Builder::new().spawn(print)?;
        let mut recording = None;
        let status = session.run(|| {
            let mut cell = Cell::in_folder(self.monitor.as_ref(), folder);
            self.kernel.iter().for_each(|it| cell.pass(it));
            if self.trace.is_some() {
                recording = Some(Recording::start(&mut cell.command)?);
            }
            Vm::boot(cell, self.config, move |text| {
                let _ = warnings.send(printable(text));
            })
        });
        let _ = printed.recv_timeout(LAST_WARNINGS);
        // The trace of a boot that failed shows how far it came.
        let show = |(report, recording): (Report, Recording)| report.show(&recording.finish()?);
        let shown = self.trace.zip(recording).map_or(Ok(()), show);
        status.and_then(|status| shown.map(|()| status))
    }
}

//! Where a boot's time goes: recording the monitor's phases and the guest's markers, and showing them.
#![forbid(unsafe_code)]

mod markers;
mod perf;
mod perfetto;
mod recording;
mod timeline;
mod waterfall;

use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_error::{Context, Result};
use jumpjack_sandbox::child::signal_on_parent_death;
use jumpjack_sandbox::terminal::say;
use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use markers::NamedMarker;
pub use perf::run_under_perf;
pub use recording::Recording;
pub use timeline::Timeline;

/// What to make of a trace.
#[derive(clap::Args, Clone, Serialize, Deserialize)]
pub struct Report {
    /// Also write the trace in a form that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace_output: Option<PathBuf>,
    /// Name a marker of your own, such as 0x40=ready; may be repeated
    #[arg(long, value_name = "BYTE=NAME")]
    marker: Vec<NamedMarker>,
}

/// Runs a `jumpjack-vmm` that takes the timestamps itself, and returns its status too.
pub fn run(monitor: &[OsString]) -> Result<(u8, Timeline)> {
    let mut command = Command::new(&monitor[0]);
    let recording = Recording::start(&mut command)?;
    let status = run_to_end(command.args(&monitor[1..]))?;
    Ok((status, recording.finish()?))
}

impl Report {
    /// Whether any of its options is given.
    pub fn is_asked_for(&self) -> bool {
        self.trace_output.is_some() || !self.marker.is_empty()
    }

    /// Fails now, and not after the boot, if the file cannot be written.
    pub fn check(&self) -> Result<()> {
        let open = |path| File::options().append(true).create(true).open(path);
        (self.trace_output.iter()).try_for_each(|path| writing(path, open(path).map(drop)))
    }

    /// Prints the trace, and saves it.
    pub fn show(&self, timeline: &Timeline) -> Result<()> {
        let steps = markers::steps(timeline, &self.marker);
        waterfall::lines(timeline, &steps).iter().for_each(say);
        self.save(perfetto::document(timeline, &steps).to_string().as_bytes())
    }

    /// Writes the file, if one is asked for.
    pub fn save(&self, document: &[u8]) -> Result<()> {
        let write = |path| File::create(path)?.write_all(document);
        (self.trace_output.iter()).try_for_each(|path| writing(path, write(path)))
    }
}

fn writing(path: &Path, result: std::io::Result<()>) -> Result<()> {
    result
        .context(|| format!("cannot write the trace to {path:?}"))
        .help("name a file in a folder that you can write to")
}

/// Returns the status that a shell would give. A signal ends the command, so that a guest that
/// runs for ever can be traced too.
fn run_to_end(command: &mut Command) -> Result<u8> {
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    // perf passes this signal on to the monitor, and would leave it running if it were killed.
    let mut child = signal_on_parent_death(Signal::TERM, command)
        .spawn()
        .context(|| format!("cannot start {:?}", command.get_program()))
        .help("check that it is installed and on the path")?;
    let (process, watching) = (Pid::from_child(&child), signals.handle());
    std::thread::spawn(move || {
        for _ in &mut signals {
            let _ = kill_process(process, Signal::TERM);
        }
    });
    let status = child.wait()?;
    watching.close();
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| code.try_into().ok()).unwrap_or(1))
}

//! The monitors that a benchmark sets side by side.

use std::path::{Path, PathBuf};

use jumpjack_tests::{Stage, programs};

#[derive(clap::Args)]
pub struct Monitors {
    /// The monitor under test [default: a release build of jumpjack-vmm]
    #[arg(long, value_name = "MONITOR", value_parser = program)]
    monitor: Option<PathBuf>,
    /// A monitor with Firecracker's flags and API, to measure beside it
    #[arg(long, value_name = "MONITOR", value_parser = program)]
    peer: Option<PathBuf>,
}

/// On the emulated host the current folder is another, so a path is checked only where it was given.
fn program(text: &str) -> Result<PathBuf, &'static str> {
    if crate::host::is_second_half() || Path::new(text).is_file() {
        return std::path::absolute(text).map_err(|_| "the current folder is gone");
    }
    Err("there is no such file; give the program's path")
}

impl Monitors {
    /// Their names on a stage and in a report, the one under test first.
    pub fn names(&self) -> &'static [&'static str] {
        &["monitor", "peer"][..1 + usize::from(self.peer.is_some())]
    }

    pub fn put_on(&self, stage: &Stage) {
        let monitor = self.monitor.as_ref().unwrap_or_else(|| &programs().monitor);
        for (name, path) in self
            .names()
            .iter()
            .zip([monitor].into_iter().chain(&self.peer))
        {
            println!("{name}: {}", path.display());
            stage.link(name, path);
        }
    }
}

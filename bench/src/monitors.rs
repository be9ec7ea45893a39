//! The monitors that a benchmark sets side by side.

use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_tests::{Api, Running, Stage, programs};
use serde_json::{Value, json};

#[derive(clap::Args)]
pub struct Monitors {
    /// The monitor under test [default: a release build of jumpjack-vmm]
    #[arg(long, value_name = "MONITOR", value_parser = program)]
    monitor: Option<PathBuf>,
    /// A monitor with Firecracker's flags and API, to measure beside it; may be repeated
    #[arg(long, value_name = "MONITOR", value_parser = program)]
    peer: Vec<PathBuf>,
}

/// A peer, with one setting of its huge pages.
pub struct Rival {
    /// Its name on the stage.
    pub program: String,
    pub is_transparent: bool,
}

/// On the emulated host the current folder is another, so a path is checked only where it was given.
fn program(text: &str) -> Result<PathBuf, &'static str> {
    if crate::host::is_second_half() || Path::new(text).is_file() {
        return std::path::absolute(text).map_err(|_| "the current folder is gone");
    }
    Err("there is no such file; give the program's path")
}

/// The name on a stage of the monitor under test.
pub const OURS: &str = "monitor";

impl Monitors {
    /// Their names on a stage and in a report, the one under test first.
    pub fn names(&self) -> Vec<String> {
        let peers = (1..=self.peer.len()).map(|number| format!("peer{number}"));
        [OURS.into()].into_iter().chain(peers).collect()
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

    /// Each peer as it is by default and, if its API takes that, with transparent huge pages.
    pub fn rivals(&self, stage: &Stage) -> Vec<Rival> {
        let mut rivals = Vec::new();
        for program in self.names().into_iter().skip(1) {
            let (_running, api) = listening(stage, &program, "trial", &[]);
            let machine =
                json!({"vcpu_count": 1, "mem_size_mib": 256, "huge_pages": "Transparent"});
            let is_taken = api.put("/machine-config", machine).status == 204;
            rivals.extend(
                [false, true][..=is_taken.into()]
                    .iter()
                    .map(|&is_transparent| Rival {
                        program: program.clone(),
                        is_transparent,
                    }),
            );
        }
        rivals
    }
}

impl Rival {
    pub fn label(&self) -> String {
        let pages = if self.is_transparent {
            ", transparent pages"
        } else {
            ""
        };
        format!("{}{pages}", self.program)
    }

    /// `config`, with its setting.
    pub fn adapt(&self, mut config: Value) -> Value {
        if self.is_transparent {
            config["machine-config"]["huge_pages"] = "Transparent".into();
        }
        config
    }
}

/// Starts the stage's `program` with an API, and waits until it listens. Its files begin with `name`.
pub fn listening<'a>(
    stage: &'a Stage,
    program: &str,
    name: &str,
    flags: &[String],
) -> (Running<'a>, Api) {
    let api = Api::at(stage.path(&format!("{name}.api")));
    let _ = std::fs::remove_file(api.socket());
    let mut command = Command::new(stage.path(program));
    command.arg("--api-sock").arg(api.socket()).args(flags);
    let mut running = Running::spawn(stage, &format!("{name}."), &mut command);
    if crate::watch::connect(api.socket(), &mut running.child).is_none() {
        panic!("the {program} never listened: {}", running.outcome());
    }
    (running, api)
}

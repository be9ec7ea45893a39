//! The half of `bench/run` that boots: a job on each line of input, an answer on each line of output.

use std::fs::{self, File};
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use jumpjack_bench::{END_MARK, MARK};
use jumpjack_telemetry::trace;
use jumpjack_tests::{Stage, eventually};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::host::{self, Clock};
use crate::{page_cache, watch};

#[derive(clap::Args)]
pub struct Options {
    /// Boot on the emulated host, with a clock that counts instructions
    #[arg(long)]
    emulated: bool,
}

/// Files are named as they lie in the current folder.
#[derive(Deserialize)]
struct Job {
    monitor: String,
    config: Value,
    /// All that the boot reads, the monitor included.
    files: Vec<String>,
    is_cold: bool,
    is_traced: bool,
    /// Whether the guest has more to say after its first mark.
    runs_to_end: bool,
    patience_s: u64,
}

pub fn run(options: &Options) -> bool {
    if options.emulated && !host::is_emulated_half() {
        let mut command = host::emulated(1, Clock::Instructions);
        let this = std::env::current_exe().expect("this program has a path");
        // A guest that spins would keep QEMU busy for hours after `bench/run` was killed.
        set_parent_process_death_signal(Some(Signal::KILL)).expect("it is a signal");
        let error = command.arg(this).args(["boots", "--emulated"]).exec();
        panic!("cannot start the launcher: {error}");
    }
    let clock = match (options.emulated, trace::clock_is_emulated()) {
        (true, _) => "instructions",
        (false, true) => "emulated",
        (false, false) => "native",
    };
    println!("{}", json!({"clock": clock}));
    host::in_memory(|stage| {
        for line in io::stdin().lines().map_while(Result::ok) {
            let job: Job = serde_json::from_str(&line).expect("a job");
            let answer = job.files_for(stage, options.emulated);
            let answer = answer.map_err(|error| error.to_string());
            let answer = answer.and_then(|folder| job.boot(stage, &folder));
            println!("{}", answer.unwrap_or_else(|error| json!({"error": error})));
        }
    });
    true
}

impl Job {
    /// Returns their folder. The emulated host gets copies, so that no shared folder is measured.
    fn files_for(&self, stage: &Stage, is_emulated: bool) -> io::Result<PathBuf> {
        for name in &self.files {
            if is_emulated {
                if !stage.path(name).exists() {
                    fs::copy(name, stage.path(name))?;
                }
            } else if self.is_cold {
                page_cache::evict(Path::new(name))?;
            } else {
                // A cold case may just have evicted it.
                io::copy(&mut File::open(name)?, &mut io::sink())?;
            }
        }
        if is_emulated {
            Ok(stage.folder().into())
        } else {
            std::env::current_dir()
        }
    }

    fn boot(&self, stage: &Stage, folder: &Path) -> Result<Value, String> {
        stage.write("config.json", self.config.to_string());
        stage.write("trace", "");
        let mut command = Command::new(folder.join(&self.monitor));
        command
            .current_dir(folder)
            .args(["--no-api", "--config-file"]);
        command.arg(stage.path("config.json"));
        if self.is_traced {
            command.arg("--trace-file").arg(stage.path("trace"));
        }
        let last = if self.runs_to_end { END_MARK } else { MARK };
        let origin = trace::now();
        let watched = watch::until(last, &mut command, Duration::from_secs(self.patience_s))?;
        let read_trace = || fs::read_to_string(stage.path("trace")).expect("it was written above");
        if self.is_traced {
            // The guest can be quicker than the thread that has started it.
            eventually("the monitor's last phase", || {
                read_trace().contains("launch").then_some(())
            });
        }
        let events = read_trace();
        let events = events.lines().flat_map(serde_json::from_str::<Value>);
        Ok(json!({
            "origin_ns": origin.as_nanos(),
            "took_ns": watched.took.as_nanos(),
            "cpu_ns": watched.cpu_time.as_nanos(),
            "trace": events.collect::<Vec<_>>(),
            "console": String::from_utf8_lossy(&watched.console),
        }))
    }
}

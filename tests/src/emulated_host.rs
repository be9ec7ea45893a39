//! An emulated host that runs one test after another, since its boot takes longer than most of them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Lines, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::{Mutex, Once};

use tempfile::TempDir;

use crate::stage::{STAGE_VARIABLE, with_test_environment};
use crate::{programs, wait_for};

/// Answers each request with the test's exit status.
const SCRIPT: &str = r#"
while read -r stage test; do
    (cd "$stage" && export "$1=$PWD" && exec "$0" --include-ignored --exact "$test") </dev/null >report 2>&1
    echo $?
done"#;

static IDLE: Mutex<Vec<EmulatedHost>> = Mutex::new(Vec::new());

pub struct EmulatedHost {
    launcher: Child,
    statuses: Lines<BufReader<ChildStdout>>,
    cpus: u8,
    folder: TempDir,
}

impl EmulatedHost {
    /// One on which nothing has run.
    pub fn fresh(cpus: u8) -> Self {
        Self::forwarding(cpus, &[])
    }

    /// A fresh one, to whose loopback these ports of ours lead.
    pub fn forwarding(cpus: u8, ports: &[u16]) -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let errors = File::create(folder.path().join("errors")).expect("the folder is writable");
        let mut launcher = with_test_environment(&mut Command::new(&programs().launcher))
            .arg("emulate")
            .args(ports.iter().map(|it| format!("--forward={it}")))
            .args(["--cpus", &cpus.to_string(), "--", "sh", "-c", SCRIPT])
            .arg(std::env::current_exe().expect("the test has a path"))
            .arg(STAGE_VARIABLE)
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors)
            .spawn()
            .expect("the launcher starts");
        let statuses = BufReader::new(launcher.stdout.take().expect("it is piped")).lines();
        Self {
            launcher,
            statuses,
            cpus,
            folder,
        }
    }

    /// One that an earlier test has left, else a fresh one.
    pub fn any(cpus: u8) -> Self {
        let mut idle = IDLE.lock().expect("no holder panics");
        let found = idle.iter().position(|host| host.cpus == cpus);
        found.map_or_else(|| Self::fresh(cpus), |index| idle.swap_remove(index))
    }

    /// Leaves it for a later test.
    pub fn keep(self) {
        extern "C" fn end_all() {
            IDLE.lock().expect("no holder panics").clear();
        }
        static REGISTERED: Once = Once::new();
        // SAFETY: the handler takes no arguments and lasts as long as the program.
        REGISTERED.call_once(|| assert_eq!(unsafe { libc::atexit(end_all) }, 0));
        IDLE.lock().expect("no holder panics").push(self);
    }

    /// The only folder that both hosts can write. Stages go directly into it.
    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    /// Runs `test` of this program, which must pass, and returns what it printed. If the host
    /// freezes, the launcher ends it and says so.
    pub fn run(&mut self, test: &str, stage: &Path) -> String {
        let stage = stage.file_name().expect("it has a name").display();
        let requests = self.launcher.stdin.as_mut().expect("it is piped");
        // If the launcher has ended, its errors say why.
        let _ = writeln!(requests, "{stage} {test}");
        let status = self
            .statuses
            .next()
            .and_then(Result::ok)
            .unwrap_or_else(|| {
                // Its message is whole only once it has ended.
                let _ = self.launcher.wait();
                "its host's end".into()
            });
        let report = self.read("report") + &self.read("errors");
        assert!(status == "0", "{test} ended with {status}:\n{report}");
        report
    }

    fn read(&self, name: &str) -> String {
        let bytes = fs::read(self.folder().join(name)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }
}

impl Drop for EmulatedHost {
    fn drop(&mut self) {
        // The script ends with its input, and the launcher then removes its own files.
        drop(self.launcher.stdin.take());
        wait_for(|| self.launcher.try_wait().transpose());
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

/// The launcher, made to see a processor without virtualization, so that it falls back on any host.
pub fn falling_back() -> Command {
    let script = r#"mount --bind /dev/null /proc/cpuinfo && exec "$0" "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script]);
    command.arg(&programs().launcher);
    command
}

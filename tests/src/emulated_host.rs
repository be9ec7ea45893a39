//! An emulated host that runs one test after another, since its boot takes longer than most of them.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::programs;
use crate::stage::{STAGE_VARIABLE, with_test_environment};

/// Keeps the file `pulse` growing, and answers each request with the test's exit status.
const SCRIPT: &str = r#"
while echo >>pulse; do sleep 10; done >/dev/null 2>&1 &
while read -r stage test; do
    (cd "$stage" && export "$1=$PWD" && exec "$0" --exact "$test") </dev/null >report 2>&1
    echo $?
done"#;
const SILENCE: Duration = Duration::from_secs(180);

static IDLE: Mutex<Vec<EmulatedHost>> = Mutex::new(Vec::new());

pub struct EmulatedHost {
    launcher: Child,
    statuses: Receiver<String>,
    folder: TempDir,
}

impl EmulatedHost {
    /// One on which nothing has run.
    pub fn fresh() -> Self {
        let folder = tempfile::tempdir().expect("a temporary folder");
        let errors = File::create(folder.path().join("errors")).expect("the folder is writable");
        let mut launcher = with_test_environment(&mut Command::new(&programs().launcher))
            .args(["emulate", "--", "sh", "-c", SCRIPT])
            .arg(std::env::current_exe().expect("the test has a path"))
            .arg(STAGE_VARIABLE)
            .current_dir(&folder)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(errors)
            .spawn()
            .expect("the launcher starts");
        let lines = BufReader::new(launcher.stdout.take().expect("it is piped")).lines();
        let (sender, statuses) = channel();
        thread::spawn(move || (lines.map_while(Result::ok)).try_for_each(|line| sender.send(line)));
        Self {
            launcher,
            statuses,
            folder,
        }
    }

    /// One that an earlier test has left, else a fresh one.
    pub fn any() -> Self {
        let idle = IDLE.lock().expect("no holder panics").pop();
        idle.unwrap_or_else(Self::fresh)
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

    /// Runs `test` of this program, which must pass, and returns what it printed. Gives nothing if the
    /// host hangs: QEMU 7.2 does that now and then under a nested guest, and no timeout inside it can fire.
    pub fn run(&mut self, test: &str, stage: &Path) -> Option<String> {
        let stage = stage.file_name().expect("it has a name").display();
        let requests = self.launcher.stdin.as_mut().expect("it is piped");
        // If the launcher has ended, its errors say why.
        let _ = writeln!(requests, "{stage} {test}");
        let (mut last, mut changed) = (String::new(), Instant::now());
        let status = loop {
            match self.statuses.recv_timeout(Duration::from_secs(5)) {
                Ok(status) => break status,
                Err(RecvTimeoutError::Disconnected) => break "its host's end".to_owned(),
                Err(RecvTimeoutError::Timeout) => {}
            }
            // Before the first beat, the launcher may be fetching a kernel.
            let beat = self.read("pulse");
            if beat.is_empty() || beat != last {
                (last, changed) = (beat, Instant::now());
            } else if changed.elapsed() > SILENCE {
                self.launcher.kill().expect("it is our child");
                return None;
            }
        };
        let report = self.read("report") + &self.read("errors");
        assert!(status == "0", "{test} ended with {status}:\n{report}");
        Some(report)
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
        let start = Instant::now();
        while matches!(self.launcher.try_wait(), Ok(None)) && start.elapsed() < SILENCE {
            thread::sleep(Duration::from_millis(20));
        }
        let _ = self.launcher.kill();
        let _ = self.launcher.wait();
    }
}

//! Starts the launcher, follows its output, and checks that it leaves nothing behind.

use std::ffi::OsStr;
use std::fs;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdin, Command, Stdio};
use std::sync::{Arc, Mutex, Once};
use std::thread::{self, JoinHandle};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const FALLBACK_NOTICE: &str = "jumpjack: using the emulated host";

/// The launcher, with its three streams piped.
pub fn jumpjack(action: &str) -> Command {
    static HOST_KERNEL: Once = Once::new();
    let launcher = &jumpjack_tests::programs().launcher;
    // Fetching is announced on standard error, which some tests expect to be empty.
    HOST_KERNEL.call_once(|| {
        let report = jumpjack_at(launcher, "doctor").output().unwrap().stdout;
        if String::from_utf8_lossy(&report).contains("will be fetched") {
            jumpjack_tests::output_of(jumpjack_at(launcher, "emulate").arg("true"));
        }
    });
    jumpjack_at(launcher, action)
}

pub fn jumpjack_at(program: &Path, action: &str) -> Command {
    let mut command = Command::new(program);
    command
        .arg(action)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

/// `jumpjack run`, with its defaults in the cache.
pub fn run() -> Command {
    static DEFAULTS: Once = Once::new();
    DEFAULTS.call_once(|| {
        jumpjack_tests::kernel("microvm");
        jumpjack_tests::busybox();
    });
    jumpjack("run")
}

/// The copy under the launcher's prefix, if one was installed, else the one in the cache.
pub fn default_kernel() -> PathBuf {
    let built = jumpjack_tests::kernel("microvm");
    let installed = jumpjack_tests::programs()
        .folder
        .with_file_name("share/jumpjack/microvm");
    installed
        .canonicalize()
        .or_else(|_| built.canonicalize())
        .unwrap()
}

pub fn is_native() -> bool {
    jumpjack("doctor")
        .arg("--native")
        .status()
        .unwrap()
        .success()
}

pub trait CommandExt {
    /// Ends the arguments with a shell script as the command.
    fn script(&mut self, script: &str) -> &mut Self;
    fn launch(&mut self) -> Launch;
    fn outcome(&mut self) -> Outcome {
        self.launch().finish()
    }
}

impl CommandExt for Command {
    fn script(&mut self, script: &str) -> &mut Self {
        self.args(["--", "sh", "-c", script])
    }

    fn launch(&mut self) -> Launch {
        let mut launch = Launch::unwatched(self);
        launch.stdout = launch
            .child
            .stdout
            .take()
            .map(Capture::of)
            .unwrap_or_default();
        launch
    }
}

/// All that has come from a stream so far.
#[derive(Default)]
pub struct Capture {
    bytes: Arc<Mutex<Vec<u8>>>,
    reader: Option<JoinHandle<()>>,
}

impl Capture {
    pub fn of(mut stream: impl Read + Send + 'static) -> Self {
        let bytes = Arc::<Mutex<Vec<u8>>>::default();
        let shared = bytes.clone();
        let reader = thread::spawn(move || {
            let mut buffer = [0; 65536];
            while let Ok(count @ 1..) = stream.read(&mut buffer) {
                shared.lock().unwrap().extend(&buffer[..count]);
            }
        });
        Self {
            bytes,
            reader: Some(reader),
        }
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes.lock().unwrap()).into_owned()
    }

    fn finish(&mut self) -> Vec<u8> {
        if let Some(reader) = self.reader.take() {
            reader.join().unwrap();
        }
        self.bytes.lock().unwrap().clone()
    }
}

/// A running launcher.
pub struct Launch {
    pub child: Child,
    pub stdout: Capture,
    stderr: Capture,
    /// Its `TMPDIR`, which also marks every process that it starts.
    temporary: TempDir,
}

impl Launch {
    /// Leaves standard output to the caller.
    pub fn unwatched(command: &mut Command) -> Self {
        // Longer than a socket's path may be, and awkward for any option syntax.
        let prefix = format!("a, b:{}", "c".repeat(110));
        let temporary = TempDir::with_prefix(prefix).unwrap();
        let mut child = command.env("TMPDIR", temporary.path()).spawn().unwrap();
        let stderr = child.stderr.take().map(Capture::of).unwrap_or_default();
        Self {
            child,
            stdout: Capture::default(),
            stderr,
            temporary,
        }
    }

    pub fn stdin(&mut self) -> ChildStdin {
        self.child.stdin.take().unwrap()
    }

    /// Gives it `bytes` and an end of file, as fast as it takes them.
    pub fn feed(&mut self, bytes: Vec<u8>) {
        let mut stdin = self.stdin();
        thread::spawn(move || stdin.write_all(&bytes));
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn await_output(&mut self, text: &str) {
        self.await_state(text, |launch| launch.stdout.text().contains(text));
    }

    /// Waits until QEMU or the monitor has been started, and returns it.
    pub fn await_hypervisor(&mut self) -> Pid {
        // The name would not do: QEMU is first run only for its version.
        self.await_any_of(&["\0-nodefaults\0", "\0--config-file\0"])
    }

    /// Waits for a process of its own that has `words` on its command line.
    pub fn await_process(&mut self, words: &str) -> Pid {
        self.await_any_of(&[words])
    }

    fn await_any_of(&mut self, signs: &[&str]) -> Pid {
        let find = |launch: &Self| {
            launch.processes().into_iter().find(|process| {
                let words = fs::read_to_string(process.join("cmdline")).unwrap_or_default();
                signs.iter().any(|sign| words.contains(sign))
            })
        };
        self.await_state(signs[0], |launch| find(launch).is_some());
        let number = find(self)
            .unwrap()
            .file_name()
            .unwrap()
            .to_str()
            .unwrap()
            .parse();
        Pid::from_raw(number.unwrap()).unwrap()
    }

    fn await_state(&mut self, what: &str, reached: impl Fn(&Self) -> bool) {
        wait_until(|| reached(self) || self.child.try_wait().unwrap().is_some());
        assert!(
            reached(self),
            "no {what:?}:\n{}\n{}",
            self.stdout.text(),
            self.stderr.text()
        );
    }

    /// Waits for the end, and for every process and temporary file to be gone.
    pub fn finish(mut self) -> Outcome {
        drop(self.child.stdin.take());
        let has_ended = wait_until(|| self.child.try_wait().unwrap().is_some());
        assert!(
            has_ended,
            "no end:\n{}\n{}",
            self.stdout.text(),
            self.stderr.text()
        );
        assert!(
            wait_until(|| self.processes().is_empty()),
            "left: {:?}",
            self.processes()
        );
        let files: Vec<_> = fs::read_dir(self.temporary.path()).unwrap().collect();
        assert!(files.is_empty(), "left: {files:?}");

        let stderr = String::from_utf8(self.stderr.finish()).unwrap();
        let (notices, rest): (Vec<_>, Vec<_>) = stderr
            .split_inclusive('\n')
            .partition(|line| line.starts_with(FALLBACK_NOTICE));
        let bytes = self.stdout.finish();
        Outcome {
            code: self.child.wait().unwrap().code(),
            stdout: String::from_utf8_lossy(&bytes).into_owned(),
            bytes,
            stderr: rest.concat(),
            fallback_notices: notices.len(),
        }
    }

    fn processes(&self) -> Vec<PathBuf> {
        let mark = [OsStr::new("TMPDIR="), self.temporary.path().as_os_str()].join(OsStr::new(""));
        let is_marked = |process: &PathBuf| {
            let environment = fs::read(process.join("environ")).unwrap_or_default();
            environment
                .split(|byte| *byte == 0)
                .any(|variable| variable == mark.as_bytes())
        };
        fs::read_dir("/proc")
            .unwrap()
            .flatten()
            .map(|entry| entry.path())
            .filter(is_marked)
            .collect()
    }
}

impl Drop for Launch {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn wait_until(mut reached: impl FnMut() -> bool) -> bool {
    jumpjack_tests::wait_for(|| reached().then_some(())).is_some()
}

pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    /// Standard output, exactly.
    pub bytes: Vec<u8>,
    /// Without the line about the emulated host.
    pub stderr: String,
    pub fallback_notices: usize,
}

impl Outcome {
    #[track_caller]
    pub fn expect_code(self, code: i32) -> Self {
        let start: String = self.stdout.chars().take(2000).collect();
        assert_eq!(self.code, Some(code), "\n{start}\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn expect_stderr(self, parts: &[&str]) -> Self {
        for part in parts {
            assert!(
                self.stderr.contains(part),
                "no {part:?} in:\n{}",
                self.stderr
            );
        }
        self
    }
}

/// Every byte value, in a pattern whose period is no power of two.
pub fn binary_data(length: usize) -> Vec<u8> {
    (0..=255).chain([7]).cycle().take(length).collect()
}

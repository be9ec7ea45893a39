//! Booting a guest under the monitor, and reading what it printed.

use std::fs::{self, File};
use std::io::Cursor;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::{Stage, programs};

/// Far above any boot, even an emulated one on a busy machine.
const PATIENCE: Duration = Duration::from_secs(600);

/// The emulated processor causes a warning unless XSAVE is off.
const ARGUMENTS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1 noxsave";

const PROLOGUE: &str = "#!/bin/busybox sh
export PATH=/bin
/bin/busybox mkdir -p /proc /sys /dev /mnt
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
# Changing a setting waits until the console has sent everything.
drain() { stty echo; }
";

/// A config file in the making.
pub struct Guest<'a> {
    stage: &'a Stage,
    /// The config file.
    pub config: Value,
    flags: Vec<String>,
}

/// How a monitor ended.
#[derive(Debug)]
pub struct Outcome {
    /// Its exit status.
    pub status: Option<i32>,
    /// The guest's console, with plain line ends.
    pub console: String,
    /// Its standard error.
    pub log: String,
}

impl<'a> Guest<'a> {
    /// One vCPU and 256 MiB for the file `kernel` on the stage.
    pub fn new(stage: &'a Stage, kernel: &str) -> Self {
        let config = json!({
            "boot-source": {"kernel_image_path": kernel, "boot_args": ARGUMENTS},
            "drives": [],
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
        });
        Self {
            stage,
            config,
            flags: Vec::new(),
        }
    }

    /// Sets a field of `boot-source`.
    #[must_use]
    pub fn boot(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["boot-source"][field] = value.into();
        self
    }

    /// Sets a field of `machine-config`.
    #[must_use]
    pub fn machine(mut self, field: &str, value: impl Into<Value>) -> Self {
        self.config["machine-config"][field] = value.into();
        self
    }

    /// Sets a top-level key.
    #[must_use]
    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.config[key] = value;
        self
    }

    /// Adds words to the kernel command line.
    #[must_use]
    pub fn arguments(self, words: &str) -> Self {
        self.boot("boot_args", format!("{ARGUMENTS} {words}"))
    }

    /// Adds flags for the monitor.
    #[must_use]
    pub fn flags(mut self, flags: &str) -> Self {
        self.flags.extend(flags.split(' ').map(str::to_owned));
        self
    }

    /// Adds a drive that is named after its file, with `fields` over the defaults.
    #[must_use]
    pub fn drive(mut self, file: &str, fields: Value) -> Self {
        let mut drive = json!({"drive_id": file, "path_on_host": file, "is_root_device": false});
        for (field, value) in fields.as_object().expect("an object") {
            drive[field] = value.clone();
        }
        self.config["drives"]
            .as_array_mut()
            .expect("a list")
            .push(drive);
        self
    }

    /// Has the guest run a shell script as init, and then reboot.
    #[must_use]
    pub fn script(self, script: &str) -> Self {
        self.script_with(script, &[])
    }

    /// As [`Guest::script`], with `files` of the stage in the guest's top folder.
    #[must_use]
    pub fn script_with(self, script: &str, files: &[&str]) -> Self {
        let read = |name: &str| {
            fs::read(self.stage.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
        };
        let entry = |name: &str, mode: u32, bytes: Vec<u8>| {
            (cpio::NewcBuilder::new(name).mode(mode), Cursor::new(bytes))
        };
        let mut entries = vec![
            entry("bin", 0o040_755, Vec::new()),
            entry("bin/busybox", 0o100_755, read("busybox")),
            entry(
                "init",
                0o100_755,
                format!("{PROLOGUE}{script}\necho finished=yes\ndrain\nreboot -f\n").into_bytes(),
            ),
        ];
        entries.extend(files.iter().map(|name| entry(name, 0o100_755, read(name))));
        self.stage.write(
            "initrd",
            cpio::write_cpio(entries.into_iter(), Vec::new()).expect("it is in memory"),
        );
        self.boot("initrd_path", "initrd")
    }

    /// Starts the monitor, with a pipe to the guest's console input.
    pub fn start(&self) -> Running<'a> {
        self.stage.write("config.json", self.config.to_string());
        Running::start(
            self.stage,
            &[
                &["--no-api", "--config-file", "config.json"],
                &self.flags.iter().map(String::as_str).collect::<Vec<_>>()[..],
            ]
            .concat(),
        )
    }

    /// Runs the monitor to its end, whatever that is.
    pub fn run(&self) -> Outcome {
        self.start().wait()
    }

    /// Runs the monitor, whose guest must finish its script.
    pub fn finish(&self) -> Outcome {
        self.run().finished()
    }
}

/// A monitor that is killed if the test ends first.
pub struct Running<'a> {
    stage: &'a Stage,
    /// The monitor's process.
    pub child: Child,
}

impl<'a> Running<'a> {
    /// Starts the monitor on the stage.
    pub fn start(stage: &'a Stage, arguments: &[&str]) -> Self {
        let capture = |name| File::create(stage.path(name)).expect("the stage is writable");
        let mut command = Command::new(&programs().monitor);
        command
            .args(arguments)
            .current_dir(stage.folder())
            .stdin(Stdio::piped())
            .stdout(capture("console"))
            .stderr(capture("log"));
        Self {
            stage,
            child: command.spawn().expect("the monitor starts"),
        }
    }

    /// Waits until the guest has printed `text`.
    pub fn wait_for(&mut self, text: &str) {
        let outcome = self.until(|outcome| outcome.console.contains(text));
        assert!(
            outcome.console.contains(text),
            "the monitor ended before {text:?}: {outcome}"
        );
    }

    /// Waits for the monitor to end.
    pub fn wait(mut self) -> Outcome {
        self.until(|_| false)
    }

    fn until(&mut self, is_enough: impl Fn(&Outcome) -> bool) -> Outcome {
        let read = |name| {
            String::from_utf8_lossy(&fs::read(self.stage.path(name)).expect("it was created"))
                .replace('\r', "")
        };
        let (started, mut pause) = (Instant::now(), Duration::from_millis(2));
        loop {
            let ended = self.child.try_wait().expect("it is our child");
            let outcome = Outcome {
                status: ended.and_then(|status| status.code()),
                console: read("console"),
                log: read("log"),
            };
            if ended.is_some() || is_enough(&outcome) {
                return outcome;
            }
            assert!(started.elapsed() < PATIENCE, "the guest hangs: {outcome}");
            std::thread::sleep(pause);
            pause = (2 * pause).min(Duration::from_millis(200));
        }
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    /// What the guest printed after `name=` on each line that begins so.
    pub fn values(&self, name: &str) -> Vec<&str> {
        self.console
            .lines()
            .filter_map(|line| line.strip_prefix(name)?.strip_prefix('='))
            .collect()
    }

    /// The first of [`Outcome::values`].
    pub fn value(&self, name: &str) -> &str {
        self.values(name)
            .first()
            .unwrap_or_else(|| panic!("the guest did not print {name}: {self}"))
    }

    /// A value in hexadecimal.
    pub fn address(&self, name: &str) -> u64 {
        u64::from_str_radix(self.value(name).trim(), 16)
            .unwrap_or_else(|_| panic!("{name} is not an address: {self}"))
    }

    /// Asserts that the guest ran its whole script, and that its reboot ended the monitor with 0.
    #[must_use]
    pub fn finished(self) -> Self {
        assert!(
            self.status == Some(0) && self.values("finished") == ["yes"],
            "{self}"
        );
        self
    }
}

impl std::fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            formatter,
            "status {:?}\n-- console\n{}\n-- log\n{}",
            self.status, self.console, self.log
        )
    }
}

//! Describing a guest, and booting it under the monitor.

use std::fs;
use std::io::Cursor;

use serde_json::{Value, json};

use crate::{Monitor, Outcome, Running, Stage};

const ARGUMENTS: &str = "console=ttyS0 loglevel=3 reboot=k panic=-1";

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

/// How a guest reaches its virtio devices.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Transport {
    Mmio,
    Pci,
}

/// A config file in the making.
pub struct Guest<'a> {
    pub(crate) stage: &'a Stage,
    /// The config file.
    pub config: Value,
    /// What [`Guest::on`] has chosen.
    pub transport: Transport,
    /// For the monitor.
    pub flags: Vec<String>,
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
            transport: Transport::Mmio,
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

    /// Puts its devices on PCI, or leaves them on MMIO.
    #[must_use]
    pub fn on(mut self, transport: Transport) -> Self {
        self.transport = transport;
        match transport {
            Transport::Mmio => self,
            Transport::Pci => self.flags("--enable-pci"),
        }
    }

    /// Adds an entry to a top-level list.
    #[must_use]
    pub fn adding(mut self, key: &str, entry: Value) -> Self {
        let list = self.config[key].as_array().into_iter().flatten().cloned();
        self.config[key] = list.chain([entry]).collect();
        self
    }

    /// Adds a drive that is named after its file, with `fields` over the defaults.
    #[must_use]
    pub fn drive(self, file: &str, fields: Value) -> Self {
        let mut drive = json!({"drive_id": file, "path_on_host": file, "is_root_device": false});
        for (field, value) in fields.as_object().expect("an object") {
            drive[field] = value.clone();
        }
        self.adding("drives", drive)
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

    /// Starts a monitor with an API socket, and puts the configuration there. The guest is not started.
    pub fn configure(&self) -> Monitor<'a> {
        let flags: Vec<&str> = self.flags.iter().map(String::as_str).collect();
        let monitor = Monitor::start(self.stage, &flags);
        monitor.api.configure(&self.config);
        monitor
    }

    /// As [`Guest::configure`], and starts the guest.
    pub fn launch(&self) -> Monitor<'a> {
        let monitor = self.configure();
        monitor.api.action("InstanceStart").done();
        monitor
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

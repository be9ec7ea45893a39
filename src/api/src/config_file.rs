//! The file given to `--config-file`: the bodies of several requests in one object.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, ErrorKind, Result, closest};
use serde::Deserialize;
use serde_json::Value;

use crate::bodies::*;
use crate::request::{Preparation, Setting};
use crate::text_file::{MAX_SIZE_KIB, explain, read_json};

const KEYS: [&str; 15] = [
    "boot-source",
    "machine-config",
    "cpu-config",
    "drives",
    "network-interfaces",
    "mmds-config",
    "vsock",
    "entropy",
    "balloon",
    "pmem",
    "shared-folders",
    "memory-hotplug",
    "logger",
    "metrics",
    "serial",
];

#[derive(Deserialize)]
#[serde(
    rename_all = "kebab-case",
    expecting = "an object with boot-source in it"
)]
struct Contents {
    /// Missed only after the parser is done, when a key that was meant to be it can be named.
    boot_source: Option<BootSourceBody>,
    machine_config: Option<MachineConfigBody>,
    /// An object, or the path of a file that holds one.
    cpu_config: Option<Value>,
    drives: Option<Vec<DriveBody>>,
    network_interfaces: Option<Vec<InterfaceBody>>,
    mmds_config: Option<MmdsConfigBody>,
    vsock: Option<VsockBody>,
    entropy: Option<EntropyBody>,
    balloon: Option<BalloonBody>,
    pmem: Option<Vec<PmemBody>>,
    shared_folders: Option<Vec<SharedFolderBody>>,
    memory_hotplug: Option<MemoryHotplugBody>,
    logger: Option<LoggerBody>,
    metrics: Option<MetricsBody>,
    serial: Option<SerialBody>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// A config file of the right shape. The files that it names are not open yet.
pub struct ConfigFile {
    path: PathBuf,
    contents: Contents,
}

impl ConfigFile {
    /// Reads a file or a pipe, in UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self> {
        let contents: Contents = read_json("config file", path, MAX_SIZE_KIB)?;
        (contents.check_boot_source())
            .context(|| format!("cannot use the config file \"{}\"", path.display()))
            .with_kind(ErrorKind::Invalid)?;
        Ok(Self {
            path: path.to_owned(),
            contents,
        })
    }

    /// Has `prepare` take each part, in an order that works.
    pub(crate) fn apply(self, prepare: impl FnMut(Preparation) -> Result<()>) -> Result<()> {
        self.contents
            .apply(prepare)
            .context(|| format!("in \"{}\"", self.path.display()))
            .with_kind(ErrorKind::Invalid)
    }
}

impl Contents {
    fn apply(mut self, mut prepare: impl FnMut(Preparation) -> Result<()>) -> Result<()> {
        // The log comes first, so that it gets the warnings.
        let mut outputs = (self.logger.take().map(Preparation::Logger).into_iter())
            .chain(self.metrics.take().map(Preparation::Metrics))
            .chain(self.serial.take().map(Preparation::Serial));
        outputs.try_for_each(&mut prepare)?;
        self.check_keys();
        let cpu_config = self.cpu_config.map(read_cpu_config).transpose()?;
        let settings = (self.boot_source.map(Setting::BootSource).into_iter())
            .chain(self.machine_config.map(Setting::Machine))
            .chain(cpu_config.map(Setting::Cpu))
            .chain(self.drives.into_iter().flatten().map(Setting::Drive))
            .chain(
                self.network_interfaces
                    .into_iter()
                    .flatten()
                    .map(Setting::Interface),
            )
            .chain(self.mmds_config.map(Setting::Mmds))
            .chain(self.vsock.map(Setting::Vsock))
            .chain(self.entropy.map(Setting::Entropy))
            .chain(self.balloon.map(Setting::Balloon))
            .chain(self.pmem.into_iter().flatten().map(Setting::Pmem))
            .chain(
                self.shared_folders
                    .into_iter()
                    .flatten()
                    .map(Setting::SharedFolder),
            )
            .chain(self.memory_hotplug.map(Setting::MemoryHotplug));
        settings
            .map(|setting| Preparation::Set(Box::new(setting)))
            .try_for_each(prepare)
    }

    fn check_boot_source(&self) -> Result<()> {
        if self.boot_source.is_some() {
            return Ok(());
        }
        let meant = (self.others.keys()).find(|key| closest(key, KEYS) == Some("boot-source"));
        Err(Error::new("missing field `boot-source`").help(match meant {
            Some(key) => format!("it has \"{key}\"; did you mean \"boot-source\"?"),
            None => "add it, with a kernel_image_path".into(),
        }))
    }

    fn check_keys(&self) {
        for key in self.others.keys() {
            let meant = closest(key, KEYS).map(|meant| format!("; did you mean \"{meant}\"?"));
            log::warn!(
                "the config file's key \"{key}\" is not known, and has no effect{}",
                meant.unwrap_or_default()
            );
        }
        let drives = self
            .drives
            .iter()
            .flatten()
            .map(|drive| ("drive", &drive.drive_id));
        let interfaces = self
            .network_interfaces
            .iter()
            .flatten()
            .map(|interface| ("network interface", &interface.iface_id));
        let mut seen = BTreeSet::new();
        for (kind, id) in drives
            .chain(interfaces)
            .chain(self.pmem.iter().flatten().map(|pmem| ("pmem", &pmem.id)))
            .chain(
                self.shared_folders
                    .iter()
                    .flatten()
                    .map(|it| ("shared folder", &it.id)),
            )
            .filter(|device| !seen.insert(*device))
        {
            log::warn!("the config file has {kind} \"{id}\" twice, and the later one stands");
        }
    }
}

fn read_cpu_config(value: Value) -> Result<CpuConfigBody> {
    match value {
        Value::String(path) => read_json("cpu-config file", Path::new(&path), MAX_SIZE_KIB),
        object => serde_json::from_value(object)
            .map_err(explain)
            .context(|| "cpu-config"),
    }
}

//! A microVM's settings as they stand, in the shape of a config file.

use jumpjack_error::{Error, Result};
use jumpjack_machine::Pluggable;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::bodies::*;

/// As JSON, it is a config file. Snapshots keep it, so a field that is added needs a default.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[allow(missing_docs, reason = "they are the keys of a config file")]
pub struct Description {
    pub boot_source: BootSourceBody,
    pub machine_config: MachineSettings,
    pub drives: Vec<DriveBody>,
    pub network_interfaces: Vec<InterfaceBody>,
    pub mmds_config: Option<MmdsConfigBody>,
    pub vsock: Option<VsockBody>,
    pub entropy: Option<EntropyBody>,
    pub balloon: Option<BalloonBody>,
    #[serde(default)]
    pub pmem: Vec<PmemBody>,
    /// Left out if empty, since Firecracker's clients refuse a key that they do not know.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_folders: Vec<SharedFolderBody>,
    pub memory_hotplug: Option<MemoryHotplugBody>,
}

impl Description {
    /// The answer to `GET /vm/config`.
    pub(crate) fn as_config_file(&self) -> Value {
        let mut file = json!(self);
        for key in ["cpu-config", "logger", "metrics"] {
            file[key] = Value::Null;
        }
        file
    }

    pub(crate) fn drive(&mut self, id: &str) -> Result<&mut DriveBody> {
        let found = self.drives.iter_mut().find(|drive| drive.drive_id == id);
        found.ok_or_else(|| absent(&format!("drive \"{id}\"")))
    }

    pub(crate) fn interface(&mut self, id: &str) -> Result<&mut InterfaceBody> {
        let found = self
            .network_interfaces
            .iter_mut()
            .find(|interface| interface.iface_id == id);
        found.ok_or_else(|| absent(&format!("network interface \"{id}\"")))
    }

    pub(crate) fn pmem(&mut self, id: &str) -> Result<&mut PmemBody> {
        let found = self.pmem.iter_mut().find(|pmem| pmem.id == id);
        found.ok_or_else(|| absent(&format!("pmem \"{id}\"")))
    }

    pub(crate) fn memory_hotplug(&self) -> Result<MemoryHotplugBody> {
        self.memory_hotplug
            .ok_or_else(|| absent("hot-pluggable memory"))
    }

    /// The device that holds the root file system.
    pub(crate) fn root(&self) -> Option<(Pluggable, &str)> {
        let drive = self.drives.iter().find(|it| it.is_root_device);
        let pmem = self.pmem.iter().find(|it| it.root_device);
        (drive.map(|it| (Pluggable::Drive, &*it.drive_id)))
            .or(pmem.map(|it| (Pluggable::Pmem, &*it.id)))
    }

    /// Fails if an interface other than `body`'s own has its MAC address.
    pub(crate) fn check_mac(&self, body: &InterfaceBody) -> Result<()> {
        let mac = body.mac()?;
        let is_twin = |other: &&InterfaceBody| {
            mac.is_some() && other.mac().ok() == Some(mac) && other.iface_id != body.iface_id
        };
        match self.network_interfaces.iter().find(is_twin) {
            Some(other) => Err(Error::new(format!(
                "\"{}\" has the same guest_mac",
                other.iface_id
            ))
            .help("give each interface its own")),
            None => Ok(()),
        }
    }

    pub(crate) fn balloon(&mut self) -> Result<&mut BalloonBody> {
        self.balloon.as_mut().ok_or_else(|| absent("balloon"))
    }
}

fn absent(device: &str) -> Error {
    Error::new(format!("the microVM has no {device}")).help("name a device that it has")
}

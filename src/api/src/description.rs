//! A microVM's settings as they stand, in the shape of a config file.

use jumpjack_error::{Error, Result};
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
}

impl Description {
    /// The answer to `GET /vm/config`.
    pub(crate) fn as_config_file(&self) -> Value {
        let mut file = json!(self);
        for key in ["cpu-config", "logger", "metrics", "memory-hotplug"] {
            file[key] = Value::Null;
        }
        file["pmem"] = json!([]);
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

    pub(crate) fn balloon(&mut self) -> Result<&mut BalloonBody> {
        self.balloon.as_mut().ok_or_else(|| absent("balloon"))
    }
}

fn absent(device: &str) -> Error {
    Error::new(format!("the microVM has no {device}"))
        .help("name a device that was added before the boot")
}

//! The file given to `--config-file`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::MachineConfig;
use jumpjack_rando::decode_text;
use serde::Deserialize;
use serde_json::Value;

use crate::boot_source::BootSourceBody;
use crate::drive::DriveBody;
use crate::machine_config::MachineConfigBody;
use crate::vsock::VsockBody;
use crate::{LoggerConfig, refuse_if};

const MAX_SIZE_KIB: u64 = 1024;
/// Keys of Firecracker's that ask for something this monitor does not have.
const UNSUPPORTED: [&str; 8] = [
    "balloon",
    "cpu-config",
    "entropy",
    "memory-hotplug",
    "metrics",
    "mmds-config",
    "network-interfaces",
    "pmem",
];

#[derive(Deserialize)]
#[serde(
    rename_all = "kebab-case",
    expecting = "an object with boot-source in it"
)]
struct Body {
    boot_source: BootSourceBody,
    drives: Option<Vec<DriveBody>>,
    machine_config: Option<MachineConfigBody>,
    vsock: Option<VsockBody>,
    logger: Option<LoggerConfig>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

/// A config file of the right shape. The files that it names are not open yet.
pub struct ConfigFile {
    path: PathBuf,
    body: Body,
}

impl ConfigFile {
    /// Reads a file or a pipe, in UTF-8 or UTF-16.
    pub fn read(path: &Path) -> Result<Self> {
        let parse = || {
            let text = read_text(path)?;
            serde_json::from_str(&text).map_err(|error| {
                Error::new(error).help("correct the JSON; docs/monitor.md lists its fields")
            })
        };
        let body =
            parse().context(|| format!("cannot use the config file \"{}\"", path.display()))?;
        Ok(Self {
            path: path.to_owned(),
            body,
        })
    }

    /// Its `logger` object.
    pub fn logger(&self) -> LoggerConfig {
        self.body.logger.clone().unwrap_or_default()
    }

    /// Checks the values, and opens the kernel and the drives.
    pub fn open(self) -> Result<MachineConfig> {
        self.body
            .open()
            .context(|| format!("in \"{}\"", self.path.display()))
    }
}

impl Body {
    fn open(self) -> Result<MachineConfig> {
        for (key, value) in &self.others {
            if UNSUPPORTED.contains(&key.as_str()) {
                refuse_if(
                    !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()),
                    key,
                )?;
            } else {
                log::warn!("the config file's key \"{key}\" is not known, and has no effect");
            }
        }
        let mut config = MachineConfig::new(self.boot_source.open()?);
        if let Some(machine) = self.machine_config {
            machine.apply(&mut config)?;
        }
        for body in self.drives.unwrap_or_default() {
            let name = format!("drive \"{}\"", body.drive_id);
            let drive = body.open().context(|| &name)?;
            // As with a second PUT, the later drive of an id replaces the earlier.
            match config
                .drives
                .iter_mut()
                .find(|earlier| earlier.id == drive.id)
            {
                Some(earlier) => {
                    log::warn!("the config file has {name} twice, and the later one stands");
                    *earlier = drive;
                }
                None => config.drives.push(drive),
            }
        }
        config.vsock = self.vsock.map(VsockBody::check).transpose()?;
        Ok(config)
    }
}

fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    let limit = MAX_SIZE_KIB * 1024;
    File::open(path)
        .and_then(|file| file.take(limit + 1).read_to_end(&mut bytes))
        .help("check the path and its permissions")?;
    if bytes.len() as u64 > limit {
        return Err(
            Error::new(format!("it is larger than the limit of {MAX_SIZE_KIB} KiB"))
                .help("check that this is the right file"),
        );
    }
    decode_text(&bytes)
        .ok_or_else(|| Error::new("it is neither UTF-8 nor UTF-16 text").help("save it as UTF-8"))
}

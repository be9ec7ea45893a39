//! What init is to do. It travels in the initramfs, because the kernel's command line is short,
//! has quoting rules of its own and is readable by every process.

use std::ffi::{OsStr, OsString};
use std::net::Ipv4Addr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;

use jumpjack_error::{Error, Result};

use crate::interface::Address;

/// The job's name in the initramfs.
pub const JOB_FILE: &str = "job";
/// The initramfs folder whose modules are loaded, in the order of their names.
pub const MODULES_FOLDER: &str = "modules";
/// In [`Job::module_folder`]: lines of a name that the kernel may ask for, and the modules to load for it.
pub const MODULE_INDEX: &str = "index";
/// The host's vsock port that a microVM's init connects to.
pub const VSOCK_PORT: u32 = 1;
/// The 9p tag of the real host's root.
pub const ROOT_SHARE: &str = "root";
/// The 9p tag of the real host's one writable folder.
pub const WRITABLE_SHARE: &str = "writable";
/// The emulated host's TAP that stands in for the user's.
pub const RELAYED_TAP: &str = "relayed";

/// The kind of machine that init finds itself in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Machine {
    /// The root is the first disk, and the launcher is reached over vsock.
    #[default]
    MicroVm,
    /// The root is the real host's, and the launcher is reached over a virtio serial port.
    EmulatedHost,
}

/// A disk of the user's.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Drive {
    /// From [`disk_device`].
    pub device: PathBuf,
    /// Whether the machine refuses writes to it.
    pub is_read_only: bool,
    /// Where init mounts it.
    pub mount_point: Option<PathBuf>,
}

/// The device of a machine's disk, counting from 0.
pub fn disk_device(index: usize) -> PathBuf {
    let letter = ('a'..='z').nth(index).expect("no machine has more disks");
    format!("/dev/vd{letter}").into()
}

/// The settings of the network card.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Network {
    /// That of the user's TAP.
    pub mtu: i32,
    /// Without one, the card is only brought up.
    pub address: Option<Address>,
    /// The default route.
    pub gateway: Option<Ipv4Addr>,
    /// If there are any, they replace the root's.
    pub name_servers: Vec<Ipv4Addr>,
}

/// A command and its surroundings. No value may hold a NUL, as none can on Linux.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Job {
    /// Where the command runs.
    pub machine: Machine,
    /// The program and its arguments.
    pub command: Vec<OsString>,
    /// The command's whole environment. Of two variables with one name, the later counts.
    pub environment: Vec<(OsString, OsString)>,
    /// In a microVM: `USER` or `USER:GROUP`, in place of root. `HOME` is that user's, unless it is given.
    pub user: Option<String>,
    /// In a microVM: where the command starts. It is made if need be.
    pub working_folder: Option<PathBuf>,
    /// On the emulated host: folders of the real host that take changes, but only in memory.
    pub scratch_folders: Vec<PathBuf>,
    /// On the emulated host: the place of [`WRITABLE_SHARE`], in which the command starts.
    pub writable_folder: Option<PathBuf>,
    /// On the emulated host: the real host's folder of modules that are loaded on demand.
    pub module_folder: Option<PathBuf>,
    /// The disks beside the root.
    pub drives: Vec<Drive>,
    /// On the emulated host, the card is only led to [`RELAYED_TAP`].
    pub network: Option<Network>,
    /// Whether init writes [markers](crate::marker).
    pub is_traced: bool,
}

impl Job {
    /// The job as NUL-terminated fields: each a keyword, followed by its values.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut record = |keyword: &str, values: &[&OsStr]| {
            for field in [OsStr::new(keyword)].iter().chain(values) {
                bytes.extend_from_slice(field.as_bytes());
                bytes.push(0);
            }
        };
        if self.machine == Machine::EmulatedHost {
            record("emulated-host", &[]);
        }
        if self.is_traced {
            record("traced", &[]);
        }
        for word in &self.command {
            record("word", &[word]);
        }
        for (name, value) in &self.environment {
            record("variable", &[name, value]);
        }
        if let Some(user) = &self.user {
            record("user", &[user.as_ref()]);
        }
        if let Some(folder) = &self.working_folder {
            record("folder", &[folder.as_os_str()]);
        }
        for folder in &self.scratch_folders {
            record("scratch", &[folder.as_os_str()]);
        }
        if let Some(folder) = &self.writable_folder {
            record("writable", &[folder.as_os_str()]);
        }
        if let Some(folder) = &self.module_folder {
            record("modules", &[folder.as_os_str()]);
        }
        for drive in &self.drives {
            let keyword = if drive.is_read_only {
                "read-only-drive"
            } else {
                "drive"
            };
            let folder = drive.mount_point.as_deref().unwrap_or("".as_ref());
            record(keyword, &[drive.device.as_os_str(), folder.as_os_str()]);
        }
        if let Some(network) = &self.network {
            let mut setting = |keyword, value: &dyn ToString| {
                record(keyword, &[value.to_string().as_ref()]);
            };
            setting("mtu", &network.mtu);
            network.address.iter().for_each(|it| setting("address", it));
            network.gateway.iter().for_each(|it| setting("gateway", it));
            (network.name_servers.iter()).for_each(|it| setting("name-server", it));
        }
        bytes
    }

    /// Reads what [`Job::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let body = bytes.strip_suffix(b"\0").ok_or_else(damaged)?;
        let mut fields = body.split(|byte| *byte == 0);
        let mut job = Self::default();
        while let Some(keyword) = fields.next() {
            let mut value = || {
                let field = fields.next().ok_or_else(damaged)?;
                Ok::<_, Error>(OsStr::from_bytes(field).to_owned())
            };
            match keyword {
                b"emulated-host" => job.machine = Machine::EmulatedHost,
                b"traced" => job.is_traced = true,
                b"word" => job.command.push(value()?),
                b"variable" => job.environment.push((value()?, value()?)),
                b"user" => job.user = Some(parse(&value()?)?),
                b"folder" => job.working_folder = Some(value()?.into()),
                b"scratch" => job.scratch_folders.push(value()?.into()),
                b"writable" => job.writable_folder = Some(value()?.into()),
                b"modules" => job.module_folder = Some(value()?.into()),
                b"drive" | b"read-only-drive" => job.drives.push(Drive {
                    device: value()?.into(),
                    is_read_only: keyword != b"drive",
                    mount_point: Some(value()?).filter(|it| !it.is_empty()).map(Into::into),
                }),
                b"mtu" => job.network().mtu = parse(&value()?)?,
                b"address" => job.network().address = Some(parse(&value()?)?),
                b"gateway" => job.network().gateway = Some(parse(&value()?)?),
                b"name-server" => job.network().name_servers.push(parse(&value()?)?),
                _ => return Err(damaged()),
            }
        }
        Ok(job)
    }

    fn network(&mut self) -> &mut Network {
        self.network.get_or_insert_default()
    }
}

fn parse<T: FromStr>(field: &OsStr) -> Result<T> {
    let value = field.to_str().and_then(|text| text.parse().ok());
    value.ok_or_else(damaged)
}

fn damaged() -> Error {
    Error::new("the job is damaged")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn awkward_words_arrive_unchanged() {
        let not_utf8 = OsStr::from_bytes(b"\xff\n\"").to_owned();
        let job = Job {
            machine: Machine::EmulatedHost,
            command: vec!["word".into(), "".into(), not_utf8.clone(), "".into()],
            environment: vec![("A".into(), not_utf8), ("B".into(), "".into())],
            user: Some("a:1".into()),
            working_folder: Some("/src".into()),
            scratch_folders: vec!["/tmp".into()],
            writable_folder: Some("/a, b".into()),
            module_folder: Some("/modules".into()),
            is_traced: true,
            drives: [(true, None), (false, Some("/drive".into()))]
                .map(|(is_read_only, mount_point)| Drive {
                    device: disk_device(1),
                    is_read_only,
                    mount_point,
                })
                .into(),
            network: Some(Network {
                mtu: 9000,
                address: "10.0.0.2/8".parse().ok(),
                gateway: Some([10, 0, 0, 1].into()),
                name_servers: vec![[10, 0, 0, 3].into(), [10, 0, 0, 4].into()],
            }),
        };
        assert_eq!(Job::decode(&job.encode()), Ok(job));
    }

    #[test]
    fn a_damaged_job_is_refused() {
        for bytes in [&b""[..], b"word\0", b"word\0cut", b"other\0x\0"] {
            assert!(Job::decode(bytes).is_err(), "{bytes:?}");
        }
    }
}

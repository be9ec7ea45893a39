//! What init is to do. It travels in the initramfs, because the kernel's command line is short,
//! has quoting rules of its own and is readable by every process.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use jumpjack_error::{Error, Result};

/// The job's name in the initramfs.
pub const JOB_FILE: &str = "job";
/// The initramfs folder whose modules are loaded, in the order of their names.
pub const MODULES_FOLDER: &str = "modules";
/// The host's vsock port that a microVM's init connects to.
pub const VSOCK_PORT: u32 = 1;
/// The 9p tag of the real host's root.
pub const ROOT_SHARE: &str = "root";
/// The 9p tag of the real host's one writable folder.
pub const WRITABLE_SHARE: &str = "writable";

/// The kind of machine that init finds itself in.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Machine {
    /// The root is the first disk, and the launcher is reached over vsock.
    #[default]
    MicroVm,
    /// The root is the real host's, and the launcher is reached over a virtio serial port.
    EmulatedHost,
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
    /// On the emulated host: folders of the real host that take changes, but only in memory.
    pub scratch_folders: Vec<PathBuf>,
    /// On the emulated host: the place of [`WRITABLE_SHARE`], in which the command starts.
    pub writable_folder: Option<PathBuf>,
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
        for word in &self.command {
            record("word", &[word]);
        }
        for (name, value) in &self.environment {
            record("variable", &[name, value]);
        }
        for folder in &self.scratch_folders {
            record("scratch", &[folder.as_os_str()]);
        }
        if let Some(folder) = &self.writable_folder {
            record("writable", &[folder.as_os_str()]);
        }
        bytes
    }

    /// Reads what [`Job::encode`] wrote.
    pub fn decode(bytes: &[u8]) -> Result<Self> {
        let damaged = || Error::new("the job is damaged");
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
                b"word" => job.command.push(value()?),
                b"variable" => job.environment.push((value()?, value()?)),
                b"scratch" => job.scratch_folders.push(value()?.into()),
                b"writable" => job.writable_folder = Some(value()?.into()),
                _ => return Err(damaged()),
            }
        }
        Ok(job)
    }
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
            scratch_folders: vec!["/tmp".into()],
            writable_folder: Some("/a, b".into()),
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

//! `jumpjack image publish`.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use jumpjack_base::{MemorySize, TempFolder};
use jumpjack_error::{Error, Result};
use jumpjack_image::Settings;
use jumpjack_sandbox::TimeLimit;
use jumpjack_sandbox::child::die_with_parent;
use jumpjack_sandbox::terminal::warn;
use jumpjack_sandbox::verified::kernel_to_publish;
use jumpjack_verified::{Publication, Published, Recorder, SecretKey, publish};

use crate::LAUNCHER_FAILED;
use crate::output::print;

const TIMED_OUT: i32 = 124;

#[derive(clap::Args)]
pub struct Options {
    /// A folder, a tar, a container image, docker://REGISTRY/NAME:TAG or an ext4 file
    image: PathBuf,
    /// Its name in the store
    #[arg(long)]
    name: String,
    /// The key that signs it, from `image keygen`
    #[arg(long)]
    key: PathBuf,
    /// The store: a folder that any web server with range requests can serve
    #[arg(long, value_name = "STORE")]
    to: PathBuf,
    /// A kernel to sign with it, which it then always boots with
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Place files as this image of the store does, so that its readers fetch little [default: NAME]
    #[arg(long, value_name = "NAME")]
    base: Option<String>,
    /// The number of the new version [default: one more than the store's latest]
    #[arg(long, value_name = "N")]
    as_version: Option<u64>,
    /// Boot no guest to record the start-up set; readers then fetch each block when it is read
    #[arg(long, conflicts_with = "command")]
    no_start_up_set: bool,
    /// The longest that the recorded command runs
    #[arg(long, value_name = "TIME", default_value = "30s")]
    record_for: TimeLimit,
    /// The memory of the guest that runs it
    #[arg(long, value_name = "SIZE", default_value = "512M")]
    memory: MemorySize,
    /// The command whose reads are the start-up set [default: the image's entry point, else /bin/sh]
    #[arg(last = true)]
    command: Vec<OsString>,
}

impl Options {
    pub fn run(self) -> Result<()> {
        let (key, folder) = (SecretKey::read(&self.key)?, TempFolder::new()?);
        refuse_key_in(&self.key, [&self.image, &self.to])?;
        let kernel = self
            .kernel
            .as_deref()
            .map(|it| kernel_to_publish(it, &folder))
            .transpose()?;
        let prepared = kernel.as_ref().map(|it| it.file.clone());
        let boot =
            |socket: &Path, settings: &Settings| self.boot(socket, settings, prepared.as_deref());
        let recorder = Recorder {
            description: format!("{:?} {} {}", self.command, self.record_for, self.memory.mib),
            boot: &boot,
        };
        let Published {
            address,
            manifest,
            is_new,
        } = publish(&Publication {
            image: &self.image,
            name: &self.name,
            key,
            store: &self.to,
            version: self.as_version,
            base: self.base.as_deref(),
            kernel,
            recorder: (!self.no_start_up_set).then_some(recorder),
        })?;
        let verb = if is_new { "published" } else { "unchanged:" };
        print(&format!(
            "{verb} version {} of {address}\n",
            manifest.version
        ))
    }

    /// In a process of its own, which has neither our input and output nor the key.
    fn boot(&self, socket: &Path, settings: &Settings, kernel: Option<&Path>) -> Result<()> {
        let mut run = Command::new("/proc/self/exe");
        run.args(["run", "--timeout", &self.record_for.to_string()])
            .args(["--memory", &format!("{}M", self.memory.mib)])
            .args(kernel.iter().flat_map(|&it| [Path::new("--kernel"), it]))
            .args([Path::new("--recorded-root"), socket])
            .arg(serde_json::to_string(settings).map_err(Error::new)?)
            .arg("--")
            .args(&self.command);
        let status = die_with_parent(&mut run)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .status()?;
        match status.code() {
            Some(0 | TIMED_OUT) => {}
            Some(code) if code != i32::from(LAUNCHER_FAILED) => warn(
                &Error::new(format!(
                    "the recorded command failed ({status}), so the start-up set may be short"
                ))
                .help("give one that reads what the image's work does, after --"),
            ),
            _ => {
                return Err(
                    Error::new("the guest that records the start-up set did not run")
                        .help("mend the cause above, or publish with --no-start-up-set"),
                );
            }
        }
        Ok(())
    }
}

/// Every reader of the store would get the key.
fn refuse_key_in(key: &Path, folders: [&Path; 2]) -> Result<()> {
    let key = key.canonicalize()?;
    let holds_key = |folder: &&Path| folder.canonicalize().is_ok_and(|it| key.starts_with(it));
    folders
        .into_iter()
        .find(holds_key)
        .map_or(Ok(()), |folder| {
            Err(Error::new(format!(
                "the key lies in {folder:?}, so it would be published too"
            ))
            .help("keep the key outside the image and the store"))
        })
}

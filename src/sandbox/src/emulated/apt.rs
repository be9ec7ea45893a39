//! Debian's packages, unpacked and never installed.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use jumpjack_error::{Error, Result};
use jumpjack_image::cache::EMULATED_HOST;

use crate::child::output_of;
use crate::terminal::warn;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Makes the emulated host's folder `name` in the cache, unless it is there. Returns its path.
pub fn keep_once(name: &str, fill: impl FnOnce(&Path, &Path) -> Result<()>) -> Result<PathBuf> {
    if EMULATED_HOST.make_once(name, fill)? {
        EMULATED_HOST
            .keep_in_bounds()
            .unwrap_or_else(|it| warn(&it));
    }
    EMULATED_HOST.path(name)
}

/// A set of apt's package lists.
pub struct Lists {
    /// Replaces the system's sources and lists.
    config: Option<PathBuf>,
}

impl Lists {
    /// Those of the last `apt-get update`.
    pub const SYSTEM: Self = Self { config: None };

    /// The backports for this release of Debian, from the mirror that apt already uses. They are
    /// fetched into `work`, so the system's own lists stay as they are.
    pub fn backports(work: &Path) -> Result<Self> {
        let (mirror, release) = debian_mirror()?;
        let folder = work.join("apt");
        fs::create_dir_all(folder.join("lists/partial"))?;
        fs::write(
            folder.join("sources.list"),
            format!("deb [arch=amd64 signed-by={KEYRING}] {mirror} {release}-backports main\n"),
        )?;
        // apt's configuration has no way to escape a quote.
        let path = (folder.to_str().filter(|path| !path.contains(['"', '\n'])))
            .ok_or_else(|| Error::new(format!("apt cannot work in {folder:?}")))?;
        let config = folder.join("apt.conf");
        fs::write(
            &config,
            format!(
                "Dir::Etc::sourcelist \"{path}/sources.list\";\n\
                 Dir::Etc::sourceparts \"/dev/null\";\n\
                 Dir::State::lists \"{path}/lists\";\n\
                 Dir::State::status \"/dev/null\";\n\
                 Dir::Cache \"{path}\";\n\
                 #clear APT::Update::Pre-Invoke;\n\
                 #clear APT::Update::Post-Invoke;\n\
                 #clear APT::Update::Post-Invoke-Success;\n"
            ),
        )?;
        let lists = Self {
            config: Some(config),
        };
        output_of(lists.apt_get().args(["update", "-qq", "--error-on=any"]))?;
        Ok(lists)
    }

    /// Downloads `packages` into `work`, and unpacks them all into `destination`.
    pub fn unpack(&self, packages: &[&str], work: &Path, destination: &Path) -> Result<()> {
        let archives = work.join("archives");
        fs::create_dir(&archives)?;
        let mut download = self.apt_get();
        download.args(["download", "-qq"]).args(packages);
        output_of(download.current_dir(&archives))?;
        for archive in fs::read_dir(archives)? {
            let mut extract = Command::new("dpkg-deb");
            extract.arg("--extract").arg(archive?.path());
            output_of(extract.arg(destination))?;
        }
        Ok(())
    }

    fn apt_get(&self) -> Command {
        let mut command = Command::new("apt-get");
        if let Some(config) = &self.config {
            command.arg("--config-file").arg(config);
        }
        command
    }
}

/// The address of the system's Debian mirror, and the name of its release.
pub fn debian_mirror() -> Result<(String, String)> {
    let targets = output_of(Command::new("apt-get").args([
        "indextargets",
        "--format",
        "$(REPO_URI) $(CODENAME)",
        "Origin: Debian",
        "Label: Debian",
    ]))?;
    // A name with a hyphen is that of a release's updates.
    (targets.lines().filter_map(|line| line.split_once(' ')))
        .find(|(_, release)| !release.contains('-'))
        .map(|(mirror, release)| (mirror.to_owned(), release.to_owned()))
        .ok_or_else(|| Error::new("apt knows no mirror of Debian"))
}

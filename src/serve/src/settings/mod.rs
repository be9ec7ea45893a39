//! The flags and the config file, which have the same settings.

mod function;
mod values;

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

pub use function::{FunctionSettings, Network};
use jumpjack_base::InputFile;
use jumpjack_error::{Context, Error, Result, in_toml};
use jumpjack_image::is_in_registry;
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::verified::Address;
use serde::Deserialize;
use values::{Count, Listen, from_home, parse_function};
pub use values::{Parsed, Time};

use crate::plan::{Credentials, Jailing};

const MAX_FILE_MIB: u64 = 1;

/// The flags of `jumpjack serve`.
#[derive(Clone, clap::Args)]
#[command(about = None, long_about = None)]
pub struct CommandLine {
    /// A function, and its zip, root folder, tar, OCI layout, `docker save` archive, ext4 file, docker://REGISTRY/NAME:TAG or verified:URL/NAME; may be repeated
    #[arg(long, value_name = "NAME=IMAGE", value_parser = parse_function)]
    function: Vec<(String, PathBuf)>,
    /// A TOML file of settings, also for each function by itself; SIGHUP reads it again
    #[arg(long, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    #[command(flatten)]
    flags: Settings,
}

/// The settings of the server and of its functions, as they were given.
#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// A prepared kernel, a vmlinux or a bzImage [default: the microvm kernel]
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// The kernel's modules, if its drivers are not built in [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) modules: Option<PathBuf>,
    /// The public key of a verified: image's publisher; may be repeated
    #[arg(long, value_name = "KEY.pub")]
    #[serde(deserialize_with = "values::one_or_many")]
    pub(crate) trust: Vec<PathBuf>,
    /// How often the stores of verified: images are asked for a new version [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub(crate) refresh: Option<Parsed<Time>>,
    /// How each sandbox's layout is randomized [default: auto]
    #[arg(long, value_name = "MODE")]
    pub(crate) randomization: Option<Randomization>,
    /// Any address but the loopback needs [auth] in the config file [default: 127.0.0.1:9001]
    #[arg(long, value_name = "IP:PORT")]
    pub(crate) listen: Option<Parsed<Listen>>,
    /// Where the sandboxes' files and jails go [default: $XDG_RUNTIME_DIR, else $TMPDIR]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) state_dir: Option<PathBuf>,
    /// Whether the monitors run in jails: auto, required or off [default: auto]
    #[arg(long, value_name = "WHEN", value_parser = jailing)]
    pub(crate) jailer: Option<Jailing>,
    /// How long accepted calls get after SIGTERM [default: the longest timeout, and a minute]
    #[arg(long, value_name = "TIME")]
    pub(crate) drain_timeout: Option<Parsed<Time>>,
    #[arg(skip)]
    pub(crate) first_jail_user: Option<Parsed<Count<1000, 4_000_000_000>>>,
    #[arg(skip)]
    pub(crate) region: Option<String>,
    #[arg(skip)]
    pub(crate) store: Option<String>,
    #[arg(skip)]
    pub(crate) auth: Credentials,
    #[arg(skip)]
    pub(crate) runtimes: BTreeMap<String, PathBuf>,
    #[arg(skip)]
    pub(crate) roles: BTreeMap<String, Role>,
    #[arg(skip)]
    pub(crate) deployed: BTreeMap<String, FunctionSettings>,
    #[arg(skip)]
    pub(crate) functions: BTreeMap<String, FunctionSettings>,
    #[command(flatten, next_help_heading = "For each function")]
    pub(crate) defaults: FunctionSettings,
}

/// What AWS's SDKs in a function sign with.
#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Role {
    pub access_key_id: String,
    pub secret_access_key: String,
    pub session_token: Option<String>,
}

/// Whether `image` is in a registry or a store, and so no path.
pub fn is_url(image: &Path) -> bool {
    is_in_registry(image) || Address::is_meant(image)
}

fn jailing(text: &str) -> Result<Jailing, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "write auto, required or off")
}

impl CommandLine {
    /// Reads the config file. A function's own settings come first, then the flags, then the file's defaults.
    pub(crate) fn settings(&self) -> Result<Settings> {
        let file = self.config.as_deref().map(Settings::read).transpose()?;
        let mut settings = self.flags.clone().over(file.unwrap_or_default());
        let mut named = HashSet::new();
        for (name, image) in self.function.clone() {
            if !named.insert(name.clone()) {
                return Err(Error::new(format!("the function {name:?} is given twice"))
                    .help("give each a name of its own"));
            }
            settings.functions.entry(name).or_default().image = Some(image);
        }
        if settings.functions.is_empty() && settings.auth.is_empty() {
            return Err(Error::new("there is no function to serve")
                .help("give --function NAME=IMAGE, or a --config file with [functions.NAME], or with [auth] to deploy to"));
        }
        settings
            .defaults
            .check_replication(false)
            .context(|| "[defaults]")?;
        for (name, function) in &mut settings.functions {
            function
                .check_replication(true)
                .context(|| format!("the function {name:?}"))?;
            *function = std::mem::take(function).over(settings.defaults.clone());
        }
        for (name, function) in &mut settings.deployed {
            function
                .check_replication(false)
                .context(|| format!("[deployed.{name}]"))?;
            *function = std::mem::take(function).over(settings.defaults.for_deployed());
        }
        Ok(settings)
    }
}

impl Settings {
    /// The first that differs from `other`, of those that only a new server can change.
    pub(crate) fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let user = |it: &Self| it.first_jail_user.map(|it| it.0.0);
        let address = |it: &Self| it.listen.map(|it| it.0.0);
        let differences = [
            ("kernel", self.kernel != other.kernel),
            ("modules", self.modules != other.modules),
            ("randomization", self.randomization != other.randomization),
            ("listen", address(self) != address(other)),
            ("state_dir", self.state_dir != other.state_dir),
            ("jailer", self.jailer != other.jailer),
            ("first_jail_user", user(self) != user(other)),
            ("region", self.region != other.region),
            ("store", self.store != other.store),
        ];
        differences
            .into_iter()
            .find_map(|(name, differs)| differs.then_some(name))
    }

    /// Its paths start at its own folder.
    fn read(path: &Path) -> Result<Self> {
        let text = InputFile::open(path)?.text(MAX_FILE_MIB)?;
        let mut settings: Self = (toml::from_str(&text).map_err(|it: toml::de::Error| {
            in_toml(it.message(), it.span(), &text, "docs/serve.md")
        }))
        .context(|| format!("cannot use the config file {path:?}"))?;
        let functions = (settings
            .functions
            .values_mut()
            .chain(settings.deployed.values_mut()))
        .chain([&mut settings.defaults]);
        let mut functions: Vec<_> = functions.collect();
        // A variable is text, so 3.10 is not 3.1, and 0o22 is not 18.
        for value in (functions.iter_mut()).flat_map(|it| it.environment.values_mut()) {
            let typed = &text[value.span()];
            if !typed.starts_with(['"', '\'']) {
                value.get_mut().0 = typed.into();
            }
        }
        let own = [
            &mut settings.kernel,
            &mut settings.modules,
            &mut settings.state_dir,
        ];
        let images = functions.into_iter().flat_map(|it| &mut it.image);
        let images = (images.chain(settings.runtimes.values_mut())).filter(|it| !is_url(it));
        for file in images
            .chain(&mut settings.trust)
            .chain(own.into_iter().flatten())
        {
            *file = path.with_file_name("").join(from_home(file.clone()));
        }
        Ok(settings)
    }

    /// These flags, over a file's settings.
    fn over(self, file: Self) -> Self {
        Self {
            kernel: self.kernel.or(file.kernel),
            modules: self.modules.or(file.modules),
            trust: [self.trust, file.trust].concat(),
            refresh: self.refresh.or(file.refresh),
            randomization: self.randomization.or(file.randomization),
            listen: self.listen.or(file.listen),
            state_dir: self.state_dir.or(file.state_dir),
            jailer: self.jailer.or(file.jailer),
            drain_timeout: self.drain_timeout.or(file.drain_timeout),
            defaults: self.defaults.over(file.defaults),
            ..file
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_starts_at_the_files_folder_and_a_name_in_a_registry_stays() {
        let name = "docker://registry.example/app:v1";
        let folder = jumpjack_base::TempFolder::new().unwrap();
        let text = format!("functions.a.image = 'root'\nfunctions.b.image = '{name}'\n");
        let file = folder.write("serve.toml", text.as_bytes()).unwrap();
        let functions = Settings::read(&file).unwrap().functions.into_values();
        let images: Vec<_> = functions.flat_map(|it| it.image).collect();
        assert_eq!(images[0], folder.path().join("root"));
        assert_eq!(images[1].as_os_str(), name);
    }
}

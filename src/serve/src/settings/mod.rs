//! The flags and the config file, which have the same settings.

mod values;

use std::collections::{BTreeMap, HashSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use jumpjack_base::{InputFile, MemorySize};
use jumpjack_error::{Context, Error, Result, suggestion_for};
use jumpjack_image::is_in_registry;
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::network::Cidr;
use serde::Deserialize;
use toml::Spanned;
use values::{Count, Listen, from_home};
pub use values::{Parsed, Time, parse_function};

use crate::plan::{Credentials, Jailing};

const MAX_FILE_MIB: u64 = 1;

/// The settings of the server and of its functions, as they were given.
#[derive(Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[command(about = None, long_about = None)]
pub struct Settings {
    /// A prepared kernel, a vmlinux or a bzImage [default: the microvm kernel]
    #[arg(long, value_name = "FILE")]
    pub(crate) kernel: Option<PathBuf>,
    /// The kernel's modules, if its drivers are not built in [default: /lib/modules/RELEASE]
    #[arg(long, value_name = "FOLDER")]
    pub(crate) modules: Option<PathBuf>,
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
    pub(crate) auth: Credentials,
    #[arg(skip)]
    pub(crate) functions: BTreeMap<String, FunctionSettings>,
    #[command(flatten, next_help_heading = "For each function")]
    pub(crate) defaults: FunctionSettings,
}

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FunctionSettings {
    /// A sandbox's memory, such as 512M or 2G [default: 256M]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Parsed<MemorySize>>,
    /// A sandbox's virtual processors [default: 1]
    #[arg(long, value_name = "N")]
    #[serde(alias = "vcpus")]
    pub cpus: Option<Parsed<Count<1, 32>>>,
    /// A call's time limit, from when the runtime takes it [default: 30s]
    #[arg(long, value_name = "TIME")]
    pub timeout: Option<Parsed<Time>>,
    /// The time that a sandbox has to ask for its first event [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub start_timeout: Option<Parsed<Time>>,
    /// Calls at once [default: 4, or --warm if that is more]
    #[arg(long, value_name = "N")]
    pub concurrency: Option<Parsed<Count<1, 10_000>>>,
    /// Sandboxes that are kept ready [default: 1]
    #[arg(long, value_name = "N")]
    pub warm: Option<Parsed<Count<0, 10_000>>>,
    /// Calls that may wait; one more gets a 429 [default: 64]
    #[arg(long, value_name = "N")]
    pub queue: Option<Parsed<Count<0, 100_000>>>,
    /// The age at which a sandbox is replaced [default: 15m]
    #[arg(long, value_name = "TIME")]
    pub max_age: Option<Parsed<Time>>,
    /// The calls after which a sandbox is replaced; 1 gives each call a new layout
    #[arg(long, value_name = "N")]
    pub max_calls: Option<Parsed<Count<1, { u32::MAX }>>>,
    /// How long a sandbox beyond --warm stays without a call [default: 5m]
    #[arg(long, value_name = "TIME")]
    pub idle_timeout: Option<Parsed<Time>>,
    /// How often an event that has failed runs again, before it is a dead letter [default: 2]
    #[arg(long, value_name = "N")]
    pub retries: Option<Parsed<Count<0, 2>>>,
    /// The wait before the first of those times; the second waits twice as long [default: 1m]
    #[arg(long, value_name = "TIME")]
    pub retry_delay: Option<Parsed<Time>>,
    /// The handler's name, such as app.handler
    #[arg(long, value_name = "NAME")]
    pub handler: Option<String>,
    /// A variable for the function; may be repeated
    #[arg(long = "env", value_name = "NAME=VALUE", value_parser = values::variable)]
    #[serde(skip)]
    pub variables: Vec<(String, String)>,
    #[arg(skip)]
    #[serde(alias = "env")]
    pub environment: BTreeMap<String, Spanned<Parsed<String>>>,
    #[arg(skip)]
    pub image: Option<PathBuf>,
    #[arg(skip)]
    pub command: Option<Vec<String>>,
    #[arg(skip)]
    pub network: Option<Network>,
    #[arg(skip)]
    pub cgroup: BTreeMap<String, Parsed<String>>,
}

#[derive(Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Network {
    pub taps: Vec<String>,
    /// One for each TAP, or none.
    #[serde(default)]
    pub addresses: Vec<Parsed<Cidr>>,
    pub gateway: Option<Ipv4Addr>,
    #[serde(default)]
    pub dns: Vec<Ipv4Addr>,
}

fn jailing(text: &str) -> Result<Jailing, &'static str> {
    serde_json::from_value(text.into()).map_err(|_| "write auto, required or off")
}

impl Settings {
    /// Adds the `config` file and the `functions` of the command line to these flags. A function's
    /// own settings come first, then the flags, then the file's defaults.
    pub fn complete(
        self,
        config: Option<&Path>,
        functions: Vec<(String, PathBuf)>,
    ) -> Result<Self> {
        let file = config.map(Self::read).transpose()?;
        let (mut settings, mut named) = (self.over(file.unwrap_or_default()), HashSet::new());
        for (name, image) in functions {
            if !named.insert(name.clone()) {
                return Err(Error::new(format!("the function {name:?} is given twice"))
                    .help("give each a name of its own"));
            }
            settings.functions.entry(name).or_default().image = Some(image);
        }
        if settings.functions.is_empty() {
            return Err(Error::new("there is no function to serve")
                .help("give --function NAME=IMAGE, or a --config file with [functions.NAME]"));
        }
        for function in settings.functions.values_mut() {
            *function = std::mem::take(function).over(settings.defaults.clone());
        }
        Ok(settings)
    }

    /// Its paths start at its own folder.
    fn read(path: &Path) -> Result<Self> {
        let text = InputFile::open(path)?.text(MAX_FILE_MIB)?;
        let mut settings: Self = (toml::from_str(&text).map_err(|error| explain(&error, &text)))
            .context(|| format!("cannot use the config file {path:?}"))?;
        let functions = (settings.functions.values_mut()).chain([&mut settings.defaults]);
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
        let images = functions.into_iter().map(|it| &mut it.image);
        let images = images.filter(|it| !it.as_deref().is_some_and(is_in_registry));
        for file in images.chain(own).flatten() {
            *file = path.with_file_name("").join(from_home(file.clone()));
        }
        Ok(settings)
    }

    /// These flags, over a file's settings.
    fn over(self, file: Self) -> Self {
        Self {
            kernel: self.kernel.or(file.kernel),
            modules: self.modules.or(file.modules),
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

impl FunctionSettings {
    fn over(self, mut lower: Self) -> Self {
        lower.environment.extend(self.environment);
        for (name, value) in self.variables {
            (lower.environment).insert(name, Spanned::new(0..0, Parsed(value)));
        }
        lower.cgroup.extend(self.cgroup);
        Self {
            memory: self.memory.or(lower.memory),
            cpus: self.cpus.or(lower.cpus),
            timeout: self.timeout.or(lower.timeout),
            start_timeout: self.start_timeout.or(lower.start_timeout),
            concurrency: self.concurrency.or(lower.concurrency),
            warm: self.warm.or(lower.warm),
            queue: self.queue.or(lower.queue),
            max_age: self.max_age.or(lower.max_age),
            max_calls: self.max_calls.or(lower.max_calls),
            idle_timeout: self.idle_timeout.or(lower.idle_timeout),
            retries: self.retries.or(lower.retries),
            retry_delay: self.retry_delay.or(lower.retry_delay),
            handler: self.handler.or(lower.handler),
            image: self.image.or(lower.image),
            command: self.command.or(lower.command),
            network: self.network.or(lower.network),
            ..lower
        }
    }
}

/// Without the line or its value, which may hold a secret.
fn explain(error: &toml::de::Error, text: &str) -> Error {
    let start = error.span().map_or(0, |span| span.start);
    let (before, rest) = text.split_at_checked(start).unwrap_or((text, ""));
    let line = before.split('\n').count();
    let column = before.chars().rev().take_while(|&it| it != '\n').count() + 1;
    let is_typographic = |it: &char| matches!(it, '\u{a0}' | '\u{200b}' | '\u{2018}'..='\u{201e}');
    let stray = (rest.chars().take_while(|&it| it != '\n')).find(is_typographic);
    let retype = |it| format!("type a plain quote or space in place of U+{it:04X}");
    let help = (suggestion_for(error.message()).or(stray.map(u32::from).map(retype)))
        .unwrap_or_else(|| "correct the TOML; docs/serve.md lists the settings".into());
    let message = error.message().trim();
    let message = match message.rsplit_once(", expected ") {
        Some((found, expected)) if found.starts_with("invalid type") => {
            format!("expected {expected}")
        }
        _ => message.into(),
    };
    Error::new(format!("line {line} column {column}: {message}")).help(help)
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

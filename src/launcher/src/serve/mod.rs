//! `jumpjack serve`: turns the settings into a plan, and hands that to the function server.

mod fallback;
mod function;
mod settings;
mod values;

use std::collections::HashSet;
use std::env;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::time::Duration;

pub use fallback::SecondHalf;
use jumpjack_error::{Context, Error, Result};
use jumpjack_serve::{Credentials, EventFolder, Listeners, Plan, StateFolder};
use settings::Settings;

use crate::kernel::{self, Randomization};
use crate::terminal::warn;
use crate::{initramfs, kvm, places, scratch, terminal};

const DEFAULT_PORT: u16 = 9001;
/// Above the numbers that distributions give to users and to containers.
const FIRST_JAIL_USER: u32 = 1_900_000_000;
const MIN_SECRET: usize = 16;
/// For queued calls, and sandboxes that have yet to boot.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Options {
    /// A function, and its root folder, tar, OCI layout, `docker save` archive or ext4 file; may be repeated
    #[arg(long, value_name = "NAME=IMAGE", value_parser = values::function)]
    function: Vec<(String, PathBuf)>,
    /// A TOML file of settings, also for each function by itself
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    settings: Settings,
}

impl Options {
    pub fn run(self) -> Result<u8> {
        behave_as_a_server();
        let (settings, own_kvm) = (self.settings()?, kvm::check());
        let mut taps = HashSet::new();
        for (name, function) in &settings.functions {
            function::check(name, function).context(|| about(name))?;
            fallback::check(name, own_kvm.is_err() && function.network.is_some())?;
            if let Some(tap) = function
                .network
                .iter()
                .flat_map(|it| &it.taps)
                .find(|&tap| !taps.insert(tap))
            {
                return Err(Error::new(format!("the TAP {tap:?} is given twice"))
                    .help("give each function TAPs of its own"));
            }
        }
        let (region, listener) = (region(&settings)?, listen(&settings)?);
        let state =
            StateFolder::claim(&settings.state_dir.clone().unwrap_or_else(default_state_dir))?;
        let (kernel, modules) = kernel::with_modules(
            settings.kernel.as_deref(),
            settings.modules.as_deref(),
            !taps.is_empty(),
        )?;
        let planned = settings
            .functions
            .iter()
            .map(|(name, it)| function::plan(name, it).context(|| about(name)));
        let (functions, _images): (Vec<_>, Vec<_>) = planned.collect::<Result<_>>()?;

        let initramfs = state.path().join(initramfs::FILE);
        (fs::write(&initramfs, initramfs::for_functions(&modules)))
            .and_then(|()| fs::set_permissions(&initramfs, Permissions::from_mode(0o444)))
            .context(|| format!("cannot write {initramfs:?}"))
            .help("give a --state-dir that has room")?;
        let longest = functions
            .iter()
            .map(|function| function.timeout)
            .max()
            .unwrap_or_default();
        let mut plan = Plan {
            address: listener.local_addr()?,
            monitor: places::monitor()?,
            jailer: places::sibling(places::JAILER).ok(),
            jailing: settings.jailer.unwrap_or_default(),
            first_jail_user: settings
                .first_jail_user
                .map_or(FIRST_JAIL_USER, |it| it.0.0),
            kernel,
            randomization: settings
                .randomization
                .unwrap_or(Randomization::Auto)
                .name()
                .into(),
            extra_boot_args: crate::emulate::emulator::guest_args(own_kvm.is_err())?.into(),
            initramfs,
            cache: places::cache_folder("")?,
            events: None,
            region,
            credentials: settings.auth.clone(),
            drain_timeout: settings
                .drain_timeout
                .map_or(longest + DRAIN_MARGIN, |it| it.0.0),
            functions,
        };
        let events = claim_events(&settings, &plan).context(|| "every Event will be refused");
        plan.events = (events.as_ref().inspect_err(|it| warn(it)).ok()).map(|it| it.path().into());
        match own_kvm {
            Ok(()) => jumpjack_serve::serve(
                plan,
                Listeners {
                    main: listener,
                    for_strangers: None,
                },
                state,
            )
            .map(|()| 0),
            Err(reason) => fallback::run(&plan, listener, &state, &reason),
        }
    }

    /// A function's own settings come first, then the flags, then the file's defaults.
    fn settings(self) -> Result<Settings> {
        let file = self.config.as_deref().map(Settings::read).transpose()?;
        let (mut settings, mut named) =
            (self.settings.over(file.unwrap_or_default()), HashSet::new());
        for (name, image) in self.function {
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
}

/// Neither a terminal that closes nor a log that nobody reads is a reason to end, or not to.
fn behave_as_a_server() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_IGN) };
    terminal::become_impatient();
}

fn claim_events(settings: &Settings, plan: &Plan) -> Result<EventFolder> {
    let images = settings.functions.values().flat_map(|it| &it.image);
    let images: Vec<_> = images.map(std::path::absolute).collect::<Result<_, _>>()?;
    let folder = EventFolder::claim(&places::lasting_state()?.join("events"), plan, &images)?;
    folder.warnings.iter().for_each(warn);
    Ok(folder)
}

fn about(function: &str) -> String {
    format!("the function {function:?}")
}

fn default_state_dir() -> PathBuf {
    let named = env::var_os("XDG_RUNTIME_DIR").filter(|folder| !folder.is_empty());
    named.map_or_else(scratch::temporary_folder, PathBuf::from)
}

/// It goes into headers, as part of an ARN.
fn region(settings: &Settings) -> Result<String> {
    let region = settings.region.as_deref().unwrap_or("us-east-1");
    if !(1..=64).contains(&region.len())
        || !region
            .bytes()
            .all(|it| it.is_ascii_alphanumeric() || it == b'-')
    {
        return Err(Error::new(format!("{region:?} cannot be a region"))
            .help("use letters, digits and hyphens"));
    }
    Ok(region.into())
}

fn check_credentials(credentials: &Credentials) -> Result<()> {
    let is_word = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
    if !credentials
        .keys
        .values()
        .chain(&credentials.tokens)
        .all(|secret| secret.len() >= MIN_SECRET && is_word(secret))
    {
        return Err(Error::new(format!("a secret in [auth] is shorter than {MIN_SECRET} characters, or has one that is not visible ASCII"))
            .help("make one with `openssl rand -hex 32`"));
    }
    match credentials
        .keys
        .keys()
        .find(|id| id.is_empty() || !is_word(id) || id.contains(['/', ',']))
    {
        Some(id) => {
            Err(Error::new(format!("{id:?} cannot be an access key id"))
                .help("use letters and digits"))
        }
        None => Ok(()),
    }
}

fn listen(settings: &Settings) -> Result<TcpListener> {
    check_credentials(&settings.auth)?;
    let address = settings.listen.map_or(
        SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT)),
        |it| it.0.0,
    );
    if !address.ip().to_canonical().is_loopback() && settings.auth.is_empty() {
        return Err(Error::new(format!("{address} is not the loopback, and anyone who reaches it could call the functions"))
            .help("configure authentication with keys or tokens under [auth] in a --config file, or listen on 127.0.0.1"));
    }
    (TcpListener::bind(address).context(|| format!("cannot listen on {address}")))
        .help("choose another address with --listen")
}

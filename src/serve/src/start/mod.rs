//! From the settings to a running server: checking them, making every file, and falling back.

mod fallback;
mod function;

use std::collections::HashSet;
use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use fallback::second_half;
use jumpjack_base::{TempFolder, path_from_env, xdg_folder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::kernel::{GuestKernel, Needs, Randomization};
use jumpjack_sandbox::protocol::BootOptions;
use jumpjack_sandbox::terminal::{self, warn};
use jumpjack_sandbox::{initramfs, kvm, places};

use crate::events::EventFolder;
use crate::front::Listeners;
use crate::plan::{Credentials, Plan};
use crate::server;
use crate::settings::Settings;

const DEFAULT_PORT: u16 = 9001;
/// Above the numbers that distributions give to users and to containers.
const FIRST_JAIL_USER: u32 = 1_900_000_000;
const MIN_SECRET: usize = 16;
/// For queued calls, and sandboxes that have yet to boot.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

/// Serves until SIGTERM or SIGINT, and then until the calls that were accepted are answered. The log
/// goes to standard output. No microVM outlives this call, or the process.
pub fn run(settings: Settings) -> Result<u8> {
    terminal::behave_as_a_server();
    let own_kvm = kvm::check();
    let mut taps = HashSet::new();
    for (name, function) in &settings.functions {
        function::check(name, function).context(|| about(name))?;
        fallback::check(name, own_kvm.is_err() && function.network.is_some())?;
        let mut own = function.network.iter().flat_map(|it| &it.taps);
        if let Some(tap) = own.find(|&tap| !taps.insert(tap)) {
            return Err(Error::new(format!("the TAP {tap:?} is given twice"))
                .help("give each function TAPs of its own"));
        }
    }
    let (region, listener) = (region(&settings)?, listen(&settings)?);
    let parent = (settings.state_dir.clone()).or_else(|| path_from_env("XDG_RUNTIME_DIR"));
    let state = make_state_folder(&parent.unwrap_or_else(TempFolder::default_parent))?;
    let needs = Needs {
        network: !taps.is_empty(),
        ..Needs::default()
    };
    let GuestKernel {
        path: kernel,
        modules,
        ..
    } = GuestKernel::get(
        settings.kernel.as_deref(),
        settings.modules.as_deref(),
        needs,
    )?;
    let plan_one = |(name, it): (&String, _)| function::plan(name, it).context(|| about(name));
    let planned = settings.functions.iter().map(plan_one);
    let (functions, _images): (Vec<_>, Vec<_>) = planned.collect::<Result<_>>()?;

    let initramfs = initramfs::write(state.path(), BootOptions::default(), &modules)
        .help("give a --state-dir that has room")?;
    // A jail's user reads it.
    fs::set_permissions(&initramfs, Permissions::from_mode(0o444))?;
    let longest = functions.iter().map(|function| function.timeout).max();
    let default_drain = longest.unwrap_or_default() + DRAIN_MARGIN;
    let mut plan = Plan {
        address: listener.local_addr()?,
        monitor: places::monitor()?,
        jailer: places::sibling(places::JAILER).ok(),
        jailing: settings.jailer.unwrap_or_default(),
        first_jail_user: (settings.first_jail_user).map_or(FIRST_JAIL_USER, |it| it.0.0),
        kernel,
        randomization: settings.randomization.unwrap_or(Randomization::Auto),
        initramfs,
        events: None,
        region,
        credentials: settings.auth.clone(),
        drain_timeout: settings.drain_timeout.map_or(default_drain, |it| it.0.0),
        functions,
    };
    let events = claim_events(&settings, &plan).context(|| "every Event will be refused");
    plan.events = (events.as_ref().inspect_err(|it| warn(it)).ok()).map(|it| it.path().into());
    if let Err(reason) = own_kvm {
        return fallback::run(&plan, listener, &state, &reason);
    }
    let listeners = Listeners {
        main: listener,
        for_strangers: None,
    };
    server::serve(plan, listeners, state).map(|()| 0)
}

fn make_state_folder(parent: &Path) -> Result<TempFolder> {
    (fs::create_dir_all(parent).context(|| format!("cannot make a folder in {parent:?}")))
        .and_then(|()| TempFolder::under(parent, "serve-"))
        .help("give --state-dir a local folder that you can write to")
}

fn claim_events(settings: &Settings, plan: &Plan) -> Result<EventFolder> {
    let images = settings.functions.values().flat_map(|it| &it.image);
    let from_anywhere = |image: &PathBuf| match jumpjack_image::is_in_registry(image) {
        true => Ok(image.clone()),
        false => std::path::absolute(image),
    };
    let images: Vec<_> = images.map(from_anywhere).collect::<Result<_, _>>()?;
    let lasting = xdg_folder("XDG_STATE_HOME", ".local/state").ok_or_else(|| {
        Error::new("there is no home folder for what must last")
            .help("point XDG_STATE_HOME at a folder that you can write to")
    })?;
    let folder = EventFolder::claim(&lasting.join("events"), plan, &images)?;
    folder.warnings.iter().for_each(warn);
    Ok(folder)
}

fn about(function: &str) -> String {
    format!("the function {function:?}")
}

/// It goes into headers, as part of an ARN.
fn region(settings: &Settings) -> Result<String> {
    let region = settings.region.as_deref().unwrap_or("us-east-1");
    let is_allowed = |it: u8| it.is_ascii_alphanumeric() || it == b'-';
    if !(1..=64).contains(&region.len()) || !region.bytes().all(is_allowed) {
        return Err(Error::new(format!("{region:?} cannot be a region"))
            .help("use letters, digits and hyphens"));
    }
    Ok(region.into())
}

fn check_credentials(credentials: &Credentials) -> Result<()> {
    let is_word = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
    let mut secrets = credentials.keys.values().chain(&credentials.tokens);
    if !secrets.all(|secret| secret.len() >= MIN_SECRET && is_word(secret)) {
        return Err(Error::new(format!("a secret in [auth] is shorter than {MIN_SECRET} characters, or has one that is not visible ASCII"))
            .help("make one with `openssl rand -hex 32`"));
    }
    let is_bad = |id: &&String| id.is_empty() || !is_word(id) || id.contains(['/', ',']);
    credentials.keys.keys().find(is_bad).map_or(Ok(()), |id| {
        Err(Error::new(format!("{id:?} cannot be an access key id")).help("use letters and digits"))
    })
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

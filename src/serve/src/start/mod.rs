//! From the settings to a running server: checking them, making every file, and falling back.

mod config;
mod fallback;
mod function;
mod reloader;
mod runtimes;
mod sources;

use std::fs::{self, Permissions};
use std::net::TcpListener;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

pub use fallback::second_half;
use jumpjack_base::{TempFolder, path_from_env, state_folder};
use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::Jailer;
use jumpjack_sandbox::kernel::{GuestKernel, Needs, Randomization};
use jumpjack_sandbox::protocol::BootOptions;
use jumpjack_sandbox::terminal::{self, warn};
use jumpjack_sandbox::{initramfs, kvm, places};
use reloader::{Hangups, Reloader};
use sd_notify::NotifyState;
use sources::Sources;
use tokio::sync::mpsc;

use crate::catalog::{self, FunctionStore, Phase, Record};
use crate::events::{EventFolder, Identity};
use crate::front::Listeners;
use crate::plan::{Config, Plan, is_name};
use crate::server::{self, Control};
use crate::settings::{CommandLine, Settings};

/// Serves until SIGTERM or SIGINT, and then until the calls that were accepted are answered. The log
/// goes to standard output. No microVM outlives this call, or the process.
pub fn run(command_line: CommandLine) -> Result<u8> {
    let settings = command_line.settings()?;
    terminal::behave_as_a_server();
    let (own_kvm, hangups) = (kvm::check(), Hangups::catch()?);
    let taps = config::check(&settings, own_kvm.is_ok())?;
    let (region, address) = (region(&settings)?, config::address(&settings));
    let listener = (TcpListener::bind(address).context(|| format!("cannot listen on {address}")))
        .help("choose another address with --listen")?;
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
    let store = command_line
        .config
        .as_deref()
        .map(|it| claim_store(&settings, it));
    let store = store.transpose()?.flatten();
    let deployed = store.as_ref().map(|it| catalog::read_all(it.path()));
    let deployed = deployed.transpose()?.unwrap_or_default();
    let mut sources = Sources::new(state.path(), needs).anew(&settings.trust);
    let config = config::make(
        &settings,
        &mut sources,
        &Default::default(),
        !deployed.is_empty(),
    )?;
    config.check_names(|name| deployed.iter().any(|it| it.name == name))?;

    let initramfs = initramfs::write(state.path(), BootOptions::default(), &modules)
        .help("give a --state-dir that has room")?;
    // A jail's user reads it.
    fs::set_permissions(&initramfs, Permissions::from_mode(0o444))?;
    let mut plan = Plan {
        address: listener.local_addr()?,
        monitor: places::monitor()?,
        jailer: places::sibling(places::JAILER).ok(),
        jailing: settings.jailer.unwrap_or_default(),
        first_jail_user: (settings.first_jail_user).map_or(Jailer::FIRST_USER, |it| it.0.0),
        kernel,
        randomization: settings.randomization.unwrap_or(Randomization::Auto),
        initramfs,
        events: None,
        store: store.as_ref().map(|it| it.path().into()),
        region,
    };
    let events = claim_events(&plan, &config, &deployed).context(|| "every Event will be refused");
    plan.events = (events.as_ref().inspect_err(|it| warn(it)).ok()).map(|it| it.path().into());
    let reloader = Reloader {
        command_line,
        has_kvm: own_kvm.is_ok(),
        has_networks: config.has_networks(),
        has_cgroups: config.has_cgroups(),
        has_deployed: !deployed.is_empty() || !settings.auth.is_empty(),
        settings,
        sources,
        known_taps: taps.clone(),
        taps,
    };
    if let Err(reason) = own_kvm {
        return fallback::run(
            (plan, config),
            listener,
            &state,
            &reason,
            (reloader, hangups),
        );
    }
    let (deliver, configs) = mpsc::channel(1);
    reloader.start(hangups, move |config| drop(deliver.blocking_send(config)));
    let listeners = Listeners {
        main: listener,
        for_strangers: None,
    };
    let notify = Box::new(tell_systemd);
    server::serve(
        (plan, config),
        listeners,
        state,
        Control { configs, notify },
    )
    .map(|()| 0)
}

/// It does nothing unless systemd has started the server.
fn tell_systemd(phase: Phase) {
    let state = match phase {
        Phase::Starting => return,
        Phase::Ready => NotifyState::Ready,
        Phase::Draining => NotifyState::Stopping,
    };
    if let Err(error) = sd_notify::notify(false, &[state]) {
        warn(&Error::from(error).context("cannot notify systemd"));
    }
}

fn make_state_folder(parent: &Path) -> Result<TempFolder> {
    (fs::create_dir_all(parent).context(|| format!("cannot make a folder in {parent:?}")))
        .and_then(|()| TempFolder::under(parent, "serve-"))
        .help("give --state-dir a local folder that you can write to")
}

/// A server can do without its store only if that has no functions.
fn claim_store(settings: &Settings, config: &Path) -> Result<Option<FunctionStore>> {
    let name = match &settings.store {
        Some(name) if is_name(name) => name.clone(),
        Some(name) => {
            return Err(Error::new(format!("{name:?} cannot be a store's name"))
                .help("use letters, digits, hyphens and underscores; XDG_STATE_HOME chooses its folder"));
        }
        None => FunctionStore::name_for(config)?,
    };
    let path = state_folder().map(|it| it.join("functions").join(name));
    match path.clone().and_then(|it| FunctionStore::claim(&it)) {
        Ok(store) => {
            store.orphans().iter().for_each(warn);
            Ok(Some(store))
        }
        Err(error) if path.is_ok_and(|it| catalog::has_functions(&it)) => Err(error),
        Err(error) if settings.functions.values().any(|it| it.tolerate.is_some()) => Err(error),
        Err(error) if !settings.auth.is_empty() => {
            warn(&error.context("nothing can be deployed"));
            Ok(None)
        }
        Err(_) => Ok(None),
    }
}

fn claim_events(plan: &Plan, config: &Config, deployed: &[Record]) -> Result<EventFolder> {
    let own = (config.functions.iter()).map(|it| Identity::of(it, plan, &config.credentials));
    let functions: Vec<_> = own
        .chain(deployed.iter().map(Identity::of_deployed))
        .collect();
    let folder = EventFolder::claim(&state_folder()?.join("events"), &functions)?;
    folder.warnings.iter().for_each(warn);
    Ok(folder)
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

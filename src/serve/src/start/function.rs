//! From one function's settings to its place in the plan.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use jumpjack_error::{Error, Result};
use jumpjack_sandbox::ScratchSize;
use jumpjack_sandbox::network::{Addressing, OrNone, Uplink, parse_name};

use super::runtimes::{self, Runtimes};
use crate::plan::{Code, Function, MAX_NAME, Replication, Root, Rules, Variables, is_name};
use crate::settings::{FunctionSettings, Network, Parsed, Time, is_url};

/// Below this, the kernel leaves nothing for a runtime.
const MIN_MEMORY_MIB: u32 = 64;
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const EPOCHS: std::ops::RangeInclusive<Duration> = Duration::from_millis(100)..=MAX_TIMEOUT;
/// The server holds it in memory, and its tar must fit the budget.
const MAX_STATE_MIB: u32 = 256;
/// Of the command and the variables together. Linux takes no longer variable.
const MAX_PROCESS_KIB: usize = 128;
/// The server sets these, and would override the user's without a word.
const RESERVED: [&str; 4] = [
    "AWS_LAMBDA_RUNTIME_API",
    "AWS_LAMBDA_FUNCTION_",
    "AWS_LAMBDA_LOG_GROUP_NAME",
    "AWS_LAMBDA_LOG_STREAM_NAME",
];

/// All that needs no image, so that a mistake is found before any is converted.
pub fn check(name: &str, settings: &FunctionSettings) -> Result<()> {
    if !is_name(name) {
        return Err(Error::new("that cannot be a function's name").help(format!(
            "use from 1 to {MAX_NAME} letters, digits, hyphens and underscores"
        )));
    }
    let Rules {
        warm, concurrency, ..
    } = rules(settings);
    if warm > concurrency {
        return Err(Error::new(format!(
            "warm is {warm}, above its concurrency of {concurrency}"
        ))
        .help("raise concurrency, or lower warm"));
    }
    if let mib @ ..MIN_MEMORY_MIB = memory_mib(settings) {
        return Err(Error::new(format!("its memory is {mib} MiB"))
            .help(format!("give it at least {MIN_MEMORY_MIB} MiB")));
    }
    if time(settings.timeout, 0) > MAX_TIMEOUT {
        return Err(
            Error::new("its timeout is longer than the limit of 24 hours")
                .help("a bare number is in seconds"),
        );
    }
    for name in settings.environment.keys() {
        if name.is_empty() || name.contains('=') {
            return Err(Error::new(format!("{name:?} cannot be a variable's name"))
                .help("use a name without ="));
        }
        if RESERVED.iter().any(|start| name.starts_with(start)) {
            return Err(Error::new(format!("the variable {name} is reserved"))
                .help("leave it out; the server sets it"));
        }
    }
    replication(settings)
        .iter()
        .try_for_each(|it| check_replication(it, settings))?;
    settings
        .network
        .iter()
        .try_for_each(|network| check_network(network, concurrency))
}

fn check_replication(replication: &Replication, settings: &FunctionSettings) -> Result<()> {
    let mib = replication.state_limit >> 20;
    let (cause, help): (String, _) = if settings.network.is_some() {
        (
            "its replicas have a network, through which each would see and do things of its own"
                .into(),
            "leave network out, or tolerate",
        )
    } else if !EPOCHS.contains(&replication.epoch) {
        (
            "its epoch is not from 100ms to 24h".into(),
            "give one that outlasts a boot, such as 30s",
        )
    } else if mib > MAX_STATE_MIB {
        (
            format!("its state is above the limit of {MAX_STATE_MIB} MiB"),
            "give a smaller one",
        )
    } else if mib > memory_mib(settings) / 2 {
        (
            format!("its state of {mib} MiB lies in its memory, and is more than half of that"),
            "raise memory, or lower state",
        )
    } else {
        return Ok(());
    };
    Err(Error::new(cause).help(help))
}

fn replication(settings: &FunctionSettings) -> Option<Replication> {
    Some(Replication {
        tolerate: settings.tolerate?.0.0.try_into().expect("it is at most 5"),
        epoch: time(settings.epoch, 30),
        state_limit: settings
            .state
            .map_or(32, |it| it.0.mib)
            .saturating_mul(1 << 20),
    })
}

fn check_network(network: &Network, concurrency: usize) -> Result<()> {
    let (taps, addresses) = (network.taps.len(), network.addresses.len());
    if taps <= concurrency {
        return Err(Error::new(format!(
            "it has {taps} TAPs for a concurrency of {concurrency}"
        ))
        .help("give it one for each call at once, and at least one more for a successor"));
    }
    if addresses != 0 && addresses != taps {
        return Err(
            Error::new(format!("it has {addresses} addresses for {taps} TAPs"))
                .help("give one for each, or none"),
        );
    }
    Ok(())
}

fn time(setting: Option<Parsed<Time>>, default_seconds: u64) -> Duration {
    setting.map_or(Duration::from_secs(default_seconds), |it| it.0.0)
}

fn memory_mib(settings: &FunctionSettings) -> u32 {
    settings.memory.map_or(256, |it| it.0.mib)
}

fn rules(settings: &FunctionSettings) -> Rules {
    let warm = settings.warm.map_or(1, |it| it.0.0) as usize;
    Rules {
        concurrency: settings
            .concurrency
            .map_or(warm.max(4), |it| it.0.0 as usize),
        warm,
        queue: settings.queue.map_or(64, |it| it.0.0 as usize),
        max_age: time(settings.max_age, 15 * 60),
        max_calls: settings.max_calls.map(|it| it.0.0),
        idle_timeout: time(settings.idle_timeout, 5 * 60),
    }
}

/// All but its code, for settings that have been checked. `taps_in_use` are this server's already.
pub fn template(
    name: &str,
    settings: &FunctionSettings,
    taps_in_use: &BTreeMap<String, String>,
) -> Result<Function> {
    let variables = settings.environment.clone().into_iter();
    let mut environment: Variables = variables
        .map(|(name, value)| (name, value.into_inner().0))
        .collect();
    environment.extend(settings.handler.clone().map(|it| ("_HANDLER".into(), it)));
    let cpus = settings.cpus.map_or(1, |it| it.0.0);
    let uplinks = settings.network.as_ref().map(|it| uplinks(it, taps_in_use));
    let function = Function {
        name: name.into(),
        source: String::new(),
        root: Root::default(),
        code: None,
        runtime: None,
        code_image: None,
        command: settings.command.clone().unwrap_or_default(),
        working_folder: String::new(),
        environment,
        scratch: settings
            .scratch
            .map_or(ScratchSize::nearest(512), |it| it.0),
        memory_mib: memory_mib(settings),
        cpus: cpus.try_into().expect("it is at most 32"),
        timeout: time(settings.timeout, 30),
        start_timeout: time(settings.start_timeout, 5 * 60),
        retries: settings.retries.map_or(2, |it| it.0.0),
        retry_delay: time(settings.retry_delay, 60),
        rules: rules(settings),
        replication: replication(settings),
        uplinks: uplinks.transpose()?.unwrap_or_default(),
        cgroup: (settings.cgroup.iter())
            .map(|(file, value)| (file.clone(), value.0.clone()))
            .collect(),
    };
    check_size(&function).map(|()| function)
}

/// Gives a [`template`] its image, or its zip and a runtime.
pub fn add_code(
    function: &mut Function,
    named: &Path,
    settings: &FunctionSettings,
    runtimes: &mut Runtimes,
) -> Result<()> {
    let source = match is_url(named) {
        true => named.into(),
        false => std::path::absolute(named)?,
    };
    function.source = source.to_string_lossy().into();
    if settings.runtime.is_none() && jumpjack_image::is_zip(named) {
        return Err(
            Error::new(format!("{named:?} is a zip, and has no runtime"))
                .help("give one with --runtime, such as python3.13, nodejs22.x or provided.al2023"),
        );
    }
    if let (Some(runtime), Some(image)) = (&settings.runtime, runtimes.sources.zip(named)?) {
        function.code = Some(Code::Disk(image.disk.clone()));
        function.code_image = Some(image);
        function.run_on(runtime, runtimes.get(runtime)?);
    } else {
        let (root, image) = runtimes.sources.root(named, "its image")?;
        let own = std::mem::replace(&mut function.environment, runtimes::variables(&image));
        function.environment.extend(own);
        function.root = root;
        function.command = command(settings, &image);
        function.working_folder = image.working_dir;
    }
    check_size(function)
}

/// Lambda's own images take the handler as their entry point's argument.
fn command(settings: &FunctionSettings, image: &jumpjack_image::Settings) -> Vec<String> {
    match (&settings.command, &settings.handler, &image.entrypoint[..]) {
        (Some(command), ..) => command.clone(),
        (None, Some(handler), start @ [_, ..]) => [start, std::slice::from_ref(handler)].concat(),
        (None, _, start) => [start, &image.cmd].concat(),
    }
}

fn check_size(function: &Function) -> Result<()> {
    let variables = function.environment.iter().flat_map(<[_; 2]>::from);
    let others = function.command.iter().chain([&function.working_folder]);
    let texts: Vec<_> = variables.chain(others).collect();
    if texts.iter().any(|text| text.contains('\0')) {
        return Err(Error::new("its command, folder or environment holds a NUL")
            .help("remove that character"));
    }
    if texts.iter().map(|text| text.len() + 1).sum::<usize>() > MAX_PROCESS_KIB << 10 {
        return Err(Error::new(format!(
            "its command and environment are larger than the limit of {MAX_PROCESS_KIB} KiB"
        ))
        .help("put large values in a file of the image"));
    }
    Ok(())
}

fn uplinks(network: &Network, in_use: &BTreeMap<String, String>) -> Result<Vec<Uplink>> {
    let uplink = |(index, name): (usize, &String)| {
        let name = parse_name(name)
            .map_err(|help| Error::new(format!("{name:?} cannot be a TAP")).help(help))?;
        let addressing = Addressing {
            address: network.addresses.get(index).map(|it| OrNone(Some(it.0))),
            gateway: network.gateway.map(|it| OrNone(Some(it))),
            name_servers: network.dns.clone(),
        };
        match in_use.contains_key(&name) {
            true => Uplink::in_use(&name, &addressing),
            false => Ok(Uplink::open(&name, &addressing)?.0),
        }
    };
    network.taps.iter().enumerate().map(uplink).collect()
}

//! From the settings to the config, at the start and at each SIGHUP.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use jumpjack_error::{Context, Error, Result};
use jumpjack_sandbox::kernel::Randomization;
use jumpjack_sandbox::verified::Address;

use super::runtimes::Runtimes;
use super::sources::Sources;
use super::{fallback, function};
use crate::plan::{Config, Credentials, Variables};
use crate::settings::{FunctionSettings, Role, Settings};

const DEFAULT_PORT: u16 = 9001;
const MIN_SECRET: usize = 16;

/// The function of each TAP.
pub type Taps = BTreeMap<String, String>;

/// All that needs no image, so that a mistake is found before any is converted.
pub fn check(settings: &Settings, has_kvm: bool) -> Result<Taps> {
    let mut taps = Taps::new();
    for (name, function) in settings.functions.iter().chain(&settings.deployed) {
        function::check(name, function).context(|| about(name))?;
        fallback::check(name, !has_kvm && function.network.is_some())?;
        let mut own = function.network.iter().flat_map(|it| &it.taps);
        if let Some(tap) = own.find(|&tap| taps.insert(tap.clone(), name.clone()).is_some()) {
            return Err(Error::new(format!("the TAP {tap:?} is given twice"))
                .help("give each function TAPs of its own"));
        }
    }
    for (name, function) in &settings.functions {
        check_own(function, settings).context(|| about(name))?;
    }
    for (name, function) in &settings.deployed {
        if let Some(setting) = function.deployers_choice() {
            return Err(Error::new(format!(
                "[deployed.{name}] has {setting}, which is the deployer's to choose"
            ))
            .help("leave it out"));
        }
    }
    let mut images =
        (settings.functions.values().flat_map(|it| &it.image)).chain(settings.runtimes.values());
    if !settings.trust.is_empty() && !images.any(|it| Address::is_meant(it)) {
        return Err(Error::new(
            "a key is trusted, but no image is a verified one, so nothing would be checked",
        )
        .help("name an image as verified:URL/NAME, or leave trust out"));
    }
    check_credentials(&settings.auth)?;
    let address = address(settings);
    if !address.ip().to_canonical().is_loopback() && settings.auth.is_empty() {
        return Err(Error::new(format!("{address} is not the loopback, and anyone who reaches it could call the functions"))
            .help("configure authentication with keys or tokens under [auth] in a --config file, or listen on 127.0.0.1"));
    }
    Ok(taps)
}

fn check_own(function: &FunctionSettings, settings: &Settings) -> Result<()> {
    if function.image.is_none() {
        return Err(Error::new("it has no image").help("add image = \"PATH\""));
    }
    if function.tolerate.is_some()
        && matches!(
            settings.randomization,
            Some(Randomization::None | Randomization::Kaslr)
        )
    {
        return Err(Error::new(
            "replicas need fgkaslr, since one leaked address gives any other layout away",
        )
        .help("leave randomization out"));
    }
    match &function.role {
        Some(role) if !settings.roles.contains_key(role) => {
            Err(Error::new(format!("there is no role {role:?}"))
                .help(format!("give its keys under [roles.{role}]")))
        }
        _ => Ok(()),
    }
}

pub fn address(settings: &Settings) -> SocketAddr {
    let default = SocketAddr::from((Ipv4Addr::LOCALHOST, DEFAULT_PORT));
    settings.listen.map_or(default, |it| it.0.0)
}

/// For settings that have been checked. Every runtime is converted only if the server `has_deployed`
/// functions, or may get some.
pub fn make(
    settings: &Settings,
    sources: &mut Sources,
    in_use: &Taps,
    has_deployed: bool,
) -> Result<Config> {
    let roles = settings.roles.iter();
    let roles: BTreeMap<_, _> = roles
        .map(|(name, it)| (name.clone(), variables(it)))
        .collect();
    let (mut runtimes, mut functions) = (Runtimes::find(&settings.runtimes, sources), Vec::new());
    for (name, own) in &settings.functions {
        let mut make = || {
            let mut function = function::template(name, own, in_use)?;
            function
                .environment
                .extend(own.role.iter().flat_map(|it| roles[it].clone()));
            let image = own.image.as_ref().expect("it was checked");
            function::add_code(&mut function, image, own, &mut runtimes).map(|()| function)
        };
        functions.push(make().context(|| about(name))?);
    }
    let template =
        |(name, own): (&String, _)| function::template(name, own, in_use).context(|| about(name));
    let takes_zips = has_deployed || !settings.auth.is_empty();
    let mut usual = settings.defaults.for_deployed();
    if takes_zips {
        function::check("any", &usual).context(|| "the defaults of deployed functions")?;
    } else {
        usual.cgroup.clear();
    }
    Ok(Config {
        credentials: settings.auth.clone(),
        drain_timeout: settings.drain_timeout.map(|it| it.0.0),
        functions,
        runtimes: (takes_zips
            .then(|| runtimes.into_all(&settings.runtimes))
            .transpose()?)
        .unwrap_or_default(),
        roles,
        template: template((&"[defaults]".into(), &usual))?,
        templates: settings
            .deployed
            .iter()
            .map(template)
            .collect::<Result<_>>()?,
    })
}

fn variables(role: &Role) -> Variables {
    let all = [
        ("AWS_ACCESS_KEY_ID", Some(&role.access_key_id)),
        ("AWS_SECRET_ACCESS_KEY", Some(&role.secret_access_key)),
        ("AWS_SESSION_TOKEN", role.session_token.as_ref()),
    ];
    (all.into_iter()
        .filter_map(|(name, value)| Some((name.into(), value?.clone()))))
    .collect()
}

fn about(function: &str) -> String {
    format!("the function {function:?}")
}

fn check_credentials(credentials: &Credentials) -> Result<()> {
    let is_word = |text: &String| text.bytes().all(|byte| byte.is_ascii_graphic());
    let mut secrets = credentials.keys.values().chain(&credentials.tokens);
    if !secrets.all(|secret| secret.len() >= MIN_SECRET && is_word(secret)) {
        return Err(Error::new(format!("a secret in [auth] is shorter than {MIN_SECRET} characters, or has one that is not visible ASCII"))
            .help("make one with `openssl rand -hex 32`"));
    }
    let is_known = |it| credentials.keys.contains_key(it) || credentials.tokens.contains(it);
    // Without its text, which may be a token.
    if let Some(index) = credentials
        .deployers
        .iter()
        .flatten()
        .position(|it| !is_known(it))
    {
        return Err(Error::new(format!(
            "deployer {} of [auth] is none of its access key ids or tokens",
            index + 1
        ))
        .help("add it to keys or tokens, or leave it out"));
    }
    let is_bad = |id: &&String| id.is_empty() || !is_word(id) || id.contains(['/', ',']);
    credentials.keys.keys().find(is_bad).map_or(Ok(()), |id| {
        Err(Error::new(format!("{id:?} cannot be an access key id")).help("use letters and digits"))
    })
}

//! Reading the config file again at each SIGHUP, on a thread of its own, since images take long.

use jumpjack_error::{Context, Error, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::config::{self, Taps};
use crate::plan::Config;
use crate::settings::{CommandLine, Settings};

const RESTART: &str = "start the server again for that";

/// A SIGHUP is kept from when this is made.
pub struct Hangups(Runtime, Signal);

impl Hangups {
    pub fn catch() -> Result<Self> {
        let runtime = jumpjack_sandbox::runtime()?;
        let signal = runtime.block_on(async { signal(SignalKind::hangup()) });
        Ok(Self(runtime, signal.context(|| "cannot catch SIGHUP")?))
    }
}

/// What the server was started with, and so what it can change.
pub struct Reloader {
    pub command_line: CommandLine,
    pub first: Settings,
    pub has_kvm: bool,
    pub has_networks: bool,
    pub has_cgroups: bool,
    pub has_deployed: bool,
    /// Those of the last config.
    pub taps: Taps,
    /// Those of every config so far, since a function that could not follow keeps its own.
    pub known_taps: Taps,
}

impl Reloader {
    pub fn start(
        mut self,
        mut hangups: Hangups,
        deliver: impl Fn(Result<Config>) + Send + 'static,
    ) {
        std::thread::spawn(move || {
            // On the emulated host nothing else keeps its images in the cache.
            let mut _last = None;
            while hangups.0.block_on(hangups.1.recv()).is_some() {
                deliver(self.read().inspect(|it| _last = Some(it.clone())));
            }
        });
    }

    fn read(&mut self) -> Result<Config> {
        let settings = self.command_line.settings()?;
        if let Some(name) = settings.fixed_difference(&self.first) {
            return Err(
                Error::new(format!("{name} cannot change while the server runs")).help(RESTART),
            );
        }
        let taps = config::check(&settings, self.has_kvm)?;
        let has_moved =
            |(tap, user): &(&String, _)| self.taps.get(*tap).is_some_and(|it| it != *user);
        if let Some((tap, _)) = taps.iter().find(has_moved) {
            return Err(
                Error::new(format!("the TAP {tap:?} is in use by another function")).help(
                    "take it from that one with one SIGHUP, and give it to this one with the next",
                ),
            );
        }
        self.has_deployed |= !settings.auth.is_empty();
        let config = config::make(&settings, &self.known_taps, self.has_deployed)?;
        let is_first = [
            ("network", config.has_networks() && !self.has_networks),
            ("cgroup", config.has_cgroups() && !self.has_cgroups),
        ];
        if let Some((name, _)) = is_first.iter().find(|it| it.1) {
            return Err(
                Error::new(format!("no function had a {name} when the server started"))
                    .help(RESTART),
            );
        }
        self.known_taps.extend(taps.clone());
        self.taps = taps;
        Ok(config)
    }
}

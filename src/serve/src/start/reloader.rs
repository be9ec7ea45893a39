//! Making new configs: at each SIGHUP, and when a store has a new version. Images take long, so this has
//! a thread of its own.

use std::time::Duration;

use jumpjack_error::{Context, Error, Result};
use tokio::runtime::Runtime;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::timeout;

use super::config::{self, Taps};
use super::sources::Sources;
use crate::plan::Config;
use crate::settings::{CommandLine, Settings};

const RESTART: &str = "start the server again for that";
const REFRESH: Duration = Duration::from_secs(30);

/// A SIGHUP is kept from when this is made.
pub struct Hangups(Runtime, Signal);

impl Hangups {
    pub fn catch() -> Result<Self> {
        let runtime = jumpjack_sandbox::runtime()?;
        let signal = runtime.block_on(async { signal(SignalKind::hangup()) });
        Ok(Self(runtime, signal.context(|| "cannot catch SIGHUP")?))
    }

    /// Says whether one has come before the time was over.
    fn wait(&mut self, time: Duration) -> bool {
        (self
            .0
            .block_on(async { timeout(time, self.1.recv()).await }))
        .is_ok()
    }
}

/// What the server was started with, and so what it can change.
pub struct Reloader {
    pub command_line: CommandLine,
    /// Those of the last config.
    pub settings: Settings,
    pub sources: Sources,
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
            loop {
                let period = self.settings.refresh.map_or(REFRESH, |it| it.0.0);
                if hangups.wait(if self.sources.has_verified() {
                    period
                } else {
                    Duration::MAX
                }) {
                    deliver(self.read());
                } else if self.sources.refresh() {
                    let Self {
                        settings,
                        sources,
                        known_taps,
                        has_deployed,
                        ..
                    } = &mut self;
                    deliver(config::make(settings, sources, known_taps, *has_deployed));
                }
            }
        });
    }

    fn read(&mut self) -> Result<Config> {
        let settings = self.command_line.settings()?;
        // Whatever else is wrong with them, a key that is withdrawn brings no more versions.
        self.sources.trusted.clone_from(&settings.trust);
        if let Some(name) = settings.fixed_difference(&self.settings) {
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
        let mut sources = self.sources.anew(&settings.trust);
        let config = config::make(&settings, &mut sources, &self.known_taps, self.has_deployed)?;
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
        (self.taps, self.settings, self.sources) = (taps, settings, sources);
        Ok(config)
    }
}

//! One function's settings.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::path::PathBuf;

use jumpjack_base::MemorySize;
use jumpjack_error::{Error, Result};
use jumpjack_sandbox::ScratchSize;
use jumpjack_sandbox::network::Cidr;
use serde::Deserialize;
use toml::Spanned;

use super::values::{self, Count, Parsed, Time};

#[derive(Clone, Default, clap::Args, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct FunctionSettings {
    /// A sandbox's memory, such as 512M or 2G [default: 256M]
    #[arg(long, value_name = "SIZE")]
    pub memory: Option<Parsed<MemorySize>>,
    /// The room in /tmp, which is on a disk [default: 512M]
    #[arg(long, value_name = "SIZE")]
    pub scratch: Option<Parsed<ScratchSize>>,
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
    /// What a zip runs on, such as python3.13, nodejs22.x or provided.al2023
    #[arg(long, value_name = "NAME")]
    pub runtime: Option<String>,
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
    pub role: Option<String>,
    #[arg(skip)]
    pub command: Option<Vec<String>>,
    #[arg(skip)]
    pub network: Option<Network>,
    #[arg(skip)]
    pub cgroup: BTreeMap<String, Parsed<String>>,
    #[arg(skip)]
    pub tolerate: Option<Parsed<Count<1, 5>>>,
    #[arg(skip)]
    pub epoch: Option<Parsed<Time>>,
    #[arg(skip)]
    pub state: Option<Parsed<MemorySize>>,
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

impl FunctionSettings {
    /// Those of the defaults that a deployed function gets. The others are the deployer's to choose,
    /// or may hold the operator's secrets. As on Lambda, it has no sandbox until it is called.
    pub fn for_deployed(&self) -> Self {
        Self {
            cpus: self.cpus,
            start_timeout: self.start_timeout,
            concurrency: self.concurrency,
            warm: self.warm.or(Some(Parsed(Count(0)))),
            queue: self.queue,
            max_age: self.max_age,
            max_calls: self.max_calls,
            idle_timeout: self.idle_timeout,
            retries: self.retries,
            retry_delay: self.retry_delay,
            cgroup: self.cgroup.clone(),
            ..Self::default()
        }
    }

    /// One that is given, and that is the deployer's to choose.
    pub fn deployers_choice(&self) -> Option<&'static str> {
        let given = [
            ("image", self.image.is_some()),
            ("command", self.command.is_some()),
            ("handler", self.handler.is_some()),
            ("runtime", self.runtime.is_some()),
            ("role", self.role.is_some()),
            ("memory", self.memory.is_some()),
            ("scratch", self.scratch.is_some()),
            ("timeout", self.timeout.is_some()),
        ];
        given
            .into_iter()
            .find_map(|(name, is_given)| is_given.then_some(name))
    }

    /// Before defaults are applied. Only a function's own table `may_replicate`.
    pub(super) fn check_replication(&self, may_replicate: bool) -> Result<()> {
        let first =
            |given: &[(&'static str, bool)]| given.iter().find_map(|it| it.1.then_some(it.0));
        let own = first(&[
            ("tolerate", self.tolerate.is_some()),
            ("epoch", self.epoch.is_some()),
            ("state", self.state.is_some()),
        ]);
        let pooled = first(&[
            ("concurrency", self.concurrency.is_some()),
            ("warm", self.warm.is_some()),
            ("max_age", self.max_age.is_some()),
            ("max_calls", self.max_calls.is_some()),
            ("idle_timeout", self.idle_timeout.is_some()),
        ]);
        let (cause, help) = match (own, pooled) {
            (Some(own), _) if !may_replicate => (
                format!("it has {own}"),
                "give it in the table of each replicated function, [functions.NAME]",
            ),
            (Some(own @ ("epoch" | "state")), _) => {
                (format!("it has {own}, and no tolerate"), "add tolerate = 1")
            }
            (Some(_), Some(pooled)) => (
                format!("it has {pooled}, which replicas do not obey"),
                "leave it out; they take one call at a time, and are replaced by their epoch",
            ),
            _ => return Ok(()),
        };
        Err(Error::new(cause).help(help))
    }

    pub(super) fn over(self, mut lower: Self) -> Self {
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
            runtime: self.runtime.or(lower.runtime),
            role: self.role.or(lower.role),
            scratch: self.scratch.or(lower.scratch),
            image: self.image.or(lower.image),
            command: self.command.or(lower.command),
            network: self.network.or(lower.network),
            tolerate: self.tolerate.or(lower.tolerate),
            epoch: self.epoch.or(lower.epoch),
            state: self.state.or(lower.state),
            ..lower
        }
    }
}

//! The function server: Lambda's Invoke route in front, and behind it a pool of microVMs for each function.
//!
//! A call goes from `front` to its function's `pool`, which queues it for a `sandbox`. Every sandbox
//! is booted on its own, so that none shares its kernel's layout.
#![deny(unsafe_code)]

mod call;
mod front;
mod host;
mod json_text;
mod log;
mod metrics;
mod plan;
mod pool;
mod sandbox;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

#[cfg(feature = "fuzzing")]
pub use front::samples::{SIGNED_REQUEST, is_admitted};
use front::{Front, Health};
pub use host::StateFolder;
use jumpjack_error::{Context, Error, Result};
use log::{Level, Log};
use metrics::Metrics;
pub use plan::{Credentials, Function, Jailing, Plan, Rules, Uplink};
use pool::{Pool, Trial};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

/// For the last answers to reach their clients, and the last lines the log.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// What all functions share.
struct Server {
    plan: Plan,
    host: host::Host,
    log: Log,
    metrics: Metrics,
}

/// Serves until SIGTERM or SIGINT, and then until the calls that were accepted are answered.
/// The log goes to standard output. No microVM outlives this call, or the process.
pub fn serve(plan: Plan, listener: TcpListener, state: &StateFolder) -> Result<()> {
    let metrics = Metrics::new();
    let log = Log::start(metrics.dropped_lines.clone());
    let host = host::Host::prepare(&plan, state, &log)?;
    metrics.jailed.set(host.is_jailed().into());
    let server = Arc::new(Server {
        plan,
        host,
        log,
        metrics,
    });
    let runtime = tokio::runtime::Runtime::new().context(|| "cannot start the server's threads")?;
    let result = runtime.block_on(run(&server, listener));
    drop(runtime);
    server.log.flush(LAST_WORDS);
    result
}

struct Stop([Signal; 2]);

impl Stop {
    async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

async fn run(server: &Arc<Server>, listener: TcpListener) -> Result<()> {
    let mut stop = Stop([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ]);
    let (mut running, mut trials) = (JoinSet::new(), JoinSet::new());
    let start = |function: &Function| {
        (
            function.name.clone(),
            Pool::start(server, function, &mut running, &mut trials),
        )
    };
    let front = Arc::new(Front::new(
        server.clone(),
        server.plan.functions.iter().map(start).collect(),
    ));
    let (close, listening) = front.clone().listen(listener)?;
    server.log.write(
        Level::Info,
        "listening",
        json!({"address": server.plan.address, "jailed": server.host.is_jailed()}),
    );

    let serve = async {
        await_trials(trials).await?;
        front.set_health(Health::Ready);
        server.log.write(Level::Info, "ready", json!({}));
        std::future::pending().await
    };
    let mut result = tokio::select! { failure = serve => failure, () = stop.asked() => Ok(()) };
    front.set_health(Health::Draining);
    if result.is_ok() {
        server.log.write(Level::Info, "draining", json!({}));
        front.pools().for_each(Pool::drain);
        let cut_short = |why| Err(Error::new(format!("calls were cut short by {why}")));
        result = tokio::select! {
            () = async { while running.join_next().await.is_some() {} } => Ok(()),
            () = tokio::time::sleep(server.plan.drain_timeout) => cut_short("the end of the drain").help("raise drain_timeout"),
            () = stop.asked() => cut_short("a second signal"),
        };
    }
    front.pools().for_each(Pool::abort);
    running.join_all().await;
    drop(close);
    let _ = tokio::time::timeout(LAST_WORDS, listening).await;
    server.log.write(Level::Info, "stopped", json!({}));
    result
}

/// A function whose own code fails to start is served with that error, as on Lambda, so that it
/// cannot keep the others from running. If that is true of them all, there is nothing to serve.
async fn await_trials(mut trials: JoinSet<Trial>) -> Result<()> {
    let (mut has_any, mut failure) = (false, None);
    while let Some(trial) = trials.join_next().await {
        match trial.map_err(Error::new)? {
            Trial::Works => has_any = true,
            Trial::CodeFails(error) => failure = Some(error),
            Trial::CannotRun(error) => return Err(error),
        }
    }
    failure.filter(|_| !has_any).map_or(Ok(()), Err)
}

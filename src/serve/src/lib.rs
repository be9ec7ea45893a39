//! The function server: Lambda's Invoke route in front, and behind it a pool of microVMs for each function.
//!
//! A call goes from `front` to its function's `pool`, which queues it for a `sandbox`. Every sandbox
//! is booted on its own, so that none shares its kernel's layout.
#![deny(unsafe_code)]

mod call;
mod events;
mod front;
mod host;
mod json_text;
mod log;
mod metrics;
mod plan;
mod pool;
mod room;
mod sandbox;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

pub use events::EventFolder;
use events::{Events, Store};
#[cfg(feature = "fuzzing")]
pub use front::samples::{SIGNED_REQUEST, is_admitted};
use front::{Front, Health};
pub use front::{Listeners, Peer};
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
    room: room::Room,
}

/// Serves until SIGTERM or SIGINT, and then until the calls that were accepted are answered.
/// The log goes to standard output. No microVM outlives this call, or the process.
pub fn serve(plan: Plan, listeners: Listeners, state: StateFolder) -> Result<()> {
    let metrics = Metrics::new();
    let log = Log::start(metrics.dropped_lines.clone());
    let host = host::Host::prepare(&plan, state, &log)?;
    metrics.jailed.set(host.is_jailed().into());
    let server = Arc::new(Server {
        plan,
        host,
        log,
        metrics,
        room: Default::default(),
    });
    let runtime = tokio::runtime::Runtime::new().context(|| "cannot start the server's threads")?;
    let result = runtime.block_on(run(&server, listeners));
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

async fn run(server: &Arc<Server>, listeners: Listeners) -> Result<()> {
    let mut stop = Stop([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ]);
    let (mut running, mut trials) = (JoinSet::new(), JoinSet::new());
    let store = server.plan.events.clone().map(Store::open).transpose()?;
    let store = store.unwrap_or_default();
    let (mut functions, mut backlogs) = (HashMap::new(), Vec::new());
    for function in &server.plan.functions {
        let pool = Pool::start(server, function, &mut running, &mut trials);
        let (events, backlog) = Events::load(pool, &store).await?;
        functions.insert(function.name.clone(), events);
        backlogs.push(backlog);
    }
    let front = Arc::new(Front::new(server.clone(), functions));
    let (close, listening) = front.clone().listen(listeners)?;
    server.log.write(
        Level::Info,
        "listening",
        json!({"address": server.plan.address, "jailed": server.host.is_jailed()}),
    );

    let serve = async {
        await_trials(trials).await?;
        front.set_health(Health::Ready);
        server.log.write(Level::Info, "ready", json!({}));
        // Not before, so that a server which cannot start uses up no attempts.
        backlogs.into_iter().for_each(|it| drop(tokio::spawn(it)));
        std::future::pending().await
    };
    let mut result = tokio::select! { failure = serve => failure, () = stop.asked() => Ok(()) };
    front.set_health(Health::Draining);
    if result.is_ok() {
        server.log.write(Level::Info, "draining", json!({}));
        front.functions().for_each(|it| it.pool.drain());
        let cut_short = |why| Err(Error::new(format!("calls were cut short by {why}")));
        result = tokio::select! {
            () = async { while running.join_next().await.is_some() {} } => Ok(()),
            () = tokio::time::sleep(server.plan.drain_timeout) => cut_short("the end of the drain").help("raise drain_timeout"),
            () = stop.asked() => cut_short("a second signal"),
        };
    }
    front.functions().for_each(|it| it.pool.abort());
    running.join_all().await;
    let mut kept = 0;
    for events in front.functions() {
        let _ = tokio::time::timeout(LAST_WORDS, events.settled()).await;
        kept += events.pool.0.metrics.pending_events.get();
    }
    if store.exists() {
        let saved = tokio::time::timeout(LAST_WORDS, store.keep(|_| Ok(()))).await;
        result = result.and(
            saved
                .unwrap_or(Ok(()))
                .context(|| "the stored events are lost"),
        );
    }
    drop(close);
    let _ = tokio::time::timeout(LAST_WORDS, listening).await;
    server
        .log
        .write(Level::Info, "stopped", json!({"pending_events": kept}));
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

//! A server's life: the trial boots, serving, and the drain.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::JoinSet;

use crate::events::{Events, Store};
use crate::front::{Front, Health, Listeners};
use crate::host::Host;
use crate::log::Level;
use crate::plan::Plan;
use crate::pool::{Pool, Trial};

/// For the last answers to reach their clients, and the last lines the log.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);

pub fn serve(plan: Plan, listeners: Listeners, state: TempFolder) -> Result<()> {
    let host = Arc::new(Host::new(plan, state)?);
    let runtime = tokio::runtime::Runtime::new().context(|| "cannot start the server's threads")?;
    let result = runtime.block_on(run(&host, listeners));
    drop(runtime);
    host.log.flush(SHUTDOWN_GRACE);
    result
}

/// SIGTERM and SIGINT.
struct Stop([Signal; 2]);

impl Stop {
    async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
    }
}

async fn run(host: &Arc<Host>, listeners: Listeners) -> Result<()> {
    let mut stop = Stop([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ]);
    let (mut running, mut trials) = (JoinSet::new(), JoinSet::new());
    let store = host.plan.events.clone().map(Store::open).transpose()?;
    let store = store.unwrap_or_default();
    let (mut functions, mut backlogs) = (HashMap::new(), Vec::new());
    for function in &host.plan.functions {
        let pool = Pool::start(host, function, &mut running, &mut trials);
        let (events, backlog) = Events::load(pool, &store).await?;
        functions.insert(function.name.clone(), events);
        backlogs.push(backlog);
    }
    let front = Arc::new(Front::new(host.clone(), functions));
    let (close, listening) = front.clone().listen(listeners)?;
    host.log.write(
        Level::Info,
        "listening",
        json!({"address": host.plan.address, "jailed": host.cells.is_jailed()}),
    );

    let serve = async {
        await_trials(trials).await?;
        front.set_health(Health::Ready);
        host.log.write(Level::Info, "ready", json!({}));
        // Not before, so that a server which cannot start uses up no attempts.
        backlogs.into_iter().for_each(|it| drop(tokio::spawn(it)));
        std::future::pending().await
    };
    let mut result = tokio::select! { failure = serve => failure, () = stop.asked() => Ok(()) };
    front.set_health(Health::Draining);
    if result.is_ok() {
        host.log.write(Level::Info, "draining", json!({}));
        front.functions().for_each(|it| it.pool.drain());
        let cut_short = |why| Err(Error::new(format!("calls were cut short by {why}")));
        result = tokio::select! {
            () = async { while running.join_next().await.is_some() {} } => Ok(()),
            () = tokio::time::sleep(host.plan.drain_timeout) => cut_short("the end of the drain").help("raise drain_timeout"),
            () = stop.asked() => cut_short("a second signal"),
        };
    }
    front.functions().for_each(|it| it.pool.abort());
    running.join_all().await;
    let mut kept = 0;
    for events in front.functions() {
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, events.settled()).await;
        kept += events.pool.deployment.metrics.pending_events.get();
    }
    if store.exists() {
        let saved = tokio::time::timeout(SHUTDOWN_GRACE, store.keep(|_| Ok(()))).await;
        result = result.and(
            saved
                .unwrap_or(Ok(()))
                .context(|| "the stored events are lost"),
        );
    }
    drop(close);
    let _ = tokio::time::timeout(SHUTDOWN_GRACE, listening).await;
    host.log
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

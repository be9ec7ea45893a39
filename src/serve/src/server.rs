//! A server's life: the trial boots, serving, and the drain.

use std::sync::Arc;
use std::time::Duration;

use jumpjack_base::TempFolder;
use jumpjack_error::{Context, Error, Result};
use serde_json::json;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use crate::catalog::{Catalog, Phase};
use crate::front::{Front, Listeners};
use crate::host::Host;
use crate::log::Level;
use crate::plan::{Config, Plan};
use crate::pool::Trial;

/// For the last answers to reach their clients, and the last lines the log.
const SHUTDOWN_GRACE: Duration = Duration::from_secs(5);
/// For queued calls, and sandboxes that have yet to boot.
const DRAIN_MARGIN: Duration = Duration::from_secs(60);

/// How the server hears from its operator, and answers.
pub struct Control {
    /// One for each SIGHUP.
    pub configs: mpsc::Receiver<Result<Config>>,
    pub notify: Box<dyn Fn(Phase)>,
}

pub fn serve(
    (plan, config): (Plan, Config),
    listeners: Listeners,
    state: TempFolder,
    control: Control,
) -> Result<()> {
    let host = Arc::new(Host::new(plan, &config, state)?);
    let runtime = tokio::runtime::Runtime::new().context(|| "cannot start the server's threads")?;
    let result = runtime.block_on(run(&host, config, listeners, control));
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

async fn run(
    host: &Arc<Host>,
    config: Config,
    listeners: Listeners,
    control: Control,
) -> Result<()> {
    let mut stop = Stop([
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    ]);
    let (catalog, verdicts) = Catalog::open(host.clone(), config).await?;
    let (close, listening) = Arc::new(Front::new(catalog.clone())).listen(listeners)?;
    let details = json!({"address": host.plan.address, "jailed": host.cells.is_jailed(), "store": host.plan.store.as_deref().map(std::path::Path::to_string_lossy)});
    host.log.write(Level::Info, "listening", details);

    let serve = async {
        await_trials(
            verdicts,
            catalog
                .entries()
                .iter()
                .any(|it| it.deployment().is_deployed),
        )
        .await?;
        catalog.set_ready();
        (control.notify)(Phase::Ready);
        host.log.write(Level::Info, "ready", json!({}));
        catalog.follow(control.configs).await;
        std::future::pending().await
    };
    let mut result = tokio::select! { failure = serve => failure, () = stop.asked() => Ok(()) };
    catalog.drain();
    (control.notify)(Phase::Draining);
    if result.is_ok() {
        host.log.write(Level::Info, "draining", json!({}));
        let cut_short = |why| Err(Error::new(format!("calls were cut short by {why}")));
        result = tokio::select! {
            () = host.is_aborted.closed() => Ok(()),
            () = tokio::time::sleep(drain_timeout(&catalog)) => cut_short("the end of the drain").help("raise drain_timeout"),
            () = stop.asked() => cut_short("a second signal"),
        };
    }
    host.is_aborted.send_replace(true);
    host.is_aborted.closed().await;
    let (mut kept, store) = (0, &catalog.events);
    for entry in catalog.entries() {
        let _ = tokio::time::timeout(SHUTDOWN_GRACE, entry.events.settled()).await;
        kept += entry.deployment().metrics.pending_events.get();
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

fn drain_timeout(catalog: &Catalog) -> Duration {
    (catalog.config().drain_timeout).unwrap_or(catalog.host.longest_timeout() + DRAIN_MARGIN)
}

/// A function whose own code fails to start is served with that error, as on Lambda, so that it
/// cannot keep the others from running. If that is true of them all, there is nothing to serve.
async fn await_trials(verdicts: Vec<oneshot::Receiver<Trial>>, has_others: bool) -> Result<()> {
    let mut trials: JoinSet<_> = verdicts.into_iter().collect();
    let (mut has_any, mut failure) = (has_others, None);
    while let Some(trial) = trials.join_next().await {
        match trial.map_err(Error::new)?.unwrap_or(Trial::Works) {
            Trial::Works => has_any = true,
            Trial::CodeFails(error) => failure = Some(error),
            Trial::CannotRun(error) => return Err(error),
        }
    }
    failure.filter(|_| !has_any).map_or(Ok(()), Err)
}

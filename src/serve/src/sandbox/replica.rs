//! A sandbox as a replica: it takes a state, runs what it is ordered to, and votes.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jumpjack_init::state::max_changes;
use jumpjack_sandbox::protocol::{Invocation, Report, Request};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout};

use super::guest::out_of_turn;
use super::{FREEZE_DELAY, Sandbox};
use crate::call::Fault;
use crate::replicas::state::{State, pieces};
use crate::replicas::{Event, Input, Operation, Said, Vote};

/// A call that was answered in time must not fail on a runtime that is cold, or it could never be replayed.
const REPLAY_PATIENCE: u32 = 4;
/// A replica whose runtime has exited between calls waits so long for a comparison.
const LAST_CHANCE: Duration = Duration::from_millis(500);

pub enum Order {
    /// The first.
    Load(Arc<State>),
    /// With whether it is a replay.
    Run(Operation, bool),
}

/// Dropping it ends the sandbox, whatever that is doing.
pub struct Orders {
    /// The next comes only once the last is done.
    sender: mpsc::UnboundedSender<Order>,
    _leash: oneshot::Sender<()>,
}

impl Orders {
    pub fn send(&self, order: Order) {
        // If it has died, it has said so.
        let _ = self.sender.send(order);
    }
}

impl Sandbox {
    /// The future is its life.
    pub fn replicate(
        mut self,
        tell: impl Fn(Event) + Send + Sync,
    ) -> (Orders, impl Future<Output = ()>) {
        let ((sender, mut orders), (_leash, let_go)) =
            (mpsc::unbounded_channel(), oneshot::channel());
        let mut is_aborted = self.deployment.host.is_aborted.subscribe();
        let life = async move {
            let fault = tokio::select! {
                served = self.obey(&mut orders, &tell) => served.err(),
                _ = let_go => None,
                _ = is_aborted.wait_for(|&it| it) => None,
            };
            fault.iter().for_each(|it| tell(Event::Died(it.clone())));
            if self.guest.as_ref().is_some_and(|it| it.has_extensions()) && !*is_aborted.borrow() {
                self.shut_down(fault.as_ref()).await;
            }
            self.vm.iter_mut().for_each(|it| it.kill());
            self.output.flush();
            self.end_vm().await;
        };
        (Orders { sender, _leash }, life)
    }

    async fn obey(
        &mut self,
        orders: &mut mpsc::UnboundedReceiver<Order>,
        tell: &impl Fn(Event),
    ) -> Result<(), Fault> {
        let mut booted = self.boot(None).await?;
        // Only now, so that it gets the latest checkpoint.
        tell(Event::Booted);
        let asked = Instant::now();
        let Some(Order::Load(state)) = orders.recv().await else {
            return Ok(());
        };
        // That wait is ours, and does not count for `start_timeout`.
        booted.began += asked.elapsed();
        for piece in pieces(state.entries()).into_iter().chain([Bytes::new()]) {
            booted.connection.send_with(Request::Restore, piece);
        }
        drop(state);
        self.start_runtime(booted).await?;
        tell(Event::Ready);
        // The state outlives the runtime. Else a call that makes it exit a moment later would be replayed for ever.
        let mut exit = None;
        loop {
            let is_frozen = self.is_frozen;
            let order = tokio::select! {
                order = orders.recv() => order,
                report = self.next() => match report {
                    Err(fault @ (Fault::Exited(_) | Fault::OutOfMemory)) => {
                        exit = Some(fault);
                        timeout(LAST_CHANCE, orders.recv()).await.ok().flatten()
                    }
                    report => return report.and(Err(out_of_turn())),
                },
                () = sleep(FREEZE_DELAY), if !is_frozen => {
                    self.set_frozen(true);
                    continue;
                }
            };
            let said = match order {
                Some(Order::Run(Operation::Call(input), is_replay)) if exit.is_none() => {
                    self.call(&input, is_replay).await?
                }
                Some(Order::Run(Operation::Compare, _)) => self.compare(&mut exit).await?,
                _ => return exit.map_or(Ok(()), Err),
            };
            tell(Event::Voted(Vote::new(said)));
            exit.take().map_or(Ok(()), Err)?;
        }
    }

    fn ask(&mut self, request: Request, payload: Bytes) {
        self.guest
            .iter()
            .for_each(|it| it.connection.send_with(request.clone(), payload.clone()));
        self.set_frozen(false);
    }

    /// An answer counts once the runtime asks for the next event. One that exits after it would end every replay too.
    async fn call(&mut self, input: &Input, is_replay: bool) -> Result<Said, Fault> {
        let (id, headers, timeout) = (
            input.id.clone(),
            input.headers.clone(),
            self.revision.function.timeout,
        );
        let invocation = Invocation {
            id,
            headers,
            timeout,
            stream: None,
            time: Some(input.time),
        };
        self.ask(Request::Invoke(invocation), input.event.clone());
        self.await_taken().await?;
        self.output.request = Some(input.id.clone());
        let deadline = Instant::now() + timeout * if is_replay { REPLAY_PATIENCE } else { 1 };
        let (is_error, payload, _) = self.await_answer(deadline).await?;
        match self.next_by(deadline).await {
            Ok((Report::Waiting, _)) => {}
            Ok(_) => return Err(out_of_turn()),
            // That is how some runtimes report a panic.
            Err(Fault::Exited(_)) if is_error => return Err(Fault::Reported(payload)),
            Err(fault) => return Err(fault),
        }
        self.output.flush();
        self.output.request = None;
        Ok(Said::Answer { is_error, payload })
    }

    async fn compare(&mut self, exit: &mut Option<Fault>) -> Result<Said, Fault> {
        let limit = self
            .revision
            .function
            .replication
            .map_or(0, |it| it.state_limit);
        self.ask(Request::Compare, Bytes::new());
        // It reads all of the state, as a start writes it.
        let (mut records, time) = (
            Vec::new(),
            self.revision.function.timeout.max(super::DELIVERY_LIMIT),
        );
        let deadline = Instant::now() + time;
        loop {
            let report = match self.next_by(deadline).await {
                Err(fault @ (Fault::Exited(_) | Fault::OutOfMemory)) => {
                    exit.get_or_insert(fault);
                    continue;
                }
                report => report?,
            };
            match report {
                (Report::Changes, piece) if records.len() + piece.len() <= max_changes(limit) => {
                    records.extend_from_slice(&piece)
                }
                (Report::Compared, _) => return Ok(Said::Changes(records.into())),
                (Report::Failed(error), _) => {
                    let cause: String = error.to_string().chars().take(2048).collect();
                    return Err(Fault::Unsavable(cause));
                }
                _ => return Err(out_of_turn()),
            }
        }
    }
}

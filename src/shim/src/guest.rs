//! Talking to a pod's init, which is not trusted: each wait has an end, and nothing that it says
//! is kept unless it was asked for.

use std::collections::BTreeMap;
use std::time::Duration;

use jumpjack_error::{Error, ErrorKind, Result, printable};
use jumpjack_sandbox::protocol::{
    ContainerId, Control, Launch, Link, ProcessId, Report, Request, Status,
};
use jumpjack_sandbox::{Connection, Event, GuestProcess, Helper, Vm, failure_of};
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

/// A guest that takes longer over any request is ended.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// For a monitor whose guest has gone to say why.
const LAST_WORDS: Duration = Duration::from_secs(1);
/// Of an error's text. containerd stores it with the container.
const MAX_ERROR: usize = 1000;

#[derive(Clone)]
pub struct Guest(mpsc::Sender<Order>);

/// A process that runs.
pub struct Launched {
    pub process: GuestProcess,
    pub link: Link,
    /// In the guest.
    pub pid: u32,
    /// It fails if the guest ends first.
    pub end: oneshot::Receiver<Status>,
}

type Reply<T> = oneshot::Sender<Result<T>>;

enum Order {
    Launch(Launch, Reply<Launched>),
    Control(ContainerId, Control, Reply<Vec<String>>),
    Send(Request),
    End(Option<Error>),
}

/// Who is told of what no request has asked for.
pub trait Observer: Send + Sync + 'static {
    fn on_oom_kill(&self, container: ContainerId);
    /// The guest has ended without being told to, or had to be ended.
    fn on_failure(&self, cause: &Error);
}

struct Driver {
    connection: Connection,
    starting: BTreeMap<ProcessId, (GuestProcess, Reply<Launched>)>,
    running: BTreeMap<ProcessId, oneshot::Sender<Status>>,
    controls: BTreeMap<u32, Reply<Vec<String>>>,
    last_ticket: u32,
    is_ready: bool,
}

impl Guest {
    /// Takes over a guest that has been sent its setup.
    pub fn drive(
        mut vm: Vm,
        virtiofsd: Helper,
        connection: Connection,
        observer: impl Observer,
    ) -> Self {
        let (orders, mut received) = mpsc::channel(16);
        let mut driver = Driver {
            connection,
            starting: BTreeMap::new(),
            running: BTreeMap::new(),
            controls: BTreeMap::new(),
            last_ticket: 0,
            is_ready: false,
        };
        tokio::spawn(async move {
            let mut helpers = [virtiofsd];
            let mut failure = tokio::select! {
                result = driver.run(&mut received, |it| observer.on_oom_kill(it), ) => result.err(),
                error = failure_of(&mut helpers) => Some(error),
            };
            let has_hung_up = failure
                .as_ref()
                .is_some_and(|it| it.kind() == ErrorKind::Unavailable);
            let exit = vm
                .end(if has_hung_up {
                    LAST_WORDS
                } else {
                    Duration::ZERO
                })
                .await;
            drop(helpers);
            failure = failure.map(|it| {
                exit.error
                    .unwrap_or(it)
                    .context("the pod's microVM has failed")
            });
            if let Some(cause) = failure {
                observer.on_failure(&cause);
                for (_, reply) in driver.starting.into_values() {
                    let _ = reply.send(Err(cause.clone()));
                }
            }
        });
        Self(orders)
    }

    pub async fn launch(&self, launch: Launch) -> Result<Launched> {
        self.ask(|reply| Order::Launch(launch, reply)).await
    }

    pub async fn control(&self, container: ContainerId, control: Control) -> Result<Vec<String>> {
        self.ask(|reply| Order::Control(container, control, reply))
            .await
    }

    /// A guest that has ended needs no signal.
    pub async fn send(&self, request: Request) {
        let _ = self.0.send(Order::Send(request)).await;
    }

    /// Returns once its processes on the host are gone.
    pub async fn end(&self, cause: Option<Error>) {
        let _ = self.0.send(Order::End(cause)).await;
        self.0.closed().await;
    }

    async fn ask<T>(&self, order: impl FnOnce(Reply<T>) -> Order) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(order(reply)).await;
        let Ok(answer) = timeout(PATIENCE, answer).await else {
            let error = Error::new(format!("it has not answered in {PATIENCE:?}"));
            self.end(Some(error.clone())).await;
            return Err(error.context("the pod's microVM has failed"));
        };
        answer.unwrap_or_else(|_| {
            Err(Error::new("the pod's microVM has ended").with_kind(ErrorKind::NotFound))
        })
    }
}

/// Its kind too is the guest's word, and containerd acts on kinds.
fn from_guest(error: &Error) -> Error {
    Error::new(printable(
        &error
            .in_one_line()
            .chars()
            .take(MAX_ERROR)
            .collect::<String>(),
    ))
}

impl Driver {
    async fn run(
        &mut self,
        orders: &mut mpsc::Receiver<Order>,
        on_oom_kill: impl Fn(ContainerId),
    ) -> Result<()> {
        loop {
            tokio::select! {
                event = self.connection.next() => match event? {
                    Event::Report(Report::OomKilled(container), _) => on_oom_kill(container),
                    Event::Report(report, _) => self.on_report(report)?,
                    Event::Readable(_) => {}
                },
                order = orders.recv() => match order.unwrap_or(Order::End(None)) {
                    Order::Launch(launch, reply) => {
                        let process = self.connection.launch(launch);
                        self.starting.insert(process.id, (process, reply));
                    }
                    Order::Control(container, control, reply) => {
                        self.last_ticket = self.last_ticket.wrapping_add(1);
                        self.controls.insert(self.last_ticket, reply);
                        self.connection.send(Request::Control(self.last_ticket, container, control));
                    }
                    Order::Send(request) => self.connection.send(request),
                    Order::End(cause) => return cause.map_or(Ok(()), Err),
                },
            }
        }
    }

    /// Whoever asked may have stopped waiting.
    fn on_report(&mut self, report: Report) -> Result<()> {
        let unasked = || Error::new("its init has answered what was not asked");
        match report {
            Report::Ready if !self.is_ready => self.is_ready = true,
            Report::Failed(error) => return Err(from_guest(&error)),
            Report::Started(id, pid) => {
                let (process, reply) = self.starting.remove(&id).ok_or_else(unasked)?;
                let (ended, end) = oneshot::channel();
                self.running.insert(id, ended);
                let _ = reply.send(Ok(Launched {
                    process,
                    link: self.connection.link().clone(),
                    pid,
                    end,
                }));
            }
            Report::NotStarted(id, error) => {
                let (_, reply) = self.starting.remove(&id).ok_or_else(unasked)?;
                let _ = reply.send(Err(from_guest(&error)));
            }
            Report::Ended(id, status) => {
                _ = self.running.remove(&id).ok_or_else(unasked)?.send(status)
            }
            Report::Done(ticket, result) => {
                let reply = self.controls.remove(&ticket).ok_or_else(unasked)?;
                let _ = reply.send(result.map_err(|it| from_guest(&it)));
            }
            _ => return Err(unasked()),
        }
        Ok(())
    }
}

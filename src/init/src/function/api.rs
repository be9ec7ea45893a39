//! The server of one function: its connections, its routes, and what init tells it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use jumpjack_error::Result;

use super::lifecycle::Lifecycle;
use super::output::Output;
use super::reply::{Reply, error_body, quoted};
use super::telemetry::{Source, Subscriber, Telemetry};
use crate::http::{Request, read_lines, respond};
use crate::lock;
use crate::protocol::{Invocation, Link, Outgoing, Report, Status, StreamId};

const MAX_CONNECTIONS: usize = 64;
/// Lambda gives a whole start this long.
const SLOW_REGISTRATION: Duration = Duration::from_secs(10);

/// What extensions are told of their function.
#[derive(Clone, Default)]
pub struct Identity {
    /// Its name.
    pub name: String,
    /// Its version.
    pub version: String,
    /// Its handler.
    pub handler: String,
    /// The memory that it was given.
    pub memory_mib: u64,
    /// Makes the identifiers of this sandbox differ from those of others. They are no secrets.
    pub seed: u64,
}

/// Lambda's Runtime, Extensions, Telemetry and Logs APIs.
pub struct Api {
    pub(super) link: Link,
    pub(super) identity: Identity,
    pub(super) output: Output,
    pub(super) telemetry: Arc<Telemetry>,
    pub(super) check_storage: Box<dyn Fn() -> Result<()> + Send + Sync>,
    /// Never held while anything is sent, so the thread that reads the host's requests can take it.
    lifecycle: Mutex<Lifecycle>,
    changed: Condvar,
    identifiers: AtomicU64,
}

/// What is left to do for a request.
pub enum Sequel {
    /// Nothing.
    Done,
    /// It is answered when its event comes.
    Wait(Waiter),
    /// It has subscribed to telemetry, which a thread must deliver.
    Deliver(Arc<Subscriber>),
}

/// Who has asked for an event.
#[derive(Clone, Copy)]
pub enum Waiter {
    /// The client of the Runtime API.
    Runtime,
    /// The extension with this index.
    Extension(usize),
}

impl Api {
    /// The function's output goes to `stdout`. An error of `check_storage` takes the place of an answer.
    pub fn new(
        link: Link,
        stdout: Outgoing,
        identity: Identity,
        check_storage: Box<dyn Fn() -> Result<()> + Send + Sync>,
    ) -> Arc<Self> {
        let telemetry = Arc::new(Telemetry::new(identity.clone()));
        Arc::new(Self {
            link,
            identity,
            output: Output::new(stdout, telemetry.clone()),
            lifecycle: Mutex::new(Lifecycle::new(telemetry.clone())),
            telemetry,
            check_storage,
            changed: Condvar::new(),
            identifiers: AtomicU64::new(0),
        })
    }

    /// Starts the thread that copies a process's output to the host.
    pub fn relay(self: &Arc<Self>, pipe: File, source: Source) -> io::Result<()> {
        let (index, api) = (self.output.add(pipe, source)?, self.clone());
        (thread::Builder::new().spawn(move || api.output.relay(index))).map(drop)
    }

    /// Names the external extensions, before any of them starts.
    pub fn expect_extensions(&self, names: &[String]) {
        self.telemetry.turn_on();
        let extensions = &mut lock(&self.lifecycle).extensions;
        names.iter().for_each(|name| extensions.expect(name));
    }

    /// Returns whether they have all registered, so that the runtime may start.
    pub fn await_extensions(&self) -> bool {
        let is_over = |it: &Lifecycle| it.is_ending() || it.extensions.unregistered().count() == 0;
        if !self.wait_until(SLOW_REGISTRATION, &is_over) {
            let lifecycle = lock(&self.lifecycle);
            let names: Vec<_> = lifecycle.extensions.unregistered().map(quoted).collect();
            drop(lifecycle);
            self.output.say(&format!(
                "The runtime starts once these extensions have registered under their files' names: {}\n",
                names.join(", ")
            ));
            // The host has the limit.
            self.wait_until(Duration::MAX, &is_over);
        }
        !lock(&self.lifecycle).is_ending()
    }

    /// Reports that an extension cannot be started.
    pub fn on_launch_error(&self, message: &str) -> io::Result<()> {
        self.change(|it| it.fail_extension("Extension.LaunchError", message))
    }

    /// Outside the shutdown phase this is a failure, whatever the status.
    pub fn on_extension_exit(&self, name: &str, status: Status) -> io::Result<()> {
        let how = match status {
            Status::Exited(code) => format!("exit status {code}"),
            Status::Killed(signal) => format!("signal: {signal}"),
        };
        let message = format!("The extension {name} has ended: {how}");
        self.change(|lifecycle| {
            lifecycle.extensions.on_exit(name);
            lifecycle.fail_extension("Extension.Crash", &message);
        })
    }

    /// Call it when the runtime's process has started, and when it has ended.
    pub fn set_runtime_running(&self, is_running: bool) -> io::Result<()> {
        self.change(|it| it.set_runtime_running(is_running))
    }

    /// Sends the output that the function's processes have written so far.
    pub fn flush_output(&self) {
        self.output.flush();
    }

    /// Takes an event from the host. It never blocks.
    pub fn deliver(&self, invocation: Invocation, event: Vec<u8>) -> io::Result<()> {
        // Opened now, or it could miss the host's word that the caller has gone.
        let response = (invocation.stream).map(|it| self.link.outgoing(StreamId::Response(it)));
        self.change(|it| it.deliver(invocation, event, response))
    }

    /// Starts the thread that serves `listener`.
    pub fn serve(self: &Arc<Self>, listener: TcpListener) {
        let api = self.clone();
        thread::spawn(move || api.accept_all(&listener));
    }

    fn accept_all(self: Arc<Self>, listener: &TcpListener) {
        let connections = Arc::new(());
        for stream in listener.incoming().flatten() {
            if Arc::strong_count(&connections) <= MAX_CONNECTIONS {
                let (api, counted) = (self.clone(), connections.clone());
                let serve = move || (api.serve_connection(&stream), drop(counted));
                // Without memory for a thread, the connection closes.
                let _ = thread::Builder::new().spawn(serve);
            }
        }
    }

    fn serve_connection(&self, mut stream: &TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut incoming = BufReader::new(stream);
        loop {
            let (sequel, closes) = self.serve_request(&mut incoming, &mut stream)?;
            match sequel {
                Sequel::Done => {}
                Sequel::Wait(waiter) => {
                    while let Some(seen) = self.offer_event(waiter, &mut stream)? {
                        let is_same = |it: &mut Lifecycle| it.version == seen;
                        drop(self.changed.wait_while(lock(&self.lifecycle), is_same));
                    }
                }
                Sequel::Deliver(subscriber) => {
                    thread::Builder::new().spawn(move || subscriber.deliver_for_ever())?;
                }
            }
            if closes {
                return Ok(());
            }
        }
    }

    /// Reads a request, and answers it unless it must wait. Also returns whether it is the last one.
    pub fn serve_request(
        &self,
        from: &mut dyn BufRead,
        to: &mut dyn Write,
    ) -> io::Result<(Sequel, bool)> {
        let head = read_lines(from)?;
        let mut request = Request::new(&head, from, to)?;
        let (reply, sequel) = self.route(&mut request)?;
        request.skip_body()?;
        if let Some(reply) = reply {
            respond(to, reply.status, &reply.headers, reply.body.as_bytes())?;
        }
        Ok((sequel, request.closes()))
    }

    fn route(&self, request: &mut Request) -> io::Result<(Option<Reply>, Sequel)> {
        let path = request.head.path.split('?').next().unwrap_or_default();
        let route: Vec<_> = path.trim_matches('/').splitn(6, '/').collect();
        let reply = match (request.head.method, &route[..]) {
            ("GET", ["2018-06-01", "runtime", "invocation", "next"]) => {
                return Ok((None, Sequel::Wait(Waiter::Runtime)));
            }
            (
                "POST",
                [
                    "2018-06-01",
                    "runtime",
                    "invocation",
                    id,
                    end @ ("response" | "error"),
                ],
            ) => self.pass_answer(request, id, *end == "error")?,
            ("POST", ["2018-06-01", "runtime", "init", "error"]) => {
                self.pass_init_error(request)?
            }
            ("GET", ["2018-06-01", "ping"]) => Reply::ok("pong"),
            ("POST", ["2020-01-01", "extension", "register"]) => self.register(request)?,
            ("GET", ["2020-01-01", "extension", "event", "next"]) => match self.ask(request)? {
                Ok(index) => return Ok((None, Sequel::Wait(Waiter::Extension(index)))),
                Err(refusal) => refusal,
            },
            (
                "POST",
                [
                    "2020-01-01",
                    "extension",
                    phase @ ("init" | "exit"),
                    "error",
                ],
            ) => self.pass_extension_error(request, *phase == "init")?,
            ("PUT", ["2022-07-01", api @ "telemetry"] | ["2020-08-15", api @ "logs"]) => {
                match self.subscribe(request, *api == "logs")? {
                    Ok(it) => return Ok((Some(Reply::ok(r#""OK""#)), Sequel::Deliver(it))),
                    Err(reply) => reply,
                }
            }
            _ => {
                let message = "None of Lambda's APIs has this route";
                Reply::new("404 Not Found", error_body("NotFound", message))
            }
        };
        Ok((Some(reply), Sequel::Done))
    }

    /// Answers `waiter` if its event has come. Otherwise returns the version of the state that had none.
    pub fn offer_event(&self, waiter: Waiter, to: &mut dyn Write) -> io::Result<Option<u64>> {
        match waiter {
            Waiter::Runtime => {
                self.output.flush();
                match self.change(|it| it.next_call().ok_or(it.version))? {
                    Ok(call) => respond(to, "200 OK", &call.headers, &call.event)?,
                    Err(version) => return Ok(Some(version)),
                }
            }
            Waiter::Extension(index) => {
                let take =
                    |it: &mut Lifecycle| it.extensions.0[index].take_event().ok_or(it.version);
                let event = match self.change(take)? {
                    Ok(event) => event,
                    Err(version) => return Ok(Some(version)),
                };
                let id = self.new_identifier();
                let header = format!("Lambda-Extension-Event-Identifier: {id}\r\n");
                respond(to, "200 OK", &header, event.as_bytes())?;
            }
        }
        Ok(None)
    }

    /// In the form of a UUID, which clients parse.
    pub(super) fn new_identifier(&self) -> String {
        let (seed, count) = (
            self.identity.seed,
            self.identifiers.fetch_add(1, Ordering::Relaxed),
        );
        let (low, middle) = (seed & 0xffff_ffff, (seed >> 32) & 0xffff);
        format!("{low:08x}-{middle:04x}-4000-8000-{count:012x}")
    }

    /// Changes the state, and then tells those who wait, and the host.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut Lifecycle) -> T) -> io::Result<T> {
        let mut lifecycle = lock(&self.lifecycle);
        let before = lifecycle.version;
        let result = change(&mut lifecycle);
        let has_changed = lifecycle.version != before;
        let reports = std::mem::take(&mut lifecycle.reports);
        drop(lifecycle);
        self.announce(has_changed, reports).map(|()| result)
    }

    fn announce(&self, has_changed: bool, reports: Vec<(Report, String)>) -> io::Result<()> {
        let sent = reports.into_iter().try_for_each(|(report, payload)| {
            // Its last words mostly say why.
            if matches!(report, Report::ExtensionFailed) {
                self.output.flush();
            }
            self.link.send(report, payload.as_bytes())
        });
        if has_changed {
            self.changed.notify_all();
        }
        sent
    }

    /// Returns false if `limit` passes first.
    pub(super) fn wait_until(&self, limit: Duration, is_so: &dyn Fn(&Lifecycle) -> bool) -> bool {
        let waited =
            (self.changed).wait_timeout_while(lock(&self.lifecycle), limit, |it| !is_so(it));
        waited.is_ok_and(|(_, result)| !result.timed_out())
    }
}

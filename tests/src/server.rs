//! `jumpjack serve`, and a client for it.

use std::io::{BufReader, Write};
use std::net::TcpStream;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::{Answer, Outcome, PATIENCE, Running, Stage, programs};

/// A server that is killed if the test ends first.
pub struct Server<'a> {
    /// Its process, with its log as the console.
    pub running: Running<'a>,
    /// Where it listens.
    pub address: String,
}

/// One connection, which is kept open.
pub struct Client(BufReader<TcpStream>);

fn events(outcome: &Outcome, name: &str) -> Vec<Value> {
    let whole = outcome
        .console
        .split_inclusive('\n')
        .filter(|line| line.ends_with('\n'));
    let parse = |line| {
        serde_json::from_str::<Value>(line).unwrap_or_else(|error| panic!("{error}: {line}"))
    };
    whole
        .map(parse)
        .filter(|line| line["event"] == name)
        .collect()
}

impl<'a> Server<'a> {
    /// The command for a server on any free port, with its state in the stage's local `state`
    /// and its events under `lasting`.
    pub fn command(stage: &Stage, flags: &str) -> Command {
        let mut command = Command::new(&programs().launcher);
        (command.env("XDG_STATE_HOME", stage.local("lasting")))
            .args(["serve", "--listen", "127.0.0.1:0", "--state-dir"])
            .arg(stage.local("state"));
        command.args(flags.split_whitespace());
        command
    }

    /// Starts one, and waits until it is ready.
    pub fn start(stage: &'a Stage, flags: &str) -> Self {
        Self::spawn(stage, &mut Self::command(stage, flags))
    }

    /// As [`Server::start`], for any command.
    pub fn spawn(stage: &'a Stage, command: &mut Command) -> Self {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let prefix = format!("server{}.", COUNT.fetch_add(1, Ordering::Relaxed));
        let mut server = Self {
            running: Running::spawn(stage, &prefix, command),
            address: String::new(),
        };
        server.await_events("ready", 1);
        server.address = server.events("listening")[0]["address"]
            .as_str()
            .expect("it is text")
            .into();
        server
    }

    /// The lines of its log so far that have this `event`.
    pub fn events(&mut self, name: &str) -> Vec<Value> {
        events(&self.running.outcome(), name)
    }

    /// As [`Server::events`], once there are at least `count`.
    #[track_caller]
    pub fn await_events(&mut self, name: &str, count: usize) -> Vec<Value> {
        let outcome = self
            .running
            .until(|outcome| events(outcome, name).len() >= count);
        assert!(
            events(&outcome, name).len() >= count,
            "the server ended before {name}: {outcome}"
        );
        events(&outcome, name)
    }

    /// A new connection.
    pub fn client(&self) -> Client {
        Client::to(&self.address)
    }

    /// The value of a series, such as `jumpjack_jailed`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.client().request("GET /metrics", "", b"").text;
        let value = text
            .lines()
            .find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok());
        value.unwrap_or_else(|| panic!("no {series} in {text}"))
    }

    /// Sends it a signal.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.running.child), signal).expect("it is our child");
    }

    /// Has it drain, and asserts that it ends with 0.
    #[track_caller]
    pub fn stop(&mut self) {
        self.signal(Signal::TERM);
        let outcome = self.running.until(|_| false);
        assert_eq!(outcome.status, Some(0), "{outcome}");
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let outcome = self.running.outcome();
            let last: Vec<_> = outcome.console.lines().rev().take(40).collect();
            eprintln!(
                "the server's log, from its end:\n{}\n{}",
                last.join("\n"),
                outcome.log
            );
        }
    }
}

impl Client {
    /// A new connection.
    pub fn to(address: &str) -> Self {
        let stream = TcpStream::connect(address).expect("the server listens");
        (stream
            .set_read_timeout(Some(PATIENCE))
            .and_then(|()| stream.set_nodelay(true)))
        .expect("it is TCP");
        Self(BufReader::new(stream))
    }

    /// Sends a request such as `GET /health`. Each of `headers` ends in CRLF.
    pub fn send(&mut self, request: &str, headers: &str, body: &[u8]) {
        let head = format!(
            "{request} HTTP/1.1\r\nHost: localhost\r\n{headers}Content-Length: {}\r\n\r\n",
            body.len()
        );
        (self
            .0
            .get_mut()
            .write_all(&[head.as_bytes(), body].concat()))
        .expect("the server reads it all");
    }

    /// Waits for the answer to what was sent.
    pub fn answer(&mut self) -> Answer {
        Answer::read(&mut self.0)
    }

    /// Both of those.
    pub fn request(&mut self, request: &str, headers: &str, body: &[u8]) -> Answer {
        self.send(request, headers, body);
        self.answer()
    }

    /// The request that invokes `function`.
    pub fn route(function: &str) -> String {
        format!("POST /2015-03-31/functions/{function}/invocations")
    }

    /// A synchronous call.
    pub fn invoke(&mut self, function: &str, event: &Value) -> Answer {
        self.request(&Self::route(function), "", event.to_string().as_bytes())
    }
}

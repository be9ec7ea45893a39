//! The APIs without a guest: the tests play the host, the runtime and the extensions.

mod answers;
mod extensions;
mod telemetry;

use std::io::{BufReader, PipeWriter, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use jumpjack_error::Result;
use jumpjack_http::Response;
use serde_json::Value;

use super::{Api, Identity, Source};
use crate::protocol::{Incoming, Invocation, Link, Report, Request, StreamId};

const PATIENCE: Duration = Duration::from_secs(60);
/// How long a test waits for what must not happen.
const MOMENT: Duration = Duration::from_millis(100);
const NEXT: &str = "GET /2018-06-01/runtime/invocation/next";
const NEXT_EVENT: &str = "GET /2020-01-01/extension/event/next";

struct Sandbox {
    api: Arc<Api>,
    address: SocketAddr,
    host: Link,
    reports: Receiver<(Report, Vec<u8>)>,
    stdout: Incoming,
}

struct Client {
    connection: BufReader<TcpStream>,
    /// Sent with each request.
    headers: String,
}

impl Sandbox {
    /// Its runtime's process counts as running if there are no `extensions`.
    fn new(extensions: &[&str]) -> Self {
        Self::with_storage(extensions, || Ok(()))
    }

    fn with_storage(extensions: &[&str], check: fn() -> Result<()>) -> Self {
        let (mut host_end, mut guest_end) = UnixStream::pair().unwrap();
        let [host, guest] = [&host_end, &guest_end]
            .map(|end| Link::new(Arc::new(Mutex::new(end.try_clone().unwrap()))));
        let stdout = host.incoming(StreamId::Stdout(1));
        let identity = Identity {
            name: "hello".into(),
            version: "$LATEST".into(),
            handler: "app.handle".into(),
            memory_mib: 128,
            seed: u64::MAX,
        };
        let output = guest.outgoing(StreamId::Stdout(1));
        let api = Api::new(guest.clone(), output, identity, Box::new(check));
        match extensions {
            [] => api.set_runtime_running(true).unwrap(),
            names => api.expect_extensions(&names.iter().map(|&it| it.into()).collect::<Vec<_>>()),
        }
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = listener.local_addr().unwrap();
        api.serve(listener);
        let ((sender, reports), link, server) = (mpsc::channel(), host.clone(), api.clone());
        thread::spawn(move || while sender.send(link.receive(&mut host_end).unwrap()).is_ok() {});
        thread::spawn(move || {
            while let Ok((Request::Invoke(invocation), event)) = guest.receive(&mut guest_end) {
                server.deliver(invocation, event).unwrap();
            }
        });
        Self {
            api,
            address,
            host,
            reports,
            stdout,
        }
    }

    fn client(&self) -> Client {
        let stream = TcpStream::connect(self.address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Client {
            connection: BufReader::new(stream),
            headers: String::new(),
        }
    }

    fn try_register(&self, name: &str, events: &str) -> (Client, Response) {
        let mut client = self.client();
        client.headers = format!("Lambda-Extension-Name: {name}\r\n");
        let body = format!(r#"{{"events": [{events}]}}"#);
        let response = client.request("POST /2020-01-01/extension/register", &body);
        let id = response.header("Lambda-Extension-Identifier");
        client.headers = format!("Lambda-Extension-Identifier: {}\r\n", id.unwrap_or(""));
        (client, response)
    }

    #[track_caller]
    fn register(&self, name: &str, events: &str) -> Client {
        let (client, response) = self.try_register(name, events);
        assert_eq!(response.status, 200, "{response:?}");
        client
    }

    /// A runtime that has asked for its first event, after all the extensions have.
    #[track_caller]
    fn waiting_runtime(&self) -> Client {
        self.api.set_runtime_running(true).unwrap();
        let mut runtime = self.client();
        runtime.send(NEXT, "");
        self.expect(Report::Waiting);
        runtime
    }

    fn pipe(&self, source: Source) -> PipeWriter {
        let (reader, writer) = std::io::pipe().unwrap();
        (self.api.relay(OwnedFd::from(reader).into(), source)).unwrap();
        writer
    }

    /// Has the waiting `runtime` take an event.
    #[track_caller]
    fn invoke(&self, runtime: &mut Client, id: &str, stream: Option<u32>) -> Response {
        let invocation = Invocation {
            id: id.into(),
            headers:
                "Lambda-Runtime-Invoked-Function-Arn: arn\r\nLambda-Runtime-Trace-Id: Root=1\r\n"
                    .into(),
            timeout: Duration::from_secs(3),
            stream,
            time: None,
        };
        self.host.send(Request::Invoke(invocation), b"[1]").unwrap();
        self.expect(Report::Taken);
        runtime.response()
    }

    /// Gives the payload.
    #[track_caller]
    fn expect(&self, expected: Report) -> String {
        let (report, payload) = self.reports.recv_timeout(PATIENCE).unwrap();
        assert_eq!(report, expected);
        String::from_utf8(payload).unwrap()
    }

    /// Whether it is an error, and the payload.
    #[track_caller]
    fn answer(&self) -> (bool, String) {
        match self.reports.recv_timeout(PATIENCE).unwrap() {
            (Report::Answered { is_error, .. }, it) => (is_error, String::from_utf8(it).unwrap()),
            (report, _) => panic!("{report:?} is no answer"),
        }
    }

    #[track_caller]
    fn expect_silence(&self) {
        assert_eq!(self.reports.recv_timeout(MOMENT).ok(), None);
    }
}

impl Client {
    fn write(&mut self, text: &str) {
        self.connection
            .get_mut()
            .write_all(text.as_bytes())
            .unwrap();
    }

    fn send(&mut self, request: &str, body: &str) {
        let (headers, length) = (&self.headers, body.len());
        self.write(&format!(
            "{request} HTTP/1.1\r\n{headers}Content-Length: {length}\r\n\r\n{body}"
        ));
    }

    fn response(&mut self) -> Response {
        Response::read(&mut self.connection).unwrap()
    }

    fn request(&mut self, request: &str, body: &str) -> Response {
        self.send(request, body);
        self.response()
    }
}

/// `end` is `response` or `error`.
fn post(id: &str, end: &str) -> String {
    format!("POST /2018-06-01/runtime/invocation/{id}/{end}")
}

#[track_caller]
fn json(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text}"))
}

/// The status and the error's type.
#[track_caller]
fn refusal(response: &Response) -> String {
    let body = json(&response.text);
    format!(
        "{} {}",
        response.status,
        body["errorType"].as_str().unwrap()
    )
}

//! A server on the loopback that stands before a registry, and may change what that answers.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::registry::Registry;

#[derive(Clone)]
pub struct Request {
    pub path: String,
    /// Their names are in lower case.
    pub headers: Vec<(String, String)>,
    registry: String,
}

impl Request {
    fn read(client: &TcpStream, registry: String) -> Option<Self> {
        let mut reader = BufReader::new(client);
        reader.fill_buf().ok().filter(|it| it.starts_with(b"GET"))?;
        let mut lines = reader.lines().map_while(Result::ok);
        let path = lines.next()?.split(' ').nth(1)?.into();
        let header = |line: String| {
            let (name, value) = line.split_once(": ")?;
            Some((name.to_lowercase(), value.into()))
        };
        Some(Self {
            path,
            headers: lines.map_while(header).collect(),
            registry,
        })
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|it| it.0 == name).map(|it| &*it.1)
    }

    /// What the registry answers.
    pub fn forward(&self) -> Answer {
        let mut text = format!("GET {} HTTP/1.0\r\n", self.path);
        for (name, value) in &self.headers {
            text += &format!("{name}: {value}\r\n");
        }
        let (mut server, mut bytes) = (TcpStream::connect(&self.registry).unwrap(), Vec::new());
        server.write_all((text + "\r\n").as_bytes()).unwrap();
        server.read_to_end(&mut bytes).unwrap();
        let end = bytes.windows(4).position(|it| it == b"\r\n\r\n").unwrap();
        Answer {
            head: String::from_utf8(bytes[..end].into()).unwrap(),
            body: bytes[end + 4..].into(),
            pace: Pace::Steady,
        }
    }
}

pub struct Answer {
    pub head: String,
    pub body: Vec<u8>,
    pub pace: Pace,
}

/// What happens after the first half of a body.
#[derive(Clone, Copy)]
pub enum Pace {
    Steady,
    Cut,
    Pause(Duration),
    Endless,
}

impl Answer {
    /// `status` may go on with headers. The body ends with the connection.
    pub fn new(status: &str, body: impl Into<Vec<u8>>) -> Self {
        Self {
            head: format!("HTTP/1.0 {status}"),
            body: body.into(),
            pace: Pace::Steady,
        }
    }

    pub fn paced(self, pace: Pace) -> Self {
        Self { pace, ..self }
    }

    fn send(&self, mut client: TcpStream) -> io::Result<()> {
        let (first, second) = self.body.split_at(self.body.len() / 2);
        client.write_all(&[self.head.as_bytes(), b"\r\n\r\n", first].concat())?;
        match self.pace {
            Pace::Steady => {}
            Pace::Cut => return Ok(()),
            Pace::Pause(time) => thread::sleep(time),
            Pace::Endless => loop {
                client.write_all(&[b' '; 64 << 10])?;
            },
        }
        client.write_all(second)
    }
}

type Rule = Arc<dyn Fn(Request) -> Answer + Send + Sync>;

pub struct Proxy {
    pub host: String,
    rule: Arc<Mutex<Rule>>,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Proxy {
    /// At first it changes nothing.
    pub fn before(registry: &Registry) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self {
            host: listener.local_addr().unwrap().to_string(),
            rule: Arc::new(Mutex::new(Arc::new(|it: Request| it.forward()))),
            seen: Arc::default(),
        };
        let shared = (
            registry.host.clone(),
            proxy.rule.clone(),
            proxy.seen.clone(),
        );
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let (registry, rule, seen) = shared.clone();
                thread::spawn(move || match Request::read(&client, registry) {
                    Some(request) => {
                        seen.lock().unwrap().push(request.clone());
                        let rule = rule.lock().unwrap().clone();
                        rule(request).send(client)
                    }
                    // As a web server answers the start of a TLS handshake.
                    None => Answer::new("400 Bad Request", "").send(client),
                });
            }
        });
        proxy
    }

    pub fn answer(&self, rule: impl Fn(Request) -> Answer + Send + Sync + 'static) {
        *self.rule.lock().unwrap() = Arc::new(rule);
    }

    /// Changes only the answers for paths with `part` in them.
    pub fn answer_for(&self, part: &str, rule: impl Fn(Request) -> Answer + Send + Sync + 'static) {
        let part = part.to_owned();
        self.answer(move |request| match request.path.contains(&part) {
            true => rule(request),
            false => request.forward(),
        });
    }

    /// The requests since the last call, for paths with `part` in them.
    pub fn take(&self, part: &str) -> Vec<Request> {
        let all = std::mem::take(&mut *self.seen.lock().unwrap()).into_iter();
        all.filter(|it| it.path.contains(part)).collect()
    }

    pub fn name(&self, tag: &str) -> String {
        format!("docker://{}/app:{tag}", self.host)
    }
}

//! A small blocking client for the monitor's API.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::PATIENCE;

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct Api {
    socket: PathBuf,
}

/// An HTTP response.
#[derive(Debug)]
pub struct Answer {
    /// The status code.
    pub status: u16,
    /// Names and values, as they were sent.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub text: String,
}

impl Api {
    /// The API of whatever listens on `socket`.
    pub fn at(socket: impl Into<PathBuf>) -> Self {
        Self {
            socket: socket.into(),
        }
    }

    /// The socket's path.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// A connection, for bytes of the caller's own. [`Answer::read`] reads what comes back.
    pub fn connect(&self) -> BufReader<UnixStream> {
        let stream = UnixStream::connect(&self.socket).expect("the monitor listens");
        stream.set_read_timeout(Some(PATIENCE)).expect("not zero");
        BufReader::new(stream)
    }

    /// Sends `bytes` as they are.
    pub fn raw(&self, bytes: impl AsRef<[u8]>) -> Answer {
        let mut connection = self.connect();
        // A server may refuse and hang up before it has read everything.
        let _ = connection.get_mut().write_all(bytes.as_ref());
        Answer::read(&mut connection)
    }

    /// Sends a well-formed request, whose body need not be JSON.
    pub fn request(&self, method: &str, path: &str, body: Option<&str>) -> Answer {
        let rest = body.map_or("\r\n".to_owned(), |body| {
            let length = body.len();
            format!("Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}")
        });
        self.raw(format!(
            "{method} {path} HTTP/1.1\r\nHost: localhost\r\n{rest}"
        ))
    }

    /// `GET`.
    pub fn get(&self, path: &str) -> Answer {
        self.request("GET", path, None)
    }

    /// `PUT`.
    pub fn put(&self, path: &str, body: Value) -> Answer {
        self.request("PUT", path, Some(&body.to_string()))
    }

    /// `PATCH`.
    pub fn patch(&self, path: &str, body: Value) -> Answer {
        self.request("PATCH", path, Some(&body.to_string()))
    }

    /// `PUT /actions`.
    pub fn action(&self, action_type: &str) -> Answer {
        self.put("/actions", json!({"action_type": action_type}))
    }

    /// Pauses the guest, which must work.
    #[track_caller]
    pub fn pause(&self) {
        self.patch("/vm", json!({"state": "Paused"})).done();
    }

    /// Resumes the guest, which must work.
    #[track_caller]
    pub fn resume(&self) {
        self.patch("/vm", json!({"state": "Resumed"})).done();
    }

    /// Puts each part of a config file to its route, which must work. `serial` may be a part too.
    #[track_caller]
    pub fn configure(&self, config: &Value) {
        let mut parts: Vec<_> = config.as_object().expect("an object").iter().collect();
        // The balloon needs the memory's size, and MMDS the interfaces.
        parts.sort_by_key(|(key, _)| (*key != "machine-config", *key == "mmds-config"));
        for (key, part) in parts {
            let Some(devices) = part.as_array() else {
                let route = key.replace("mmds-", "mmds/");
                self.put(&format!("/{route}"), part.clone()).done();
                continue;
            };
            for device in devices {
                let id = device["drive_id"].as_str().or(device["iface_id"].as_str());
                let route = format!("/{key}/{}", id.expect("a device has an id"));
                self.put(&route, device.clone()).done();
            }
        }
    }
}

impl Answer {
    /// Reads one response, and nothing after it.
    pub fn read(connection: &mut impl BufRead) -> Self {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            let count = connection.read_line(&mut head).expect("an answer comes");
            assert!(count > 0, "the connection ended after {head:?}");
        }
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        response.parse(head.as_bytes()).expect("it is HTTP");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        let mut answer = Self {
            status: response.code.expect("the head is whole"),
            headers: (response.headers.iter())
                .map(|header| (header.name.to_owned(), text(header.value)))
                .collect(),
            text: String::new(),
        };
        let length = answer.header("Content-Length").unwrap_or("0");
        let length = length.parse().expect("the length is a number");
        let count = connection.take(length).read_to_string(&mut answer.text);
        assert_eq!(
            count.expect("the body is text") as u64,
            length,
            "{answer:?}"
        );
        answer
    }

    /// The value of a header, whose name may be in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        (self.headers.iter())
            .find(|(found, _)| found.eq_ignore_ascii_case(name))
            .map(|(_, value)| value.as_str())
    }

    /// The body, which must be JSON.
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.text).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }

    /// Asserts 204.
    #[track_caller]
    pub fn done(&self) {
        assert_eq!(self.status, 204, "{}", self.text);
    }

    /// Asserts 200, and gives the body.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    /// Asserts 400, and gives the `fault_message`.
    #[track_caller]
    pub fn fault(&self) -> String {
        assert_eq!(self.status, 400, "{}", self.text);
        (self.json()["fault_message"].as_str())
            .unwrap_or_else(|| panic!("no fault_message: {self:?}"))
            .to_owned()
    }
}

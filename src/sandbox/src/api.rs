//! A small blocking client for the monitor's API.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use jumpjack_api::bodies::RandomizationBody;
use jumpjack_error::{Context, Error, Result};
use serde_json::{Value, json};

use crate::socket::with_short_path;

const MAX_HEAD: u64 = 64 << 10;
const MAX_HEADERS: usize = 32;
const MAX_BODY: u64 = 16 << 20;

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct ApiClient {
    socket: PathBuf,
    timeout: Duration,
}

/// An HTTP response.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// Names and values, as they were sent.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub text: String,
}

impl ApiClient {
    /// `timeout` is for each read and each write.
    pub fn new(socket: PathBuf, timeout: Duration) -> Self {
        Self { socket, timeout }
    }

    /// The socket's path.
    pub fn socket(&self) -> &Path {
        &self.socket
    }

    /// A new connection.
    pub fn connect(&self) -> io::Result<UnixStream> {
        let stream = with_short_path(&self.socket, UnixStream::connect)?;
        stream.set_read_timeout(Some(self.timeout))?;
        stream.set_write_timeout(Some(self.timeout))?;
        Ok(stream)
    }

    /// Sends any request, and returns the response whatever its status.
    pub fn request(&self, method: &str, path: &str, body: Option<&str>) -> Result<Response> {
        let rest = body.map_or("\r\n".to_owned(), |body| {
            let length = body.len();
            format!("Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n{body}")
        });
        let request = format!("{method} {path} HTTP/1.1\r\nHost: localhost\r\n{rest}");
        let mut stream = self.connect()?;
        // The monitor may refuse and hang up before it has read everything.
        let _ = stream.write_all(request.as_bytes());
        Response::read(&mut BufReader::new(stream))
    }

    /// How the guest's kernel was randomized.
    pub fn randomization(&self) -> Result<RandomizationBody> {
        serde_json::from_str(&self.call("GET", "/randomization", None)?).map_err(Error::new)
    }

    /// Pauses the guest.
    pub fn pause(&self) -> Result<()> {
        (self.call("PATCH", "/vm", Some(json!({"state": "Paused"})))).map(drop)
    }

    /// Takes a full snapshot of a paused guest.
    pub fn create_snapshot(&self, state: &str, memory: &str) -> Result<()> {
        let body = json!({"snapshot_path": state, "mem_file_path": memory});
        self.call("PUT", "/snapshot/create", Some(body)).map(drop)
    }

    /// Loads a snapshot and resumes it. With `clock_realtime`, the guest's clocks catch up.
    pub fn resume_snapshot(&self, state: &str, memory: &str, clock_realtime: bool) -> Result<()> {
        let body = json!({
            "snapshot_path": state,
            "mem_backend": {"backend_type": "File", "backend_path": memory},
            "resume_vm": true,
            "clock_realtime": clock_realtime,
        });
        self.call("PUT", "/snapshot/load", Some(body)).map(drop)
    }

    fn call(&self, method: &str, path: &str, body: Option<Value>) -> Result<String> {
        let call = || {
            let response = self.request(method, path, body.map(|it| it.to_string()).as_deref())?;
            if (200..300).contains(&response.status) {
                return Ok(response.text);
            }
            let fault: Value = serde_json::from_str(&response.text).unwrap_or_default();
            Err(Error::new(
                fault["fault_message"].as_str().unwrap_or(&response.text),
            ))
        };
        call().context(|| format!("{method} {path} failed"))
    }
}

impl Response {
    /// Reads one response, and nothing after it.
    pub fn read(connection: &mut impl BufRead) -> Result<Self> {
        let cut_short = || Error::from(io::Error::from(io::ErrorKind::UnexpectedEof));
        let (mut limited, mut head) = (connection.take(MAX_HEAD), Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            if limited.read_until(b'\n', &mut head)? == 0 {
                return Err(cut_short());
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        parsed.parse(&head).map_err(Error::new)?;
        let mut response = Self {
            status: parsed.code.ok_or_else(cut_short)?,
            headers: (parsed.headers.iter())
                .map(|it| (it.name.into(), String::from_utf8_lossy(it.value).into()))
                .collect(),
            text: String::new(),
        };
        let length = response.header("Content-Length").unwrap_or("0");
        let length: u64 = length.parse().map_err(Error::new)?;
        let count = (connection.take(length.min(MAX_BODY))).read_to_string(&mut response.text)?;
        (count as u64 == length)
            .then_some(response)
            .ok_or_else(cut_short)
    }

    /// The value of a header, whose name may be in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self
            .headers
            .iter()
            .find(|it| it.0.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }
}

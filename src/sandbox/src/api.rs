//! A small blocking client for the monitor's API.

use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use jumpjack_api::bodies::RandomizationBody;
use jumpjack_api::bodies::{
    Backend, BackendType, CreateSnapshotBody, LoadSnapshotBody, StateBody, VmState,
};
use jumpjack_error::{Context, Error, Result};
pub use jumpjack_http::Response;
use serde_json::{Value, json};

use jumpjack_base::with_short_path;

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct ApiClient {
    socket: PathBuf,
    timeout: Duration,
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
        Ok(Response::read(&mut BufReader::new(stream))?)
    }

    /// How the guest's kernel was randomized.
    pub fn randomization(&self) -> Result<RandomizationBody> {
        serde_json::from_str(&self.call("GET", "/randomization", None)?).map_err(Error::new)
    }

    /// Pauses the guest.
    pub fn pause(&self) -> Result<()> {
        let state = VmState::Paused;
        (self.call("PATCH", "/vm", Some(json!(StateBody { state })))).map(drop)
    }

    /// Takes a full snapshot of a paused guest.
    pub fn create_snapshot(&self, state: &str, memory: &str) -> Result<()> {
        let body = json!(CreateSnapshotBody {
            snapshot_path: state.into(),
            mem_file_path: memory.into(),
            ..CreateSnapshotBody::default()
        });
        self.call("PUT", "/snapshot/create", Some(body)).map(drop)
    }

    /// Loads a snapshot and resumes it. With `clock_realtime`, the guest's clocks catch up.
    pub fn resume_snapshot(&self, state: &str, memory: &str, clock_realtime: bool) -> Result<()> {
        let body = json!(LoadSnapshotBody {
            snapshot_path: state.into(),
            mem_backend: Some(Backend {
                backend_type: BackendType::File,
                backend_path: memory.into(),
            }),
            resume_vm: true,
            clock_realtime,
            ..LoadSnapshotBody::default()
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

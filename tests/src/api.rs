//! The monitor's API, with assertions. Bodies are raw JSON, so that tests can get them wrong.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use jumpjack_sandbox::api::{ApiClient, Response};
use serde_json::{Value, json};

use crate::PATIENCE;

/// The API on one socket. Each request has a connection of its own.
#[derive(Clone)]
pub struct Api(ApiClient);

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
        Self(ApiClient::new(socket.into(), PATIENCE))
    }

    /// The socket's path.
    pub fn socket(&self) -> &Path {
        self.0.socket()
    }

    /// A connection, for bytes of the caller's own. [`Answer::read`] reads what comes back.
    pub fn connect(&self) -> BufReader<UnixStream> {
        BufReader::new(self.0.connect().expect("the monitor listens"))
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
        Answer::of(self.0.request(method, path, body).expect("an answer comes"))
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

    /// `DELETE`.
    pub fn delete(&self, path: &str) -> Answer {
        self.request("DELETE", path, None)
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
                let route = key
                    .replace("mmds-", "mmds/")
                    .replace("memory-hotplug", "hotplug/memory");
                self.put(&format!("/{route}"), part.clone()).done();
                continue;
            };
            for device in devices {
                let id = ["drive_id", "iface_id", "id"]
                    .iter()
                    .find_map(|it| device[it].as_str());
                let route = format!("/{key}/{}", id.expect("a device has an id"));
                self.put(&route, device.clone()).done();
            }
        }
    }
}

impl Answer {
    /// Reads one response, and nothing after it.
    pub fn read(connection: &mut impl BufRead) -> Self {
        Self::of(Response::read(connection).expect("an answer comes"))
    }

    fn of(
        Response {
            status,
            headers,
            text,
        }: Response,
    ) -> Self {
        Self {
            status,
            headers,
            text,
        }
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

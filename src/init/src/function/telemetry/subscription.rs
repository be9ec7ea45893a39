//! What an extension asks for when it subscribes.

use std::time::Duration;

use serde_json::Value;

use super::super::{RUNTIME_API, SANDBOX_NAMES};
use super::Source;

const MAX_URI: usize = 2048;

/// The versions whose sets of records differ.
#[derive(Clone, Copy, PartialEq)]
pub enum Schema {
    Logs2020,
    Logs2021,
    Telemetry,
}

impl Schema {
    pub const ALL: &[Self] = &[Self::Logs2020, Self::Logs2021, Self::Telemetry];
    pub const LOGS: &[Self] = &[Self::Logs2020, Self::Logs2021];
    pub const TELEMETRY: &[Self] = &[Self::Telemetry];

    pub fn is_of_logs_api(self) -> bool {
        self != Self::Telemetry
    }
}

/// It is always on the guest's loopback.
pub struct Destination {
    pub port: u16,
    /// The start of each request. Without one, the records go over bare TCP.
    pub http_head: Option<String>,
}

pub struct Subscription {
    pub schema: Schema,
    pub sources: Vec<Source>,
    pub destination: Destination,
    /// A batch is sent when it has this many records, or bytes, or has waited this long.
    pub max_items: usize,
    pub max_bytes: usize,
    pub timeout: Duration,
}

impl Subscription {
    /// The error says what is wrong.
    pub fn parse(body: &Value, is_logs_api: bool) -> Result<Self, &'static str> {
        let schema = match (is_logs_api, body["schemaVersion"].as_str()) {
            (true, None | Some("2020-08-15")) => Schema::Logs2020,
            (true, Some("2021-03-18")) => Schema::Logs2021,
            (false, Some("2022-07-01" | "2022-12-13" | "2025-01-29")) => Schema::Telemetry,
            _ => return Err("The body must be JSON, with a schemaVersion of this API"),
        };
        let types = body["types"].as_array().map_or(&[][..], |it| it);
        let mut sources = vec![Source::Platform, Source::Function, Source::Extension];
        sources.retain(|source| types.iter().any(|it| it == source.name()));
        let is_known = |name: &Value| sources.iter().any(|it| name == it.name());
        if types.is_empty() || !types.iter().all(is_known) {
            return Err("types must list some of platform, function and extension");
        }
        // Agents ask for values outside Lambda's ranges, and the nearest serves them as well.
        let setting =
            |name: &str, least: u32, default: u32, most: u32| match &body["buffering"][name] {
                Value::Null => Ok(default),
                value => (value
                    .as_u64()
                    .map(|it| it.try_into().unwrap_or(most).clamp(least, most)))
                .ok_or("The settings of buffering must be whole numbers"),
            };
        Ok(Self {
            schema,
            sources,
            destination: Destination::parse(&body["destination"])?,
            max_items: setting("maxItems", 1000, 10_000, 10_000)? as usize,
            max_bytes: setting("maxBytes", 256 << 10, 256 << 10, 1 << 20)? as usize,
            timeout: Duration::from_millis(setting("timeoutMs", 25, 1000, 30_000)?.into()),
        })
    }
}

impl Destination {
    fn parse(json: &Value) -> Result<Self, &'static str> {
        let uri = json["URI"].as_str().and_then(split_uri);
        let (port, http_head) = match (json["protocol"].as_str(), uri) {
            (Some("HTTP"), Some((host, port, path))) => {
                let method = if json["method"] == "PUT" {
                    "PUT"
                } else {
                    "POST"
                };
                let head = format!("{method} /{path} HTTP/1.1\r\nHost: {host}:{port}\r\n");
                (Some(port), Some(head))
            }
            (Some("TCP"), Some((_, port, _))) => (Some(port), None),
            (Some("TCP"), None) => (
                json["port"].as_u64().and_then(|it| it.try_into().ok()),
                None,
            ),
            _ => (None, None),
        };
        let is_free = |port: &u16| *port != 0 && !RUNTIME_API.ends_with(&format!(":{port}"));
        let port = port.filter(is_free).ok_or(
            "The destination must be HTTP with a URI at sandbox.localdomain, or TCP with a port, and not the Runtime API",
        )?;
        Ok(Self { port, http_head })
    }
}

/// The host, the port, and the path less its first slash.
fn split_uri(uri: &str) -> Option<(&str, u16, &str)> {
    if uri.len() > MAX_URI || !uri.bytes().all(|it| it.is_ascii_graphic()) {
        return None;
    }
    let rest = uri.strip_prefix("http://").or(uri.strip_prefix("tcp://"))?;
    let (authority, path) = rest.split_once('/').unwrap_or((rest, ""));
    let (host, port) = authority.split_once(':').unwrap_or((authority, "80"));
    let is_here =
        SANDBOX_NAMES.contains(&host) || matches!(host, "localhost" | "127.0.0.1" | "0.0.0.0");
    is_here.then_some((host, port.parse().ok()?, path))
}

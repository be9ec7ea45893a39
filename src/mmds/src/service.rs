//! What each request of the guest means.

use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use jumpjack_error::{Context, Result};
use jumpjack_http::RequestHead;
use jumpjack_telemetry::Counts;
use serde_json::Value;

use crate::http::Response;
use crate::token::TokenKey;
use crate::{Settings, Store, Version};

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const LIFETIME_HEADERS: [&str; 2] = [
    "X-metadata-token-ttl-seconds",
    "X-aws-ec2-metadata-token-ttl-seconds",
];
const LIFETIMES: RangeInclusive<u32> = 1..=21_600;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        connections_created,
        connections_destroyed,
        rx_accepted,
        rx_accepted_err,
        rx_accepted_unusual,
        rx_bad_eth,
        rx_count,
        rx_invalid_token,
        rx_no_token,
        tx_bytes,
        tx_count,
        tx_errors,
        tx_frames,
    }
}

/// One VM's metadata service, which all of its [`Port`](crate::Port)s share.
pub struct Service {
    pub(crate) settings: Settings,
    pub(crate) counters: Counters,
    /// Where the clock of the tokens and of TCP starts.
    pub(crate) started: Instant,
    store: Arc<Mutex<Store>>,
    key: TokenKey,
}

impl Service {
    /// A service that takes only the tokens that it has issued itself.
    pub fn new(settings: Settings, store: Arc<Mutex<Store>>) -> Result<Self> {
        Ok(Self {
            settings,
            counters: Counters::default(),
            started: Instant::now(),
            store,
            key: TokenKey::random().context(|| "cannot make a key for MMDS tokens")?,
        })
    }

    /// The counts of a machine that has no service: each one 0.
    pub fn no_counts() -> Counts {
        Counters::default().take()
    }

    /// What has happened on all ports since the last call.
    pub fn take_counts(&self) -> Counts {
        self.counters.take()
    }

    pub(crate) fn answer(&self, request: &RequestHead, now: Duration) -> Response {
        match request.method {
            "GET" => match (self.check_token(request, now), self.settings.version) {
                (Err(problem), Version::V2) => Response::text("401 Unauthorized", problem),
                _ => self.read(request),
            },
            "PUT" => self.issue_token(request, now),
            _ => Response::text("405 Method Not Allowed", "the methods are GET and PUT")
                .with_header("Allow", "GET, PUT"),
        }
    }

    fn check_token(&self, request: &RequestHead, now: Duration) -> Result<(), String> {
        let problem = match TOKEN_HEADERS.iter().find_map(|name| request.header(name)) {
            Some(token) if self.key.accepts(token, now) => return Ok(()),
            Some(_) => {
                self.counters.rx_invalid_token.bump();
                "the token has expired, or is not from this VM"
            }
            None => {
                self.counters.rx_no_token.bump();
                "the request has no X-metadata-token header"
            }
        };
        Err(format!("{problem}: get a token with PUT {TOKEN_PATH}"))
    }

    fn read(&self, request: &RequestHead) -> Response {
        let path = normalized(request.path);
        // The store is only ever replaced whole, so a panic elsewhere cannot have spoiled it.
        let store = self.store.lock().unwrap_or_else(PoisonError::into_inner);
        let accept = request.header("Accept").unwrap_or_default();
        let as_json =
            accept.eq_ignore_ascii_case(b"application/json") && !self.settings.imds_compat;
        match store.find(&path) {
            None => Response::text("404 Not Found", format!("there is nothing at {path}")),
            Some(value) if as_json => Response::json(value),
            Some(Value::String(text)) => Response::text("200 OK", text),
            Some(Value::Object(members)) => {
                let lines = members.iter().map(|(key, value)| match value {
                    Value::Object(_) => format!("{key}/"),
                    _ => key.clone(),
                });
                Response::text("200 OK", lines.collect::<Vec<_>>().join("\n"))
            }
            Some(_) => Response::text(
                "501 Not Implemented",
                "only strings and objects can be read as text",
            ),
        }
    }

    fn issue_token(&self, request: &RequestHead, now: Duration) -> Response {
        // A proxy in the guest must not hand tokens to the outside.
        if request.header("X-Forwarded-For").is_some() {
            return Response::text(
                "400 Bad Request",
                "a request with X-Forwarded-For gets no token",
            );
        }
        if normalized(request.path) != TOKEN_PATH {
            return Response::text("404 Not Found", format!("only {TOKEN_PATH} takes a PUT"));
        }
        let lifetime = LIFETIME_HEADERS
            .iter()
            .find_map(|name| Some((name, request.header(name)?)))
            .and_then(|(name, digits)| {
                Some((name, str::from_utf8(digits).ok()?.parse::<u32>().ok()?))
            })
            .filter(|(_, seconds)| LIFETIMES.contains(seconds));
        let Some((name, seconds)) = lifetime else {
            let (name, (least, most)) = (LIFETIME_HEADERS[0], LIFETIMES.into_inner());
            return Response::text(
                "400 Bad Request",
                format!("set {name} to a number from {least} to {most}"),
            );
        };
        let token = self.key.issue(now + Duration::from_secs(seconds.into()));
        Response::text("200 OK", token).with_header(name, seconds)
    }
}

/// The path with no repeated or trailing slash. The root is the empty string.
fn normalized(path: &str) -> String {
    let names = path.split('/').filter(|name| !name.is_empty());
    names.flat_map(|name| ["/", name]).collect()
}

//! The API's responses.

use jumpjack_http::ResponseHead;
use serde_json::{Value, json};

use crate::request::Fault;

pub(crate) struct Response {
    status: &'static str,
    body: Option<String>,
    is_deprecated: bool,
}

impl Response {
    pub fn to_call(answer: &Result<Option<Value>, Fault>, is_deprecated: bool) -> Self {
        let fault = |error: &jumpjack_error::Error| {
            Some(json!({"fault_message": error.in_one_line()}).to_string())
        };
        let (status, body) = match answer {
            Ok(Some(body)) => ("200 OK", Some(body.to_string())),
            Ok(None) => ("204 No Content", None),
            Err(Fault::Refused(error) | Fault::Fatal(error)) => ("400 Bad Request", fault(error)),
            Err(Fault::TooLarge(error)) => ("413 Payload Too Large", fault(error)),
        };
        Self {
            status,
            body,
            is_deprecated,
        }
    }

    /// For a request that is not valid HTTP, or is too large.
    pub fn malformed(why: &str) -> Self {
        Self {
            status: "400 Bad Request",
            body: Some(json!({"error": why}).to_string()),
            is_deprecated: false,
        }
    }

    pub fn busy(limit: usize) -> Self {
        let why = format!("the API has its limit of {limit} connections; close one");
        Self {
            status: "503 Service Unavailable",
            ..Self::malformed(&why)
        }
    }

    pub fn encode(&self, minor_version: u8, keep_alive: bool) -> Vec<u8> {
        let mut head = ResponseHead::new(self.status)
            .header("Server", "Firecracker API")
            .connection(keep_alive);
        if self.is_deprecated {
            head = head.header("Deprecation", true);
        }
        if let Some(body) = &self.body {
            head = head.content("application/json", body.len());
        }
        let body = self.body.as_deref().unwrap_or_default();
        [&head.encode(minor_version), body.as_bytes()].concat()
    }
}

//! Errors in the form that AWS's SDKs read.

use hyper::StatusCode;
use serde_json::json;

use super::{Response, respond};

pub struct Refusal {
    status: StatusCode,
    kind: &'static str,
    message: String,
}

impl Refusal {
    pub fn new(status: StatusCode, kind: &'static str, message: impl Into<String>) -> Self {
        Self {
            status,
            kind,
            message: message.into(),
        }
    }

    pub fn forbidden(kind: &'static str, message: impl Into<String>) -> Self {
        Self::new(StatusCode::FORBIDDEN, kind, message)
    }

    pub fn bad_content(message: impl Into<String>) -> Self {
        Self::new(
            StatusCode::BAD_REQUEST,
            "InvalidRequestContentException",
            message,
        )
    }

    pub fn throttled(message: &str) -> Self {
        Self::new(
            StatusCode::TOO_MANY_REQUESTS,
            "TooManyRequestsException",
            message,
        )
    }

    pub fn is_throttled(&self) -> bool {
        self.status == StatusCode::TOO_MANY_REQUESTS
    }

    pub fn into_response(self) -> Response {
        let blame = if self.status.is_server_error() {
            "Service"
        } else {
            "User"
        };
        // Lambda's errors differ in which spelling they have.
        let field = if matches!(self.kind, "ResourceNotFoundException" | "ServiceException") {
            "Message"
        } else {
            "message"
        };
        let mut body = json!({"Type": blame, field: self.message});
        let mut headers = vec![("x-amzn-errortype", self.kind.into())];
        if self.is_throttled() {
            body["Reason"] = "ReservedFunctionConcurrentInvocationLimitExceeded".into();
            headers.push(("retry-after", "1".into()));
        }
        respond(self.status, headers, body.to_string())
    }
}

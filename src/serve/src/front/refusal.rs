//! Errors in the form that AWS's SDKs read.

use hyper::StatusCode;
use serde_json::json;

use super::{Response, respond};

const SERVICE: &str = "ServiceException";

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
        let kind = "InvalidRequestContentException";
        Self::new(StatusCode::BAD_REQUEST, kind, message)
    }

    pub fn bad_parameter(message: impl Into<String>) -> Self {
        let kind = "InvalidParameterValueException";
        Self::new(StatusCode::BAD_REQUEST, kind, message)
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "ResourceNotFoundException", message)
    }

    pub fn internal(message: &str) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, SERVICE, message)
    }

    pub fn unavailable(message: &str) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, SERVICE, message)
    }

    /// A client learns nothing of the host.
    pub fn of_server(_cause: jumpjack_error::Error) -> Self {
        Self::internal("The server cannot use its store of events")
    }

    pub fn over_budget() -> Self {
        Self::throttled(
            "Rate Exceeded: the server holds as many bytes of events and responses as it can",
        )
    }

    pub fn throttled(message: &str) -> Self {
        let kind = "TooManyRequestsException";
        Self::new(StatusCode::TOO_MANY_REQUESTS, kind, message)
    }

    pub fn into_response(self) -> Response {
        let blame = if self.status.is_server_error() {
            "Service"
        } else {
            "User"
        };
        // Lambda's errors differ in which spelling they have.
        let field = if matches!(self.kind, "ResourceNotFoundException" | SERVICE) {
            "Message"
        } else {
            "message"
        };
        let mut body = json!({"Type": blame, field: self.message});
        let mut headers = vec![("x-amzn-errortype", self.kind.into())];
        if self.status == StatusCode::TOO_MANY_REQUESTS {
            body["Reason"] = "ReservedFunctionConcurrentInvocationLimitExceeded".into();
            headers.push(("retry-after", "1".into()));
        }
        respond(self.status, headers, body.to_string())
    }
}

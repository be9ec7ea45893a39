//! Short responses, and errors in Lambda's shape.

/// With each byte escaped, an error still fits in [`super::MAX_EXTENSION_ERROR`].
const MAX_MESSAGE: usize = 8 << 10;
const MAX_TYPE: usize = 256;

pub struct Reply {
    pub status: &'static str,
    /// Each ends in CRLF.
    pub headers: String,
    pub body: String,
}

impl Reply {
    pub fn new(status: &'static str, body: impl Into<String>) -> Self {
        Self {
            status,
            headers: String::new(),
            body: body.into(),
        }
    }

    pub fn ok(body: impl Into<String>) -> Self {
        Self::new("200 OK", body)
    }

    pub fn accepted() -> Self {
        Self::new("202 Accepted", r#"{"status":"OK"}"#)
    }

    pub fn bad_request(kind: &str, message: &str) -> Self {
        Self::new("400 Bad Request", error_body(kind, message))
    }

    pub fn forbidden(kind: &str, message: &str) -> Self {
        Self::new("403 Forbidden", error_body(kind, message))
    }
}

/// Both parts may come from the function, and are cut short if they are long.
pub fn error_body(kind: &str, message: &str) -> String {
    let message = quoted(&message[..message.floor_char_boundary(MAX_MESSAGE)]);
    let kind = quoted(short_type(kind));
    format!(r#"{{"errorMessage":{message},"errorType":{kind}}}"#)
}

/// As much of an error's type as is kept.
pub fn short_type(kind: &str) -> &str {
    &kind[..kind.floor_char_boundary(MAX_TYPE)]
}

/// As a JSON string. The objects around these are written as text, which keeps init small.
pub fn quoted(text: &str) -> String {
    serde_json::to_string(text).expect("any text can be quoted")
}

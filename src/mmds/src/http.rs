//! Takes a request from a connection's bytes, and encodes its response.

use std::error::Error;
use std::fmt::Display;

use jumpjack_http::{RequestHead, ResponseHead};

/// The most that one request may take, with its headers and body.
pub const MAX_REQUEST_BYTES: usize = 4096;

pub struct Response {
    status: &'static str,
    media_type: &'static str,
    extra_header: Option<(&'static str, String)>,
    body: String,
}

impl Response {
    pub fn text(status: &'static str, body: impl Display) -> Self {
        Self {
            status,
            media_type: "text/plain",
            extra_header: None,
            body: body.to_string(),
        }
    }

    pub fn json(value: &serde_json::Value) -> Self {
        Self {
            media_type: "application/json",
            ..Self::text("200 OK", value)
        }
    }

    pub fn with_header(mut self, name: &'static str, value: impl Display) -> Self {
        self.extra_header = Some((name, value.to_string()));
        self
    }

    fn encode(&self, keep_alive: bool, with_body: bool) -> Vec<u8> {
        let mut head = ResponseHead::new(self.status)
            .header("Server", "Firecracker API")
            .connection(keep_alive)
            .content(self.media_type, self.body.len());
        if let Some((name, value)) = &self.extra_header {
            head = head.header(name, value);
        }
        let body = if with_body { &*self.body } else { "" };
        [&head.encode(1), body.as_bytes()].concat()
    }
}

/// A request that has been answered.
pub struct Exchange {
    pub request_bytes: usize,
    pub response: Vec<u8>,
    /// Whether the connection ends with this response.
    pub closes: bool,
}

/// Answers the first request in `input`, or returns `None` while it is not all there.
pub fn exchange(input: &[u8], answer: impl FnOnce(&RequestHead) -> Response) -> Option<Exchange> {
    Some(match first_request(input).transpose()? {
        Ok((request, request_bytes)) => Exchange {
            request_bytes,
            response: answer(&request).encode(request.keep_alive(), request.method != "HEAD"),
            closes: !request.keep_alive(),
        },
        Err(why) => Exchange {
            request_bytes: input.len(),
            response: Response::text("400 Bad Request", why).encode(false, true),
            closes: true,
        },
    })
}

/// The head of the first request and the size of all of it, once its body has arrived.
fn first_request(input: &[u8]) -> Result<Option<(RequestHead<'_>, usize)>, Box<dyn Error>> {
    let Some(head) = RequestHead::parse(input, MAX_REQUEST_BYTES)? else {
        return Ok(None);
    };
    let size = head.size.saturating_add(head.content_length()?);
    if size > MAX_REQUEST_BYTES {
        return Err(format!("the request is longer than {MAX_REQUEST_BYTES} bytes").into());
    }
    Ok((size <= input.len()).then_some((head, size)))
}

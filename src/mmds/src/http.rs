//! Requests out of a connection's bytes, and responses into them.

use std::fmt::Display;

/// The most that one request may take, with its headers and body.
pub const MAX_REQUEST_BYTES: usize = 4096;
const MAX_HEADERS: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Status {
    Ok = 200,
    BadRequest = 400,
    Unauthorized = 401,
    NotFound = 404,
    MethodNotAllowed = 405,
    NotImplemented = 501,
}

impl Status {
    fn reason(self) -> &'static str {
        match self {
            Self::Ok => "OK",
            Self::BadRequest => "Bad Request",
            Self::Unauthorized => "Unauthorized",
            Self::NotFound => "Not Found",
            Self::MethodNotAllowed => "Method Not Allowed",
            Self::NotImplemented => "Not Implemented",
        }
    }
}

pub struct Request<'a> {
    pub method: &'a str,
    target: &'a str,
    headers: &'a [httparse::Header<'a>],
}

impl Request<'_> {
    pub fn header(&self, name: &str) -> Option<&[u8]> {
        let found = self
            .headers
            .iter()
            .find(|header| header.name.eq_ignore_ascii_case(name));
        found.map(|header| header.value)
    }

    pub fn header_is(&self, name: &str, value: &str) -> bool {
        self.header(name)
            .is_some_and(|found| found.eq_ignore_ascii_case(value.as_bytes()))
    }

    /// The path, with no repeated or trailing slash. The root is the empty string.
    pub fn path(&self) -> String {
        let path = match self.target.strip_prefix("http://") {
            Some(rest) => rest.trim_start_matches(|character| character != '/'),
            None => self.target,
        };
        let names = path.split('/').filter(|name| !name.is_empty());
        names.flat_map(|name| ["/", name]).collect()
    }

    fn body_length(&self) -> Result<usize, &'static str> {
        if self.header("Transfer-Encoding").is_some() {
            return Err("a body needs Content-Length");
        }
        let length = self.header("Content-Length").map_or(Some(0), number);
        length
            .map(|length| length as usize)
            .ok_or("Content-Length is not a number")
    }
}

pub fn number(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}

pub struct Response {
    status: Status,
    content_type: &'static str,
    more_headers: String,
    body: String,
}

impl Response {
    pub fn text(status: Status, body: impl Display) -> Self {
        Self {
            status,
            content_type: "text/plain",
            more_headers: String::new(),
            body: body.to_string(),
        }
    }

    pub fn json(value: &serde_json::Value) -> Self {
        Self {
            content_type: "application/json",
            ..Self::text(Status::Ok, value)
        }
    }

    pub fn with_header(mut self, name: &str, value: impl Display) -> Self {
        self.more_headers += &format!("{name}: {value}\r\n");
        self
    }

    fn head(&self, closes: bool) -> String {
        format!(
            "HTTP/1.1 {} {}\r\nServer: Firecracker API\r\nConnection: {}\r\n\
             Content-Type: {}\r\nContent-Length: {}\r\n{}\r\n",
            self.status as u16,
            self.status.reason(),
            if closes { "close" } else { "keep-alive" },
            self.content_type,
            self.body.len(),
            self.more_headers,
        )
    }
}

/// One request, dealt with.
pub struct Exchange {
    pub request_bytes: usize,
    pub response: Vec<u8>,
    /// Whether the connection ends with this response.
    pub closes: bool,
}

/// Answers the first request in `input`, or returns `None` while it is not all there.
pub fn exchange(input: &[u8], answer: impl FnOnce(&Request) -> Response) -> Option<Exchange> {
    let problem = match try_exchange(input, answer) {
        Ok(None) if input.len() >= MAX_REQUEST_BYTES => {
            format!("the request is longer than {MAX_REQUEST_BYTES} bytes")
        }
        Ok(exchange) => return exchange,
        Err(problem) => problem,
    };
    // Nobody can tell where the next request would start.
    let response = Response::text(Status::BadRequest, problem);
    Some(Exchange {
        request_bytes: input.len(),
        response: (response.head(true) + &response.body).into_bytes(),
        closes: true,
    })
}

fn try_exchange(
    input: &[u8],
    answer: impl FnOnce(&Request) -> Response,
) -> Result<Option<Exchange>, String> {
    let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    let progress = parsed
        .parse(input)
        .map_err(|error| format!("malformed HTTP: {error}"))?;
    let httparse::Status::Complete(head_bytes) = progress else {
        return Ok(None);
    };
    let request = Request {
        method: parsed.method.unwrap_or_default(),
        target: parsed.path.unwrap_or_default(),
        headers: parsed.headers,
    };
    let request_bytes = head_bytes + request.body_length()?;
    if request_bytes > input.len() {
        return Ok(None);
    }
    let closes = match parsed.version {
        Some(0) => !request.header_is("Connection", "keep-alive"),
        _ => request.header_is("Connection", "close"),
    };
    let response = answer(&request);
    let body = if request.method == "HEAD" {
        ""
    } else {
        &response.body
    };
    Ok(Some(Exchange {
        request_bytes,
        response: [response.head(closes).as_bytes(), body.as_bytes()].concat(),
        closes,
    }))
}

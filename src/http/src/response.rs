//! The head of a response.

use std::fmt::Display;

/// The interim response to `Expect: 100-continue`.
pub const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";

/// A status and headers. No name or value may come from a client, since none is escaped.
pub struct ResponseHead<'a> {
    status: &'a str,
    headers: Vec<u8>,
}

impl<'a> ResponseHead<'a> {
    /// `status` is a code and its reason phrase, such as `200 OK`.
    pub fn new(status: &'a str) -> Self {
        let headers = Vec::new();
        Self { status, headers }
    }

    /// Adds a header.
    pub fn header(self, name: &str, value: impl Display) -> Self {
        self.header_lines(format!("{name}: {value}\r\n").as_bytes())
    }

    /// Adds headers that are encoded already, each ending in CRLF.
    pub fn header_lines(mut self, lines: &[u8]) -> Self {
        self.headers.extend(lines);
        self
    }

    /// Announces a body of `length` bytes.
    pub fn content(self, media_type: &str, length: usize) -> Self {
        (self.header("Content-Type", media_type)).header("Content-Length", length)
    }

    /// Says whether the connection stays open after this response.
    pub fn connection(self, keep_alive: bool) -> Self {
        self.header(
            "Connection",
            if keep_alive { "keep-alive" } else { "close" },
        )
    }

    /// The bytes to send, with the empty line that ends the head.
    pub fn encode(&self, minor_version: u8) -> Vec<u8> {
        let line = format!("HTTP/1.{minor_version} {}\r\n", self.status);
        [line.as_bytes(), &self.headers, b"\r\n"].concat()
    }
}

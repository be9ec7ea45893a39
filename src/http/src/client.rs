//! Reading a response, for a client of the monitor's API.

use std::io::{self, BufRead, Read};

use crate::request::{MAX_HEADERS, content_length};

const MAX_HEAD: u64 = 64 << 10;
const MAX_BODY: usize = 16 << 20;

/// An HTTP response.
#[derive(Debug)]
pub struct Response {
    /// The status code.
    pub status: u16,
    /// Names and values, as they were sent.
    pub headers: Vec<(String, String)>,
    /// The body.
    pub text: String,
}

impl Response {
    /// Reads one response, and nothing after it.
    pub fn read(connection: &mut impl BufRead) -> io::Result<Self> {
        let cut_short = || io::Error::from(io::ErrorKind::UnexpectedEof);
        let (mut limited, mut head) = (connection.take(MAX_HEAD), Vec::new());
        while !head.ends_with(b"\r\n\r\n") {
            if limited.read_until(b'\n', &mut head)? == 0 {
                return Err(cut_short());
            }
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut parsed = httparse::Response::new(&mut headers);
        parsed.parse(&head).map_err(io::Error::other)?;
        let length = content_length(parsed.headers).filter(|&length| length <= MAX_BODY);
        let length =
            length.ok_or_else(|| io::Error::other("the response has a bad Content-Length"))?;
        let mut response = Self {
            status: parsed.code.ok_or_else(cut_short)?,
            headers: (parsed.headers.iter())
                .map(|it| (it.name.into(), String::from_utf8_lossy(it.value).into()))
                .collect(),
            text: String::new(),
        };
        let count = (connection.take(length as u64)).read_to_string(&mut response.text)?;
        (count == length).then_some(response).ok_or_else(cut_short)
    }

    /// The value of a header, whose name may be in any case.
    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self
            .headers
            .iter()
            .find(|it| it.0.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }
}

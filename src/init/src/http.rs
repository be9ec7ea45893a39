//! As much of HTTP/1.1 as runtimes use. Init is in every guest's memory, so it has no larger stack.

use std::io::{self, BufRead, Read, Write};

use crate::function::MAX_RESPONSE;

/// Runtimes put up to 1 MiB of an error's cause in a header.
const MAX_HEAD: u64 = 2 << 20;
const MAX_HEADERS: usize = 64;
const ERROR_TRAILER: &str = "lambda-runtime-function-error-type";

/// What a function's runtime has sent.
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// With any query.
    pub path: String,
    /// Nothing, if it is too large.
    pub body: Option<Vec<u8>>,
    /// The type of an error that came after the body had begun.
    pub late_error: Option<String>,
    /// Whether the connection ends after the answer.
    pub closes: bool,
}

fn malformed<E>(_: E) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Up to and with an empty line.
fn lines(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut from, mut bytes) = (from.take(MAX_HEAD), Vec::new());
    loop {
        let start = bytes.len();
        from.read_until(b'\n', &mut bytes)?;
        match &bytes[start..] {
            b"\r\n" | b"\n" => return Ok(bytes),
            b"" => return Err(io::ErrorKind::UnexpectedEof.into()),
            _ => {}
        }
    }
}

fn value<'a>(headers: &[httparse::Header<'a>], name: &str) -> Option<&'a str> {
    let header = headers
        .iter()
        .find(|header| header.name.eq_ignore_ascii_case(name))?;
    str::from_utf8(header.value).ok()
}

impl Request {
    /// Reads one, and tells the runtime on `to` to go on if it asks.
    pub fn read(from: &mut impl BufRead, mut to: impl Write) -> io::Result<Self> {
        let (bytes, mut headers) = (lines(from)?, [httparse::EMPTY_HEADER; MAX_HEADERS]);
        let mut head = httparse::Request::new(&mut headers);
        head.parse(&bytes).map_err(malformed)?;
        let has = |name, word: &str| {
            value(head.headers, name).is_some_and(|it| it.eq_ignore_ascii_case(word))
        };
        let mut request = Self {
            method: head.method.unwrap_or_default().into(),
            path: head.path.unwrap_or_default().into(),
            body: Some(Vec::new()),
            late_error: None,
            closes: head.version == Some(0) || has("connection", "close"),
        };
        if has("expect", "100-continue") {
            to.write_all(b"HTTP/1.1 100 Continue\r\n\r\n")?;
        }
        if has("transfer-encoding", "chunked") {
            request.read_chunks(from)?;
        } else if let Some(length) = value(head.headers, "content-length") {
            request.read_body(from, length.parse().map_err(malformed)?)?;
        }
        Ok(request)
    }

    /// What is too large is still read, since a client hears no answer until it has sent it all.
    fn read_body(&mut self, from: &mut impl Read, length: u64) -> io::Result<()> {
        self.body
            .take_if(|body| length > (MAX_RESPONSE - body.len()) as u64);
        let Some(body) = &mut self.body else {
            return io::copy(&mut from.take(length), &mut io::sink()).map(drop);
        };
        let start = body.len();
        body.resize(start + usize::try_from(length).map_err(malformed)?, 0);
        from.read_exact(&mut body[start..])
    }

    fn read_chunks(&mut self, from: &mut impl BufRead) -> io::Result<()> {
        loop {
            let mut line = Vec::new();
            from.take(1024).read_until(b'\n', &mut line)?;
            match httparse::parse_chunk_size(&line).map_err(malformed)? {
                httparse::Status::Complete((_, 0)) => break,
                httparse::Status::Complete((_, length)) => self.read_body(from, length)?,
                httparse::Status::Partial => return Err(malformed(())),
            }
            from.read_exact(&mut [0; 2])?;
        }
        let (bytes, mut trailers) = (lines(from)?, [httparse::EMPTY_HEADER; MAX_HEADERS]);
        httparse::parse_headers(&bytes, &mut trailers).map_err(malformed)?;
        self.late_error = value(&trailers, ERROR_TRAILER)
            .filter(|it| !it.is_empty())
            .map(str::to_owned);
        Ok(())
    }
}

/// Each of `headers` ends in CRLF.
pub fn respond(to: impl Write, status: &str, headers: &[u8], body: &[u8]) -> io::Result<()> {
    let mut to = io::BufWriter::new(to);
    write!(
        to,
        "HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n",
        body.len()
    )?;
    [headers, b"\r\n", body]
        .iter()
        .try_for_each(|part| to.write_all(part))?;
    to.flush()
}

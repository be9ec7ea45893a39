//! Blocking HTTP for the Runtime API, with the chunked bodies and trailers that runtimes stream.

use std::io::{self, BufRead, Read, Write};

use jumpjack_http::{BodyLength, CONTINUE, MAX_HEADERS, RequestHead, ResponseHead};

use crate::function::MAX_RESPONSE;

/// Runtimes put up to 1 MiB of an error's cause in a header.
const MAX_HEAD: usize = 2 << 20;
const ERROR_TRAILER: &str = "lambda-runtime-function-error-type";

/// What a function's runtime has sent.
pub struct Request {
    /// Such as `GET`.
    pub method: String,
    /// With any query.
    pub path: String,
    /// `None` if it is larger than [`MAX_RESPONSE`].
    pub body: Option<Vec<u8>>,
    /// The type of an error that came after the body had begun.
    pub late_error: Option<String>,
    /// Whether the connection ends after the answer.
    pub closes: bool,
}

fn malformed<E>(_: E) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Reads up to and including the empty line that ends a head or its trailers.
fn lines(from: &mut impl BufRead) -> io::Result<Vec<u8>> {
    let (mut from, mut bytes) = (from.take(MAX_HEAD as u64), Vec::new());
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

impl Request {
    /// Reads a request. Sends `100 Continue` to `to` if the runtime expects it.
    pub fn read(from: &mut impl BufRead, mut to: impl Write) -> io::Result<Self> {
        let bytes = lines(from)?;
        let head = RequestHead::parse(&bytes, MAX_HEAD).map_err(malformed)?;
        let head = head.ok_or(io::ErrorKind::InvalidData)?;
        let mut request = Self {
            method: head.method.into(),
            path: head.path.into(),
            body: Some(Vec::new()),
            late_error: None,
            // HTTP/1.0 keeps a connection only if the response says so, and ours does not.
            closes: head.minor_version == 0 || !head.keep_alive(),
        };
        if head.expects_continue() {
            to.write_all(CONTINUE)?;
        }
        match head.body_length().map_err(malformed)? {
            BodyLength::Fixed(length) => request.read_body(from, length as u64)?,
            BodyLength::Chunked => request.read_chunks(from)?,
        }
        Ok(request)
    }

    /// A body that is too large is still read: a client reads no response until it has sent it all.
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
        self.late_error = (trailers.iter())
            .find(|trailer| trailer.name.eq_ignore_ascii_case(ERROR_TRAILER))
            .and_then(|trailer| str::from_utf8(trailer.value).ok())
            .filter(|it| !it.is_empty())
            .map(str::to_owned);
        Ok(())
    }
}

/// Sends a JSON response. Each of `headers` ends in CRLF.
pub fn respond(to: impl Write, status: &str, headers: &[u8], body: &[u8]) -> io::Result<()> {
    let head = ResponseHead::new(status).content("application/json", body.len());
    let mut to = io::BufWriter::new(to);
    to.write_all(&head.header_lines(headers).encode(1))?;
    to.write_all(body)?;
    to.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_and_trailers_are_read_and_conflicting_lengths_are_refused() {
        let mut input =
            &b"POST /a HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n\
            1\r\n{\r\n1\r\n}\r\n0\r\nLambda-Runtime-Function-Error-Type: Late\r\n\r\n\
            POST /b HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n{}"[..];
        let mut sent = Vec::new();
        let request = Request::read(&mut input, &mut sent).unwrap();
        assert_eq!((request.body.unwrap(), &*sent), (b"{}".into(), CONTINUE));
        assert_eq!(request.late_error.unwrap(), "Late");
        let error = Request::read(&mut input, sent).err().unwrap();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}

//! Blocking HTTP for Lambda's APIs, with the chunked bodies and trailers that runtimes stream.

use std::io::{self, BufRead, Read, Write};

use jumpjack_http::{BodyLength, CONTINUE, MAX_HEADERS, RequestHead, ResponseHead};

/// Runtimes put up to 1 MiB of an error's cause in a header.
const MAX_HEAD: usize = 2 << 20;
const MAX_CHUNK_LINE: u64 = 1024;

/// What a runtime or an extension is sending. Reading it gives its body, as that arrives.
pub struct Request<'a> {
    /// Its method, path and headers.
    pub head: RequestHead<'a>,
    from: &'a mut dyn BufRead,
    /// Of the whole body, or of this chunk.
    left: u64,
    then: Then,
    trailers: Vec<u8>,
}

/// What follows the bytes that are left.
#[derive(PartialEq)]
enum Then {
    FirstChunk,
    NextChunk,
    End,
}

fn malformed<E>(_: E) -> io::Error {
    io::ErrorKind::InvalidData.into()
}

/// Reads up to and including the empty line that ends a head or its trailers.
pub fn read_lines(from: &mut dyn BufRead) -> io::Result<Vec<u8>> {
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

impl<'a> Request<'a> {
    /// `head` is from [`read_lines`]. Sends `100 Continue` to `to` if the client expects it.
    pub fn new(head: &'a [u8], from: &'a mut dyn BufRead, to: &mut dyn Write) -> io::Result<Self> {
        let head = RequestHead::parse(head, MAX_HEAD).map_err(malformed)?;
        let head = head.ok_or(io::ErrorKind::InvalidData)?;
        let (left, then) = match head.body_length().map_err(malformed)? {
            BodyLength::Fixed(length) => (length as u64, Then::End),
            BodyLength::Chunked => (0, Then::FirstChunk),
        };
        if head.expects_continue() {
            to.write_all(CONTINUE)?;
        }
        Ok(Self {
            head,
            from,
            left,
            then,
            trailers: Vec::new(),
        })
    }

    /// Whether the connection ends after the answer.
    pub fn closes(&self) -> bool {
        // HTTP/1.0 keeps a connection only if the response says so, and ours does not.
        self.head.minor_version == 0 || !self.head.keep_alive()
    }

    /// A header's value, unless it is empty or no text.
    pub fn header(&self, name: &str) -> Option<&'a str> {
        self.head.header(name).and_then(text)
    }

    /// The same for a trailer, once the body has been read.
    pub fn trailer(&self, name: &str) -> Option<&str> {
        let mut trailers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        httparse::parse_headers(&self.trailers, &mut trailers).ok()?;
        let trailer = trailers
            .iter()
            .find(|it| it.name.eq_ignore_ascii_case(name));
        text(trailer?.value)
    }

    /// The body, or `None` if it is larger than `limit`. It is read to its end in both cases.
    pub fn body(&mut self, limit: usize) -> io::Result<Option<Vec<u8>>> {
        let mut body = Vec::with_capacity(usize::try_from(self.left).unwrap_or(0).min(limit));
        self.take(limit as u64).read_to_end(&mut body)?;
        Ok((self.skip_body()? == 0).then_some(body))
    }

    /// A client reads no response until it has sent all of its body. Returns how much was left.
    pub fn skip_body(&mut self) -> io::Result<u64> {
        match self.left == 0 && self.then == Then::End {
            true => Ok(0),
            false => io::copy(self, &mut io::sink()),
        }
    }

    fn begin_chunk(&mut self) -> io::Result<()> {
        // Not with the chunk before, whose bytes would have to wait for it.
        if self.then == Then::NextChunk {
            self.from.read_exact(&mut [0; 2])?;
        }
        let mut line = Vec::new();
        self.from
            .take(MAX_CHUNK_LINE)
            .read_until(b'\n', &mut line)?;
        let httparse::Status::Complete((_, length)) =
            httparse::parse_chunk_size(&line).map_err(malformed)?
        else {
            return Err(malformed(()));
        };
        (self.left, self.then) = (length, Then::NextChunk);
        if length == 0 {
            (self.trailers, self.then) = (read_lines(self.from)?, Then::End);
            let mut trailers = [httparse::EMPTY_HEADER; MAX_HEADERS];
            httparse::parse_headers(&self.trailers, &mut trailers).map_err(malformed)?;
        }
        Ok(())
    }
}

fn text(value: &[u8]) -> Option<&str> {
    str::from_utf8(value).ok().filter(|it| !it.is_empty())
}

impl Read for Request<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && self.then != Then::End {
            self.begin_chunk()?;
        }
        if self.left == 0 || bytes.is_empty() {
            return Ok(0);
        }
        match self.from.take(self.left).read(bytes)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => {
                self.left -= count as u64;
                Ok(count)
            }
        }
    }
}

/// Sends a JSON response. Each of `headers` ends in CRLF.
pub fn respond(to: &mut dyn Write, status: &str, headers: &str, body: &[u8]) -> io::Result<()> {
    let head = ResponseHead::new(status).content("application/json", body.len());
    let mut to = io::BufWriter::new(to);
    to.write_all(&head.header_lines(headers.as_bytes()).encode(1))?;
    to.write_all(body)?;
    to.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body_of(mut input: &[u8], limit: usize) -> io::Result<Option<Vec<u8>>> {
        let head = read_lines(&mut input)?;
        Request::new(&head, &mut input, &mut io::sink())?.body(limit)
    }

    #[test]
    fn chunks_and_trailers_are_read_and_conflicting_lengths_are_refused() {
        let mut input =
            &b"POST /a HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n\
            1\r\n{\r\n1\r\n}\r\n0\r\nLate: yes\r\n\r\n\
            POST /b HTTP/1.1\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n{}"[..];
        let (head, mut sent) = (read_lines(&mut input).unwrap(), Vec::new());
        let mut request = Request::new(&head, &mut input, &mut sent).unwrap();
        assert_eq!(request.body(2).unwrap().unwrap(), b"{}");
        assert_eq!((request.trailer("late"), &*sent), (Some("yes"), CONTINUE));
        let error = body_of(input, 2).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn a_body_that_is_too_large_is_told_from_one_that_is_cut_short() {
        let input = b"POST / HTTP/1.1\r\nContent-Length: 3\r\n\r\n123";
        assert_eq!(body_of(input, 2).unwrap(), None);
        let error = body_of(&input[..input.len() - 1], 3).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }
}

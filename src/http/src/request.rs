//! The head of a request, and what it says of the body and the connection.

/// The most headers that a request may have.
pub const MAX_HEADERS: usize = 64;

/// Why a request cannot be framed. Its connection must close: the next request's start is unknown.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("the request is not HTTP/1: {0}")]
    Syntax(httparse::Error),
    #[error("the request's headers are larger than the limit of {0} bytes")]
    HeadTooLarge(usize),
    #[error("the request's Content-Length is not one number")]
    ContentLength,
    #[error("Transfer-Encoding is not supported; send the body with a Content-Length")]
    TransferEncoding,
}

/// Where a request's body ends.
#[derive(Debug, PartialEq, Eq)]
pub enum BodyLength {
    /// After this many bytes.
    Fixed(usize),
    /// After its last chunk and its trailers.
    Chunked,
}

/// The one number that all Content-Length headers give, or 0 if there are none.
pub(crate) fn content_length(headers: &[httparse::Header]) -> Option<usize> {
    let mut lengths = (headers.iter()).filter(|it| it.name.eq_ignore_ascii_case("Content-Length"));
    let digits = lengths.next().map_or(&b"0"[..], |it| it.value);
    let length = str::from_utf8(digits).ok()?.parse().ok()?;
    lengths.all(|it| it.value == digits).then_some(length)
}

/// The request line and the headers.
pub struct RequestHead<'a> {
    /// Such as `GET`.
    pub method: &'a str,
    /// The target with its query, less any scheme and host.
    pub path: &'a str,
    /// 0 for HTTP/1.0, and 1 for HTTP/1.1.
    pub minor_version: u8,
    /// The size of the head in bytes. The body starts there.
    pub size: usize,
    headers: Vec<httparse::Header<'a>>,
}

impl<'a> RequestHead<'a> {
    /// Parses a head of at most `limit` bytes. Returns `None` while `bytes` holds only its start.
    pub fn parse(bytes: &'a [u8], limit: usize) -> Result<Option<Self>, Error> {
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(&bytes[..bytes.len().min(limit)]);
        let size = match status.map_err(Error::Syntax)? {
            httparse::Status::Complete(size) => size,
            httparse::Status::Partial if bytes.len() < limit => return Ok(None),
            httparse::Status::Partial => return Err(Error::HeadTooLarge(limit)),
        };
        let target = request.path.unwrap_or_default();
        Ok(Some(Self {
            method: request.method.unwrap_or_default(),
            path: target.strip_prefix("http://").map_or(target, |rest| {
                rest.find('/').map_or("/", |start| &rest[start..])
            }),
            minor_version: request.version.unwrap_or(1),
            size,
            headers: request.headers.to_vec(),
        }))
    }

    /// The values of the headers with this name, in any letter case.
    pub fn values(&self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        (self.headers.iter())
            .filter(move |header| header.name.eq_ignore_ascii_case(name))
            .map(|header| header.value)
    }

    /// The value of the first header with this name.
    pub fn header(&self, name: &str) -> Option<&'a [u8]> {
        self.values(name).next()
    }

    /// Whether the client will send more requests on this connection.
    pub fn keep_alive(&self) -> bool {
        !self.has_token("Connection", "close")
            && (self.minor_version > 0 || self.has_token("Connection", "keep-alive"))
    }

    /// Whether the client waits for [`CONTINUE`](crate::CONTINUE) before it sends the body.
    pub fn expects_continue(&self) -> bool {
        self.has_token("Expect", "100-continue")
    }

    /// Where the body ends. A chunked coding overrides a Content-Length (RFC 9112, section 6.3).
    pub fn body_length(&self) -> Result<BodyLength, Error> {
        let length = content_length(&self.headers).ok_or(Error::ContentLength)?;
        let mut codings =
            (self.values("Transfer-Encoding")).filter(|it| !it.eq_ignore_ascii_case(b"identity"));
        match (codings.next(), codings.next()) {
            (None, _) => Ok(BodyLength::Fixed(length)),
            (Some(only), None) if only.eq_ignore_ascii_case(b"chunked") => Ok(BodyLength::Chunked),
            _ => Err(Error::TransferEncoding),
        }
    }

    /// The length of the body, for a server that takes no chunks.
    pub fn content_length(&self) -> Result<usize, Error> {
        match self.body_length()? {
            BodyLength::Fixed(length) => Ok(length),
            BodyLength::Chunked => Err(Error::TransferEncoding),
        }
    }

    fn has_token(&self, name: &str, token: &str) -> bool {
        (self.values(name))
            .flat_map(|list| list.split(|&byte| byte == b','))
            .any(|item| item.trim_ascii().eq_ignore_ascii_case(token.as_bytes()))
    }
}

//! What callers say to the function server, and what guests and their init say to each other.

use std::io;

use jumpjack_init::function::{HEAD, Kind};
use jumpjack_init::http::Request;
use jumpjack_init::job::Job;
use jumpjack_init::wire::{Link, StreamId};
use jumpjack_serve::{SIGNED_REQUEST, is_admitted};

/// A request, up to where the server knows who has sent it.
pub fn signature(bytes: &[u8]) -> bool {
    is_admitted(bytes, 0).is_some()
}

pub fn signatures() -> Vec<Vec<u8>> {
    vec![SIGNED_REQUEST.into()]
}

/// A connection from a function's runtime to init.
pub fn runtime(mut bytes: &[u8]) -> bool {
    let requests = std::iter::from_fn(|| Request::read(&mut bytes, io::sink()).ok());
    requests.count() > 0
}

pub fn runtime_requests() -> Vec<Vec<u8>> {
    vec![
        b"GET /next HTTP/1.1\r\n\r\nPOST /response HTTP/1.1\r\nContent-Length: 2\r\n\r\n{}".into(),
        b"POST /response HTTP/1.1\r\nExpect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n\
          2\r\n{}\r\n0\r\nLambda-Runtime-Function-Error-Type: Late\r\n\r\n"
            .into(),
    ]
}

/// A connection from a guest to the launcher. The same bytes are also read as a job, and as the head
/// of a frame for the function server.
pub fn link(mut bytes: &[u8]) -> bool {
    if let Ok(job) = Job::decode(bytes) {
        assert_eq!(
            Job::decode(&job.encode()).map(|it| it.command),
            Ok(job.command)
        );
    }
    if let Some(&head) = bytes.first_chunk::<HEAD>()
        && let Some((kind, length)) = Kind::parse(head)
    {
        assert_eq!(kind.head(length), head);
    }
    let link = Link::new(io::sink());
    let _streams = (
        link.incoming(StreamId::STDOUT),
        link.outgoing(StreamId::STDIN),
    );
    std::iter::from_fn(|| link.receive(&mut bytes).ok()).count() > 0
}

pub fn links() -> Vec<Vec<u8>> {
    let frames: &[&[u8]] = &[
        b"\x05\0\0\0\0\0\0",           // Ready
        b"\x01\x01\0\0\0\x02\0hi",     // Output
        b"\x03\0\0\0\0\x04\0\0\0\0\0", // Credit for input
        b"\x02\x01\0\0\0\0\0",         // The end of the output
        b"\x07\0\0\0\0\x01\0\x03",     // The status
    ];
    let job = b"word\0sh\0variable\0A\0b\0drive\0/dev/vdb\0/a\0mtu\x009\0address\x001.2.3.4/8\0";
    vec![frames.concat(), job.into(), Kind::Response.head(6).into()]
}

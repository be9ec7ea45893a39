//! What callers say to the function server, and what guests and their init say to each other.

mod function;

use std::fmt::Debug;
use std::io;
use std::sync::{Arc, Mutex};

pub use function::{runtime, runtime_requests};
use jumpjack_error::Error;
use jumpjack_init::protocol::{
    Drive, Frame, Invocation, Link, Message, Network, Process, Report, Request, Setup,
    ShutdownReason, Status, StreamId, User, WINDOW,
};
use jumpjack_serve::{SIGNED_REQUEST, is_admitted};

/// A request, up to where the server knows who has sent it.
pub fn signature(bytes: &[u8]) -> bool {
    is_admitted(bytes, 0).is_some()
}

pub fn signatures() -> Vec<Vec<u8>> {
    vec![SIGNED_REQUEST.into()]
}

/// The connection between the host and init, as each of them reads it.
pub fn link(bytes: &[u8]) -> bool {
    receive_all::<Report>(bytes) | receive_all::<Request>(bytes)
}

/// Each message must come back from its own encoding, and no stream may hold more than its window.
fn receive_all<M: Message + PartialEq + Debug>(mut bytes: &[u8]) -> bool {
    let link = Link::new(Arc::new(Mutex::new(io::sink())));
    let ids = [
        StreamId::Stdin(1),
        StreamId::Stdout(1),
        StreamId::Connection(0),
        StreamId::Response(0),
    ];
    let mut streams = ids.map(|id| (link.incoming(id), link.outgoing(id)));
    let mut has_any = false;
    while let Ok((message, payload)) = link.receive::<M>(&mut bytes) {
        let again = frame(Frame::Message(&message), &payload);
        assert_eq!(link.receive(&mut &again[..]).ok(), Some((message, payload)));
        has_any = true;
    }
    assert!(
        streams
            .iter_mut()
            .all(|it| it.0.take_buffered().len() <= WINDOW)
    );
    has_any
}

fn frame<M: Message>(head: Frame<&M>, payload: &[u8]) -> Vec<u8> {
    [&head.encode(payload.len()), payload].concat()
}

/// One session of each side, with streams before its messages.
pub fn links() -> Vec<Vec<u8>> {
    let (is_error, microseconds) = (false, 900);
    let reports = [
        (Report::Ready, ""),
        (Report::Waiting, ""),
        (
            Report::Answered {
                is_error,
                microseconds,
            },
            "{}",
        ),
        (Report::NotStarted(2, Error::new("why").help("how")), ""),
        (Report::Ended(1, Status::Killed(9)), ""),
        (Report::Extended, ""),
        (Report::ExtensionFailed, "{}"),
        (Report::ShutDown, ""),
    ];
    let setup = Setup {
        drives: vec![Drive {
            device: "/dev/vdb".into(),
            is_read_only: true,
            mount_point: Some("/a".into()),
        }],
        network: Some(Network {
            address: "192.0.2.2/24".parse().ok(),
            ..Network::default()
        }),
        task: Some("/dev/vdc".into()),
        ..Setup::default()
    };
    let process = Process {
        command: vec!["sh".into()],
        environment: vec![("A".into(), "b".into())],
        user: User::Named("ada".into()),
        ..Process::default()
    };
    let invocation = Invocation {
        id: "id".into(),
        headers: "A: b\r\n".into(),
        timeout: std::time::Duration::from_secs(3),
        stream: Some(0),
        time: None,
    };
    let requests = [
        (Request::SetUp(setup), ""),
        (Request::Spawn(1, process), ""),
        (Request::Invoke(invocation), "{}"),
        (Request::Connect(0, 80), ""),
        (Request::Signal(1, 15), ""),
        (Request::ShutDown(ShutdownReason::Timeout), ""),
    ];
    vec![
        session(StreamId::Stdout(1), &reports),
        session(StreamId::Response(0), &reports),
        session(StreamId::Stdin(1), &requests),
    ]
}

fn session<M: Message>(stream: StreamId, messages: &[(M, &str)]) -> Vec<u8> {
    let streams = [
        (Frame::Data(stream), "hi"),
        (Frame::Credit(stream, 0), ""),
        (Frame::End(stream), ""),
        (Frame::Reset(StreamId::Connection(0)), ""),
    ];
    let messages = (messages.iter()).map(|(message, payload)| (Frame::Message(message), *payload));
    let frames = streams.into_iter().chain(messages);
    frames
        .flat_map(|(head, payload)| frame(head, payload.as_bytes()))
        .collect()
}

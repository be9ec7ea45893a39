use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use proptest::prelude::*;

use super::frame::Frame;
use super::*;

const ID: StreamId = StreamId::STDOUT;

/// A link that is being received from, and its messages.
fn serve(mut socket: UnixStream) -> (Link, Receiver<Message>) {
    let link = Link::new(socket.try_clone().unwrap());
    let (sender, messages) = mpsc::channel();
    let receiver = link.clone();
    thread::spawn(move || {
        while let Ok(message) = receiver.receive(&mut socket) {
            sender.send(message).unwrap();
        }
    });
    (link, messages)
}

fn linked() -> (Link, Link, Receiver<Message>) {
    let (near, far) = UnixStream::pair().unwrap();
    let (far, messages) = serve(far);
    (serve(near).0, far, messages)
}

fn encode(frames: &[Frame<'_>]) -> Vec<u8> {
    frames.iter().flat_map(Frame::encode).collect()
}

/// What a link with `ID` open in both directions makes of `bytes`.
fn receive(bytes: &[u8]) -> Result<Message, ErrorKind> {
    let link = Link::new(io::sink());
    let _streams = (link.incoming(ID), link.outgoing(ID));
    link.receive(&mut &*bytes).map_err(|error| error.kind())
}

#[test]
fn every_message_arrives_as_it_was_sent() {
    let size = WindowSize {
        rows: 300,
        columns: 1000,
    };
    for message in [
        Message::Ready,
        Message::Failed("why".into()),
        Message::Ended(Status::Exited(255)),
        Message::Ended(Status::Killed(9)),
        Message::Ended(Status::NotStarted(2)),
        Message::Pong,
        Message::Start(Streams {
            terminal: Some(size),
            merge_stderr: false,
        }),
        Message::Start(Streams {
            terminal: None,
            merge_stderr: true,
        }),
        Message::Signal(15),
        Message::Resize(size),
        Message::Connect(StreamId(70_000), 8080),
        Message::Ping,
    ] {
        assert_eq!(
            receive(&Frame::Message(message.clone()).encode()),
            Ok(message)
        );
    }
}

#[test]
fn a_long_failure_is_cut_to_one_frame() {
    let frame = Frame::Message(Message::Failed("x".repeat(1 << 20)));
    assert_eq!(
        receive(&frame.encode()),
        Ok(Message::Failed("x".repeat(MAX_PAYLOAD)))
    );
}

#[test]
fn a_stream_carries_many_windows_intact() {
    let (near, far, _) = linked();
    let sent: Vec<u8> = (0..=250).cycle().take(10 * WINDOW + 1).collect();
    let (mut incoming, mut received) = (far.incoming(ID), Vec::new());
    thread::scope(|scope| {
        scope.spawn(|| near.outgoing(ID).send_all(&sent[..]).unwrap());
        incoming.read_to_end(&mut received).unwrap();
    });
    assert!(received == sent);
}

#[test]
fn a_signal_passes_unread_input() {
    let (near, far, messages) = linked();
    let unread = far.incoming(ID);
    let mut outgoing = near.outgoing(ID);
    outgoing.write_all(&[0; WINDOW]).unwrap();
    let flood = thread::spawn(move || outgoing.send_all(io::repeat(0)));
    near.send(Message::Signal(2)).unwrap();
    assert_eq!(
        messages.recv_timeout(Duration::from_secs(60)),
        Ok(Message::Signal(2))
    );

    drop(unread);
    assert_eq!(
        flood.join().unwrap().unwrap_err().kind(),
        ErrorKind::BrokenPipe
    );
}

#[test]
fn a_cut_connection_is_not_mistaken_for_an_end_of_file() {
    let link = Link::new(io::sink());
    let (mut incoming, mut received) = (link.incoming(ID), Vec::new());
    link.receive(&mut &encode(&[Frame::Data(ID, b"part")])[..])
        .unwrap_err();
    let error = incoming.read_to_end(&mut received).unwrap_err();
    assert_eq!(
        (&received[..], error.kind()),
        (&b"part"[..], ErrorKind::ConnectionAborted)
    );
}

#[test]
fn breaking_the_rules_is_an_error() {
    let full = Frame::Data(ID, &[0; MAX_PAYLOAD]);
    let mut overrun = vec![full; WINDOW / MAX_PAYLOAD];
    overrun.push(Frame::Data(ID, b"x"));
    for (what, bytes) in [
        ("a window overrun", encode(&overrun)),
        (
            "data after the end",
            encode(&[Frame::End(ID), Frame::Data(ID, b"x")]),
        ),
        ("a second end", encode(&[Frame::End(ID), Frame::End(ID)])),
        ("unearned credit", encode(&[Frame::Credit(ID, u32::MAX)])),
        (
            "a long frame, before its payload",
            vec![1, 1, 0, 0, 0, 0xff, 0xff],
        ),
        ("an unknown kind", vec![99, 0, 0, 0, 0, 0, 0]),
        ("a status without a number", vec![7, 0, 0, 0, 0, 0, 0]),
        (
            "a signal that overflows 128 + N",
            vec![8, 0, 0, 0, 0, 1, 0, 128],
        ),
    ] {
        assert_eq!(receive(&bytes), Err(ErrorKind::InvalidData), "{what}");
    }
}

#[test]
fn data_for_a_stream_that_is_not_open_is_dropped() {
    let mut frames = vec![Frame::Data(StreamId(9), &[0; MAX_PAYLOAD]); 2 * WINDOW / MAX_PAYLOAD];
    frames.push(Frame::Message(Message::Pong));
    assert_eq!(receive(&encode(&frames)), Ok(Message::Pong));
}

proptest! {
    /// Well-formed headers, so that the bytes get past the first check.
    #[test]
    fn a_frame_is_refused_or_means_one_thing(
        kind in 0..20_u8,
        stream in 0..3_u8,
        payload in prop::collection::vec(0..128_u8, 0..7),
    ) {
        let length = u8::try_from(payload.len()).unwrap();
        let bytes = [&[kind, stream, 0, 0, 0, length, 0][..], &payload].concat();
        match Frame::read(&mut &bytes[..], &mut Vec::new()) {
            // Most messages have no use for the stream, and do not keep it.
            Ok(frame) => {
                let again = frame.encode();
                prop_assert_eq!((again[0], &again[5..]), (kind, &bytes[5..]));
            }
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidData),
        }
    }
}

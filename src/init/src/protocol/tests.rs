use std::ffi::OsString;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, Mutex};
use std::thread;

use jumpjack_error::Error;

use super::*;
use crate::function::MAX_RESPONSE;

const ID: StreamId = StreamId::Stdout(7);
const ANSWER: Report = Report::Answered {
    is_error: true,
    microseconds: 5,
};

fn link_to(writer: impl Write + Send + 'static) -> Link {
    Link::new(Arc::new(Mutex::new(writer)))
}

/// A link that is being received from, and its messages.
fn serve(mut socket: UnixStream) -> (Link, Receiver<Request>) {
    let link = link_to(socket.try_clone().unwrap());
    let ((sender, messages), receiver) = (mpsc::channel(), link.clone());
    thread::spawn(move || {
        while let Ok((message, _)) = receiver.receive(&mut socket) {
            sender.send(message).unwrap();
        }
    });
    (link, messages)
}

fn linked() -> (Link, Link, Receiver<Request>) {
    let (near, far) = UnixStream::pair().unwrap();
    let (far, messages) = serve(far);
    (serve(near).0, far, messages)
}

fn encode(frame: Frame<Report>, payload: &[u8]) -> Vec<u8> {
    [&frame.encode(payload.len()), payload].concat()
}

/// What a link with `ID` open in both directions makes of `bytes`.
fn receive<M: Message>(bytes: &[u8]) -> Result<(M, Vec<u8>), ErrorKind> {
    let link = link_to(io::sink());
    let _streams = (link.incoming(ID), link.outgoing(ID));
    link.receive(&mut &*bytes).map_err(|error| error.kind())
}

#[test]
fn words_that_are_not_text_and_errors_with_their_kinds_arrive_unchanged() {
    let odd = OsString::from_vec(b"\xff\n\"".into());
    let process = Process {
        command: vec!["".into(), odd.clone()],
        environment: vec![(odd.clone(), odd.clone())],
        folder: Some(odd),
        ..Process::default()
    };
    let request = Request::Spawn(70_000, process);
    let bytes = Frame::Message(&request).encode(0);
    assert_eq!(receive(&bytes), Ok((request, vec![])));

    let error = Error::from(io::Error::from(ErrorKind::NotFound)).help("look");
    for (report, payload) in [(Report::NotStarted(1, error), ""), (ANSWER, "{}")] {
        let bytes = encode(Frame::Message(report.clone()), payload.as_bytes());
        assert_eq!(receive(&bytes), Ok((report, payload.into())));
    }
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
    let (unread, mut outgoing) = (far.incoming(ID), near.outgoing(ID));
    outgoing.write_all(&[0; WINDOW]).unwrap();
    let flood = thread::spawn(move || outgoing.send_all(io::repeat(0)));
    near.send(Request::Signal(7, 2), &[]).unwrap();
    assert_eq!(messages.recv(), Ok(Request::Signal(7, 2)));

    drop(unread);
    let error = flood.join().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::BrokenPipe);
}

#[test]
fn a_lost_connection_is_not_mistaken_for_an_end_of_file() {
    let link = link_to(io::sink());
    let (mut incoming, mut received) = (link.incoming(ID), Vec::new());
    let bytes = encode(Frame::Data(ID), b"part");
    link.receive::<Report>(&mut &bytes[..]).unwrap_err();
    let error = incoming.read_to_end(&mut received).unwrap_err();
    assert_eq!(received, b"part");
    assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
}

/// The frames that are too long come without their content, so they are refused by their lengths.
#[test]
fn breaking_a_rule_or_a_limit_is_an_error() {
    let full = encode(Frame::Data(ID), &[0; MAX_DATA]).repeat(WINDOW / MAX_DATA);
    let (byte, end) = (encode(Frame::Data(ID), b"x"), encode(Frame::End(ID), b""));
    for (what, bytes) in [
        ("a window overrun", [&full[..], &byte].concat()),
        ("data after the end", [&end[..], &byte].concat()),
        ("a second end", end.repeat(2)),
        ("unearned credit", encode(Frame::Credit(ID, 1), b"")),
        ("long data", Frame::<()>::Data(ID).encode(MAX_DATA + 1)),
        (
            "a long answer",
            Frame::Message(ANSWER).encode(MAX_RESPONSE + 1),
        ),
        ("a stray payload", Frame::Message(Report::Pong).encode(1)),
        ("a long head", vec![1, 0, 16, 0, 0, 0, 0, 0]),
        ("an unknown kind", vec![1, 0, 0, 0, 0, 0, 0, 0, 99]),
        ("bytes after a head", vec![3, 0, 0, 0, 0, 0, 0, 0, 4, 0, 0]),
    ] {
        assert_eq!(
            receive::<Report>(&bytes),
            Err(ErrorKind::InvalidData),
            "{what}"
        );
    }
}

#[test]
fn data_for_a_stream_that_is_not_open_is_dropped() {
    let data = encode(Frame::Data(StreamId::Stdout(8)), &[0; MAX_DATA]);
    let pong = encode(Frame::Message(Report::Pong), b"");
    let bytes = [data.repeat(2 * WINDOW / MAX_DATA), pong].concat();
    assert_eq!(receive(&bytes), Ok((Report::Pong, vec![])));
}

//! The Runtime API, with whole and streamed responses.

use std::io::Read;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use jumpjack_error::Error;

use super::*;
use crate::function::{MAX_RESPONSE, MAX_STREAMED_RESPONSE};
use crate::protocol::WINDOW;

fn begin_chunks(runtime: &mut Client, id: &str) {
    runtime.write(&format!(
        "{} HTTP/1.1\r\nLambda-Runtime-Function-Response-Mode: streaming\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nfirst",
        post(id, "response")
    ));
}

fn rest_of(mut stream: Incoming) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn a_call_is_answered_once_and_its_output_comes_first() {
    let mut sandbox = Sandbox::new(&[]);
    let mut pipe = sandbox.pipe(Source::Function);
    assert_eq!(
        sandbox.client().request("GET /2018-06-01/ping", "").text,
        "pong"
    );
    assert_eq!(
        refusal(&sandbox.client().request("GET /other", "body")),
        "404 NotFound"
    );
    let mut runtime = sandbox.waiting_runtime();
    let event = sandbox.invoke(&mut runtime, "a", None);
    assert_eq!(
        (&*event.text, event.header("Lambda-Runtime-Aws-Request-Id")),
        ("[1]", Some("a"))
    );
    assert_eq!(runtime.request(NEXT, "").headers, event.headers);
    let late = runtime.request("POST /2018-06-01/runtime/init/error", "{}");
    assert_eq!(refusal(&late), "403 InvalidStateTransition");
    assert_eq!(
        refusal(&runtime.request(&post("b", "response"), "1")),
        "400 InvalidRequestID"
    );
    pipe.write_all(b"line\n").unwrap();
    assert_eq!(runtime.request(&post("a", "response"), "2").status, 202);
    assert_eq!(sandbox.answer(), (false, "2".into()));
    assert_eq!(sandbox.stdout.take_buffered(), b"line\n");
    assert_eq!(
        refusal(&runtime.request(&post("a", "error"), "3")),
        "400 InvalidRequestID"
    );
    sandbox.expect_silence();
}

#[test]
fn a_whole_response_has_a_limit_and_may_be_sent_again_if_it_broke_off() {
    let sandbox = Sandbox::new(&[]);
    let mut runtime = sandbox.waiting_runtime();
    sandbox.invoke(&mut runtime, "a", None);
    let mut first_try = sandbox.client();
    begin_chunks(&mut first_try, "a");
    first_try.write("\r\nno size\r\n");
    assert!(Response::read(&mut first_try.connection).is_err());
    let response = runtime.request(&post("a", "response"), &"x".repeat(MAX_RESPONSE + 1));
    assert_eq!(refusal(&response), "413 RequestEntityTooLarge");
    assert_eq!(
        json(&sandbox.answer().1)["errorType"],
        "Function.ResponseSizeTooLarge"
    );
}

#[test]
fn a_stream_flows_before_it_ends_and_the_next_event_waits_for_its_end() {
    let sandbox = Sandbox::new(&[]);
    let (mut runtime, mut stream) = (
        sandbox.waiting_runtime(),
        sandbox.host.incoming(StreamId::Response(7)),
    );
    sandbox.invoke(&mut runtime, "a", Some(7));
    begin_chunks(&mut runtime, "a");
    let mut first = [0; 5];
    stream.read_exact(&mut first).unwrap();
    assert_eq!(&first, b"first");
    let mut eager = sandbox.client();
    eager.send(NEXT, "");
    sandbox.expect_silence();
    runtime.write("\r\n4\r\nlast\r\n0\r\nLambda-Runtime-Function-Error-Type: \r\n\r\n");
    assert_eq!(sandbox.answer(), (false, String::new()));
    assert_eq!(rest_of(stream), "last");
    sandbox.expect(Report::Waiting);
}

#[test]
fn trailers_keep_the_message_and_the_stack_whether_or_not_the_caller_streams() {
    let whole = r#"{"errorMessage":"why","errorType":"Late","stackTrace":["here"]}"#;
    let cases = [
        (STANDARD.encode(whole), whole),
        (
            STANDARD.encode("a \"text\""),
            r#"{"errorMessage":"a \"text\"","errorType":"Late"}"#,
        ),
        (
            "?".into(),
            r#"{"errorMessage":"The response failed after it had begun","errorType":"Late"}"#,
        ),
    ];
    for ((trailer, expected), stream) in cases.iter().flat_map(|it| [(it, None), (it, Some(1))]) {
        let sandbox = Sandbox::new(&[]);
        let (mut runtime, mut body) = (
            sandbox.waiting_runtime(),
            sandbox.host.incoming(StreamId::Response(1)),
        );
        sandbox.invoke(&mut runtime, "a", stream);
        begin_chunks(&mut runtime, "a");
        runtime.write(&format!(
            "\r\n0\r\nLambda-Runtime-Function-Error-Type: Late\r\nLambda-Runtime-Function-Error-Body: {trailer}\r\n\r\n"
        ));
        assert_eq!(sandbox.answer(), (true, expected.to_string()));
        assert_eq!(body.take_buffered() == b"first", stream.is_some());
        assert_eq!(runtime.response().status, 202);
    }
}

#[test]
fn an_error_or_a_broken_connection_ends_the_stream() {
    let sandbox = Sandbox::new(&[]);
    let [first, second] = [1, 2].map(|it| sandbox.host.incoming(StreamId::Response(it)));
    let mut runtime = sandbox.waiting_runtime();
    sandbox.invoke(&mut runtime, "a", Some(1));
    runtime.request(&post("a", "error"), "{}");
    assert_eq!(
        (sandbox.answer(), &*rest_of(first)),
        ((true, "{}".into()), "")
    );
    let mut runtime = sandbox.waiting_runtime();
    sandbox.invoke(&mut runtime, "b", Some(2));
    begin_chunks(&mut runtime, "b");
    drop(runtime);
    assert_eq!(
        json(&sandbox.answer().1)["errorType"],
        "Runtime.TruncatedResponse"
    );
    assert_eq!(rest_of(second), "first");
}

#[test]
fn a_slow_caller_holds_the_runtime_back_and_one_that_has_gone_does_not() {
    let sandbox = Sandbox::new(&[]);
    let (mut runtime, mut stream) = (
        sandbox.waiting_runtime(),
        sandbox.host.incoming(StreamId::Response(1)),
    );
    sandbox.invoke(&mut runtime, "a", Some(1));
    let body = "x".repeat(2 * MAX_RESPONSE);
    let sending = thread::spawn(move || runtime.request(&post("a", "response"), &body));
    stream
        .read_exact(&mut vec![0; MAX_RESPONSE + WINDOW])
        .unwrap();
    sandbox.expect_silence();
    drop(stream);
    assert_eq!(sandbox.answer(), (false, String::new()));
    assert_eq!(sending.join().unwrap().status, 202);
}

#[test]
fn a_stream_has_a_limit_too() {
    let sandbox = Sandbox::new(&[]);
    let (mut runtime, stream) = (
        sandbox.waiting_runtime(),
        sandbox.host.incoming(StreamId::Response(1)),
    );
    sandbox.invoke(&mut runtime, "a", Some(1));
    // This caller goes before the first byte.
    drop(stream);
    let (route, length) = (post("a", "response"), MAX_STREAMED_RESPONSE + 1);
    runtime.write(&format!(
        "{route} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n"
    ));
    std::io::copy(
        &mut std::io::repeat(0).take(length),
        runtime.connection.get_mut(),
    )
    .unwrap();
    assert_eq!(runtime.response().status, 413);
    assert_eq!(
        json(&sandbox.answer().1)["errorType"],
        "Function.ResponseSizeTooLarge"
    );
}

#[test]
fn lost_writes_take_the_place_of_the_answer() {
    let sandbox = Sandbox::with_storage(&[], || Err(Error::new("lost")));
    let mut runtime = sandbox.waiting_runtime();
    sandbox.invoke(&mut runtime, "a", None);
    runtime.request(&post("a", "response"), "1");
    sandbox.expect(Report::Failed(Error::new("lost")));
    runtime.send(NEXT, "");
    sandbox.expect_silence();
}

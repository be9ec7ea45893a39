//! The rules that all three servers share.

use jumpjack_http::{BodyLength, Error, RequestHead};

#[test]
fn a_body_has_one_length_or_the_request_is_refused() {
    let (length, coding) = ("Content-Length", "Transfer-Encoding");
    for ([first, second], expected) in [
        ([("A", "1"), ("B", "2")], Ok(BodyLength::Fixed(0))),
        ([(length, "3"), (length, "3 ")], Ok(BodyLength::Fixed(3))),
        ([(length, "3"), (length, "4")], Err(Error::ContentLength)),
        (
            [(length, "3"), (coding, "identity")],
            Ok(BodyLength::Fixed(3)),
        ),
        (
            [(length, "3"), (coding, "Chunked")],
            Ok(BodyLength::Chunked),
        ),
        (
            [(coding, "chunked"), (coding, "gzip")],
            Err(Error::TransferEncoding),
        ),
    ] {
        let [first, second] = [first, second].map(|(name, value)| format!("{name}: {value}\r\n"));
        let text = format!("PUT / HTTP/1.1\r\n{first}{second}\r\n");
        let head = RequestHead::parse(text.as_bytes(), text.len()).unwrap();
        assert_eq!(head.unwrap().body_length(), expected, "{text}");
    }
}

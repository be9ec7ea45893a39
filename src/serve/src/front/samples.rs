//! Authentication on requests that are written as text, for the tests and the fuzzer.

use std::time::{Duration, SystemTime};

use hyper::Request;

use super::auth::check_head;
use crate::plan::Credentials;

/// botocore signed this with the key of [`is_admitted`].
pub const SIGNED_REQUEST: &str = "\
POST /2015-03-31/functions/1%3Afunction%3Aone/invocations?Qualifier=%24LATEST&A=b
Host: localhost:9001
X-Amz-Invocation-Type: Event
X-Amz-Date: 20260131T093000Z
Authorization: AWS4-HMAC-SHA256 Credential=caller/20260131/eu-west-1/lambda/aws4_request, \
SignedHeaders=host;x-amz-date;x-amz-invocation-type, \
Signature=e1cc796f46dd6745f6c9158224035f89dab4117dc1ff5d166d6e4934b74fc2b2

{}";

/// The time at which it did.
const SIGNED_AT: Duration = Duration::from_secs(1_769_851_800);

/// Whether a server takes `request` when its clock is `skew_s` ahead of the signer's. Nothing, if
/// the request is not HTTP.
pub fn is_admitted(request: &[u8], skew_s: i64) -> Option<bool> {
    let (head, body) = str::from_utf8(request).ok()?.split_once("\n\n")?;
    let mut lines = head.lines();
    let (method, uri) = lines.next()?.split_once(' ')?;
    let mut builder = Request::builder().method(method).uri(uri);
    for line in lines {
        let (name, value) = line.split_once(": ")?;
        builder = builder.header(name, value);
    }
    let (head, ()) = builder.body(()).ok()?.into_parts();
    let credentials = Credentials {
        keys: [("caller".into(), "a secret".into())].into(),
        tokens: vec!["a-token".into()],
        deployers: None,
    };
    let seconds = SIGNED_AT.as_secs().checked_add_signed(skew_s)?;
    let now = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
    let proof = check_head(&credentials, &head, now);
    Some(proof.and_then(|it| it.check_body(body.as_bytes())).is_ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(old: &str, new: &str) -> Option<bool> {
        assert!(SIGNED_REQUEST.contains(old), "{old}");
        is_admitted(SIGNED_REQUEST.replace(old, new).as_bytes(), 0)
    }

    #[test]
    fn a_signature_holds_for_a_quarter_of_an_hour_either_way() {
        let results =
            [-901, -900, 0, 900, 901].map(|it| is_admitted(SIGNED_REQUEST.as_bytes(), it));
        assert_eq!(results, [false, true, true, true, false].map(Some));
    }

    #[test]
    fn no_signed_part_can_change() {
        for (old, new) in [
            ("POST", "PUT"),
            ("%3Aone", "%3Atwo"),
            ("%24LATEST", "1"),
            ("localhost", "elsewhere"),
            ("Type: Event", "Type: DryRun"),
            ("T093000Z", "T093001Z"),
            ("eu-west-1", "eu-west-2"),
            ("=caller/", "=another/"),
            (";x-amz-invocation-type", ""),
            ("{}", "[]"),
            ("\n\n", "\nX-Amz-Invocation-Type: DryRun\n\n"),
        ] {
            assert_eq!(with(old, new), Some(false), "{old} to {new}");
        }
    }

    #[test]
    fn what_the_signature_leaves_open_can_change() {
        for (old, new) in [
            ("Qualifier=%24LATEST&A=b", "A=b&Qualifier=$LATEST"),
            ("X-Amz-Invocation-Type: ", "x-amz-invocation-type:    "),
            (", Signature", ",Signature"),
            ("\n\n", "\nUser-Agent: a proxy\n\n"),
        ] {
            assert_eq!(with(old, new), Some(true), "{old} to {new}");
        }
    }

    #[test]
    fn a_malformed_signature_is_refused() {
        for (old, new) in [
            ("Credential=", "Other="),
            ("SignedHeaders=host;", "SignedHeaders="),
            ("Signature=", "Other="),
            ("/lambda/", "/s3/"),
            ("/20260131/", "/20260130/"),
            ("/aws4_request", ""),
            ("X-Amz-Date", "Date"),
            ("T093000Z", "T0930"),
            ("T093000Z", "T993000Z"),
            ("SHA256 ", "SHA512 "),
        ] {
            assert_eq!(with(old, new), Some(false), "{old} to {new}");
        }
    }

    #[test]
    fn only_the_whole_token_will_do() {
        let bearing = |it| is_admitted(format!("GET /\nAuthorization: {it}\n\n").as_bytes(), 0);
        let results = ["bearer a-token", "Bearer a-toke", "Bearer ", "a-token"].map(bearing);
        assert_eq!(results, [true, false, false, false].map(Some));
    }
}

//! Who may call: AWS's Signature Version 4, which SDKs send, or a bearer token.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use hmac::{Hmac, KeyInit, Mac};
use hyper::header::HeaderValue;
use hyper::http::request::Parts;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use sha2::{Digest, Sha256};

use super::header;
use super::refusal::Refusal;
use crate::plan::Credentials;

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
const MAX_SKEW: Duration = Duration::from_secs(15 * 60);
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC
    .remove(b'-')
    .remove(b'_')
    .remove(b'.')
    .remove(b'~');

/// Who the caller claims to be.
pub struct Proof {
    /// Whether that may manage functions.
    pub is_deployer: bool,
    /// What is left to check once the body has come.
    signature: Option<Signature>,
}

struct Signature {
    key: Vec<u8>,
    /// The text that is signed, up to the request's digest, and the request, up to the body's.
    start: String,
    request: String,
    claimed: String,
}

/// `credential` is an access key id or a token.
fn is_deployer(credentials: &Credentials, credential: &str) -> bool {
    (credentials.deployers.as_ref()).is_none_or(|all| all.iter().any(|it| is_same(it, credential)))
}

fn invalid(message: &str) -> Refusal {
    Refusal::forbidden("InvalidSignatureException", message)
}

fn unknown() -> Refusal {
    Refusal::forbidden(
        "UnrecognizedClientException",
        "The access key or token is not one of this server's",
    )
}

fn mac(key: &[u8], text: &str) -> Hmac<Sha256> {
    Hmac::new_from_slice(key)
        .expect("any length will do")
        .chain_update(text)
}

/// It takes the same time wherever they differ.
fn is_same(one: &str, other: &str) -> bool {
    mac(&[], one)
        .verify(&mac(&[], other).finalize().into_bytes())
        .is_ok()
}

pub fn check_head(
    credentials: &Credentials,
    head: &Parts,
    now: SystemTime,
) -> Result<Proof, Refusal> {
    if credentials.is_empty() {
        // Any web page can have its visitor's browser post to a port of the loopback.
        return match header(head, "origin") {
            Some(_) => Err(Refusal::forbidden(
                "AccessDeniedException",
                "Browsers are served only where authentication is configured",
            )),
            None => Ok(Proof {
                is_deployer: false,
                signature: None,
            }),
        };
    }
    match header(head, "authorization").and_then(|it| it.split_once(' ')) {
        Some((ALGORITHM, fields)) => signature(credentials, head, fields, now),
        Some((scheme, token)) if scheme.eq_ignore_ascii_case("bearer") => {
            let is_known = credentials
                .tokens
                .iter()
                .any(|known| is_same(known, token.trim()));
            let proof = Proof {
                is_deployer: is_deployer(credentials, token.trim()),
                signature: None,
            };
            is_known.then_some(proof).ok_or_else(unknown)
        }
        _ => Err(Refusal::forbidden(
            "MissingAuthenticationTokenException",
            "Sign the request with Signature Version 4, or give a bearer token",
        )),
    }
}

fn signature(
    credentials: &Credentials,
    head: &Parts,
    fields: &str,
    now: SystemTime,
) -> Result<Proof, Refusal> {
    let incomplete = || {
        invalid("A signature needs Credential, SignedHeaders with host, Signature and X-Amz-Date")
    };
    let field = |name: &str| {
        fields
            .split(',')
            .find_map(|it| it.trim().strip_prefix(name))
            .ok_or_else(incomplete)
    };
    let (id, scope) = field("Credential=")?
        .split_once('/')
        .ok_or_else(incomplete)?;
    let (signed, time) = (
        field("SignedHeaders=")?,
        header(head, "x-amz-date").ok_or_else(incomplete)?,
    );
    let secret = credentials.keys.get(id).ok_or_else(unknown)?;
    if !signed.split(';').any(|name| name == "host") {
        return Err(incomplete());
    }
    if !matches!(scope.split('/').collect::<Vec<_>>()[..], [day, _region, "lambda", "aws4_request"] if time.get(..8) == Some(day))
    {
        return Err(invalid(
            "The credential's scope must be DAY/REGION/lambda/aws4_request",
        ));
    }
    let skew = parse_time(time)
        .ok_or_else(incomplete)?
        .duration_since(now)
        .unwrap_or_else(|past| past.duration());
    if skew > MAX_SKEW {
        return Err(invalid(
            "Signature expired: its time is more than 15 minutes from the server's",
        ));
    }
    let derive = |key: Vec<u8>, part| mac(&key, part).finalize().into_bytes().to_vec();
    let signature = Some(Signature {
        key: scope
            .split('/')
            .fold(format!("AWS4{secret}").into_bytes(), derive),
        start: format!("{ALGORITHM}\n{time}\n{scope}\n"),
        request: canonical(head, signed),
        claimed: field("Signature=")?.into(),
    });
    let is_deployer = is_deployer(credentials, id);
    Ok(Proof {
        is_deployer,
        signature,
    })
}

/// From `20260131T093000Z`.
fn parse_time(text: &str) -> Option<SystemTime> {
    let [year, month, day_and_hour, minute, rest] =
        [0..4, 4..6, 6..11, 11..13, 13..16].map(|part| text.get(part));
    humantime::parse_rfc3339(&format!(
        "{}-{}-{}:{}:{}",
        year?, month?, day_and_hour?, minute?, rest?
    ))
    .ok()
}

/// The canonical request, up to the digest of its body.
fn canonical(head: &Parts, signed: &str) -> String {
    // The path is encoded a second time, and the query only once.
    let path: Vec<_> = head.uri.path().split('/').map(encode).collect();
    let query = canonical_query(head.uri.query().unwrap_or_default());
    // Each name counts once, however often it is listed.
    let names: BTreeSet<_> = signed.split(';').collect();
    let headers: String = names.iter().map(|it| canonical_header(head, it)).collect();
    let (method, path) = (&head.method, path.join("/"));
    format!("{method}\n{path}\n{query}\n{headers}\n{signed}\n")
}

fn encode(text: impl AsRef<[u8]>) -> String {
    percent_encode(text.as_ref(), RESERVED).to_string()
}

fn canonical_query(query: &str) -> String {
    let encode_again = |text| encode(percent_decode_str(text).collect::<Vec<_>>());
    let pairs = query.split('&').filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| <[_; 2]>::from(pair.split_once('=').unwrap_or((pair, ""))));
    let mut pairs: Vec<_> = pairs.map(|pair| pair.map(encode_again)).collect();
    pairs.sort();
    let pairs: Vec<_> = pairs.iter().map(|pair| pair.join("=")).collect();
    pairs.join("&")
}

fn canonical_header(head: &Parts, name: &str) -> String {
    let trimmed = |value: &HeaderValue| {
        let text = String::from_utf8_lossy(value.as_bytes());
        text.split_ascii_whitespace().collect::<Vec<_>>().join(" ")
    };
    let values: Vec<_> = head.headers.get_all(name).iter().map(trimmed).collect();
    format!("{name}:{}\n", values.join(","))
}

impl Proof {
    pub fn check_body(self, body: &[u8]) -> Result<(), Refusal> {
        let Some(Signature {
            key,
            start,
            request,
            claimed,
        }) = self.signature
        else {
            return Ok(());
        };
        let text =
            start + &hex::encode(Sha256::digest(request + &hex::encode(Sha256::digest(body))));
        let is_right = is_same(
            &hex::encode(mac(&key, &text).finalize().into_bytes()),
            &claimed,
        );
        is_right
            .then_some(())
            .ok_or_else(|| invalid("The signature does not match; check the secret access key"))
    }
}

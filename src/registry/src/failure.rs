//! The client's errors, in our words.
//!
//! They repeat no URL and no text of the registry's, since either may hold a token.

use std::error::Error as StdError;
use std::io;

use jumpjack_error::{Error, ErrorKind};
use oci_client::errors::{DigestError, OciDistributionError as Failure, OciErrorCode as Code};

use crate::certificates::DOCKER_FOLDER;
use crate::credentials::Credentials;
use crate::route::MET_DEAD_END;

pub const TRY_AGAIN: &str = "try again: a download continues where it stopped";
pub const IS_IT_A_REGISTRY: &str = "check the registry's host and port";
pub const PUSH_IT_AGAIN: &str = "try again, and if that fails too, push the image again";

type Cause<'a> = &'a (dyn StdError + 'static);

pub fn explain(failure: &Failure, registry: &str, credentials: &Credentials) -> Error {
    let says = |kind, what: &str, help| {
        let error = Error::new(format!("{registry} {what}"));
        error.with_kind(kind).help(help)
    };
    let status = match failure {
        Failure::RequestError(error) if error.is_timeout() => return stalled(registry),
        Failure::RequestError(error) => return of_connection(error, registry),
        Failure::DigestError(DigestError::VerificationError { .. }) => {
            let what = "sent a manifest that does not match its digest";
            return says(ErrorKind::Invalid, what, PUSH_IT_AGAIN);
        }
        Failure::UnauthorizedError { .. } | Failure::AuthenticationFailure(_) => 401,
        Failure::ServerError { code, .. } => *code,
        // The client drops the status of an answer that has a code.
        Failure::RegistryError { envelope, .. } => match envelope.errors.first().map(|it| &it.code)
        {
            Some(Code::Denied | Code::Unauthorized) => 403,
            Some(
                Code::ManifestUnknown | Code::NameUnknown | Code::BlobUnknown | Code::NotFound,
            ) => 404,
            Some(Code::Toomanyrequests) => 429,
            Some(code) => {
                let what = format!("refuses the request with the code {code:?}");
                return says(ErrorKind::Invalid, &what, "check the image's name");
            }
            None => 400,
        },
        _ => return malformed(registry),
    };
    let answers = format!("answers with HTTP status {status}");
    match status {
        401 | 403 => (credentials.refusal(registry)).with_kind(ErrorKind::PermissionDenied),
        404 => says(
            ErrorKind::NotFound,
            "does not have it",
            "check the image's name and tag, or push it again",
        ),
        429 => says(
            ErrorKind::Busy,
            "has had too many requests",
            "wait, or get a higher limit with `docker login`",
        ),
        500.. => says(ErrorKind::Unavailable, &answers, TRY_AGAIN),
        _ => says(ErrorKind::Invalid, &answers, IS_IT_A_REGISTRY),
    }
}

pub fn malformed(registry: &str) -> Error {
    Error::new(format!("{registry} does not answer as a registry should"))
        .with_kind(ErrorKind::Invalid)
        .help(IS_IT_A_REGISTRY)
}

pub fn stalled(registry: &str) -> Error {
    Error::new(format!("{registry} has stopped answering"))
        .with_kind(ErrorKind::TimedOut)
        .help(TRY_AGAIN)
}

fn of_connection(error: Cause, registry: &str) -> Error {
    let cause = root_cause(error);
    let (why, help) = match cause.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(_)) => (
            cause.to_string(),
            format!(
                "it needs a certificate for its name that an authority has signed; put a private authority's in {DOCKER_FOLDER}/{registry}/ca.crt, or name it in SSL_CERT_FILE"
            ),
        ),
        Some(rustls::Error::InvalidMessage(_)) => (
            "it does not speak TLS".into(),
            "give it a certificate, or reach it through a tunnel on localhost".into(),
        ),
        _ if cause.to_string() == MET_DEAD_END => (
            "it leads to a URL with plain HTTP, or the proxy is a SOCKS proxy".into(),
            "make it use HTTPS for tokens and redirects, and name only an HTTP proxy in HTTPS_PROXY".into(),
        ),
        _ => (
            cause.to_string(),
            "check its host and port, the network and HTTPS_PROXY, and try again".into(),
        ),
    };
    Error::new(format!("cannot talk to {registry}: {why}"))
        .with_kind(ErrorKind::Unavailable)
        .help(help)
}

/// Whether the server answered the start of a TLS handshake with something else.
pub fn is_lack_of_tls(failure: &Failure) -> bool {
    let Failure::RequestError(error) = failure else {
        return false;
    };
    let cause = root_cause(error).downcast_ref();
    matches!(cause, Some(rustls::Error::InvalidMessage(_)))
}

pub fn root_cause(error: Cause) -> Cause {
    // The `source` of an I/O error skips the error that it wraps.
    let wrapped = error.downcast_ref().and_then(io::Error::get_ref);
    (wrapped.map(|it| it as Cause).or_else(|| error.source())).map_or(error, root_cause)
}

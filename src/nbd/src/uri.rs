//! NBD's URIs, such as `nbd+unix:///EXPORT?socket=PATH`.

use std::ffi::OsString;
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use jumpjack_error::{Error, ErrorKind, Result};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

const SCHEMES: [&str; 6] = [
    "nbd+unix",
    "nbd",
    "nbds",
    "nbds+unix",
    "nbd+vsock",
    "nbd+ssh",
];
/// The protocol's limit on strings.
const MAX_NAME_SIZE: usize = 4096;

/// An export on a Unix socket.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Uri {
    /// Empty for the server's default export.
    pub export: String,
    /// Where the server listens.
    pub socket: PathBuf,
}

impl Uri {
    /// Gives nothing for text that has none of NBD's schemes, such as a path.
    pub fn parse(text: &str) -> Option<Result<Self>> {
        let (scheme, rest) = text.split_once(':')?;
        let scheme = SCHEMES
            .into_iter()
            .find(|it| it.eq_ignore_ascii_case(scheme))?;
        // QEMU's older form has no slashes, and neither has a file that is named so.
        let rest = rest.strip_prefix("//")?;
        let parsed = match scheme {
            "nbd+unix" => {
                Self::after_scheme(rest).map_err(|it| Error::new(it).with_kind(ErrorKind::Invalid))
            }
            _ => Err(Error::new("only NBD on a Unix socket is supported")
                .with_kind(ErrorKind::Unsupported)),
        };
        Some(parsed.map_err(|error| error.help("write it as nbd+unix:///EXPORT?socket=PATH")))
    }

    fn after_scheme(rest: &str) -> Result<Self, &'static str> {
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let export = (path.strip_prefix('/').or(path.is_empty().then_some("")))
            .ok_or("the URI names a host")?;
        let export = (percent_decode_str(export).decode_utf8().ok())
            .filter(|name| name.len() <= MAX_NAME_SIZE && !name.contains('\0'))
            .ok_or("the export's name is not UTF-8 text of at most 4096 bytes")?;
        let socket = (query.strip_prefix("socket=").filter(|it| !it.is_empty()))
            .ok_or("the URI names no socket")?;
        if socket.contains('&') {
            return Err("the URI has another parameter than socket");
        }
        Ok(Self {
            export: export.into(),
            socket: OsString::from_vec(percent_decode_str(socket).collect()).into(),
        })
    }
}

/// As [`Uri::parse`] reads it.
impl fmt::Display for Uri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-');
        let [export, socket] = [self.export.as_bytes(), self.socket.as_os_str().as_bytes()]
            .map(|it| percent_encode(it, ESCAPED));
        write!(formatter, "nbd+unix:///{export}?socket={socket}")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_gives_its_export_and_its_socket() {
        for (text, export, socket) in [
            ("nbd+unix:///?socket=/run/a", "", "/run/a"),
            ("nbd+unix://?socket=a", "", "a"),
            ("NBD+unix:///my%20disk?socket=a%26b+c", "my disk", "a&b+c"),
            ("nbd+unix:////disk?socket=a", "/disk", "a"),
        ] {
            let (export, socket) = (export.into(), socket.into());
            let uri = Uri { export, socket };
            assert_eq!(Uri::parse(&uri.to_string()), Some(Ok(uri.clone())));
            assert_eq!(Uri::parse(text), Some(Ok(uri)));
        }
    }

    #[test]
    fn a_path_is_no_uri_and_a_wrong_uri_is_no_path() {
        for path in ["disk", "nbd", "nbd:1.img", "./nbd://a", "/dev/nbd0"] {
            assert_eq!(Uri::parse(path), None);
        }
        for text in [
            "nbd://host/disk",
            "nbd+unix:///disk",
            "nbd+unix://disk?socket=a",
            "nbd+unix:///%ff?socket=a",
            "nbd+unix:///?socket=a&tls=1",
        ] {
            assert!(Uri::parse(text).unwrap().is_err(), "{text}");
        }
    }
}

//! The kinds by which programs tell errors apart.

use std::io;

use serde::{Deserialize, Serialize};

/// What sort of thing went wrong. Its names in JSON are part of the monitor's interface.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    /// A flag, a setting or the contents of a file are wrong.
    Invalid,
    /// A file or a program does not exist.
    NotFound,
    /// A permission is missing.
    PermissionDenied,
    /// The host or this release cannot do what was asked.
    Unsupported,
    /// Another process has the file, the socket or the device.
    Busy,
    /// The host or the guest has run out of memory or of room on a disk.
    Exhausted,
    /// Something did not answer before its deadline.
    TimedOut,
    /// A server or a process that was needed is gone.
    Unavailable,
    /// The guest's kernel crashed or broke a rule.
    Guest,
    /// A fatal signal or a panic ended the process.
    Signal,
    /// Anything else, and any kind that a later release adds.
    #[default]
    #[serde(other)]
    Other,
}

impl From<io::ErrorKind> for ErrorKind {
    fn from(kind: io::ErrorKind) -> Self {
        use io::ErrorKind as Io;
        match kind {
            Io::InvalidData | Io::IsADirectory | Io::NotADirectory => Self::Invalid,
            Io::NotFound => Self::NotFound,
            Io::PermissionDenied | Io::ReadOnlyFilesystem => Self::PermissionDenied,
            Io::Unsupported => Self::Unsupported,
            Io::AddrInUse | Io::ResourceBusy => Self::Busy,
            Io::OutOfMemory | Io::StorageFull | Io::QuotaExceeded => Self::Exhausted,
            Io::TimedOut => Self::TimedOut,
            Io::BrokenPipe | Io::ConnectionRefused | Io::ConnectionReset => Self::Unavailable,
            _ => Self::Other,
        }
    }
}

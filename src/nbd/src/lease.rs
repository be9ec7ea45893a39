//! Leases: our extension, by which a client knows that nobody else has written to an export.
//!
//! A client asks for one with an information type of its own in `NBD_OPT_GO`, which other servers ignore.

use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Random, and never all zeros.
pub type Token = [u8; 16];

/// What a server says of its export as it grants a connection. It fails that connection's requests
/// once another has written.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Lease {
    /// Names this lease.
    pub id: Token,
    /// Names the export's contents, all of which are flushed.
    pub version: Token,
    /// The lease under which they were last written, or zeros.
    pub writer: Token,
}

impl Lease {
    /// Whether contents with that `version` and `writer` differ from those at the grant only by writes
    /// under this lease.
    pub fn covers(&self, version: &Token, writer: &Token) -> bool {
        self.version == *version || self.id == *writer
    }
}

//! A drive whose storage is an NBD server on a Unix socket.

mod connection;
mod engine;
#[cfg(feature = "fuzzing")]
pub(super) mod fuzzing;
#[cfg(test)]
mod tests;

use std::sync::{Arc, Mutex};

use connection::Connection;
use engine::NbdEngine;
use jumpjack_error::{Error, ErrorKind, Result};
use jumpjack_nbd::{Export, Uri};

use super::storage::{Place, Storage};
use crate::lock;

pub(super) fn open(uri: Uri, read_only: bool) -> Result<Storage> {
    let (connection, export, lease) = Connection::open(&uri)?;
    if export.has(Export::READ_ONLY) && !read_only {
        return Err(Error::new("the export is read-only")
            .with_kind(ErrorKind::PermissionDenied)
            .help("serve it for writing, or set is_read_only"));
    }
    // The engine goes on with this connection, since a server may end when its first client leaves.
    let first = Mutex::new(Some(connection));
    let lease = lease.map(|it| Arc::new(Mutex::new(it)));
    Ok(Storage {
        size: export.size(),
        is_read_only: read_only,
        can_discard: export.has(Export::SEND_TRIM) && !read_only,
        place: Place::Socket(uri.socket.clone()),
        lease: lease.clone(),
        new_engine: Arc::new(move || {
            let engine = NbdEngine::new(uri.clone(), export, lock(&first).take());
            Box::new(engine.under(lease.clone()))
        }),
    })
}

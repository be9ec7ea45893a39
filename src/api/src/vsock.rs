//! `vsock`.

use std::path::PathBuf;

use jumpjack_error::{Context, Result};
use jumpjack_machine::Vsock;
use serde::Deserialize;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a vsock object")]
pub(crate) struct VsockBody {
    guest_cid: u32,
    uds_path: PathBuf,
    /// Older clients send it; it has never meant anything.
    #[serde(rename = "vsock_id")]
    _id: Option<String>,
}

impl VsockBody {
    pub fn check(self) -> Result<Vsock> {
        Vsock::new(self.guest_cid, self.uds_path).context(|| "guest_cid")
    }
}

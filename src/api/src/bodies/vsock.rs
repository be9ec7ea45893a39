//! `vsock`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Body;

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a vsock object")]
pub struct VsockBody {
    pub guest_cid: u32,
    pub uds_path: PathBuf,
    /// Older clients send it; it has never meant anything.
    #[serde(skip_serializing)]
    pub vsock_id: Option<String>,
}

impl Body for VsockBody {
    fn is_deprecated(&self) -> bool {
        self.vsock_id.is_some()
    }
}

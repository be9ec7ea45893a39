//! An entry of `shared-folders`.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::Body;

#[derive(Default, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a shared folder object")]
pub struct SharedFolderBody {
    pub id: String,
    pub socket: PathBuf,
}

impl Body for SharedFolderBody {}

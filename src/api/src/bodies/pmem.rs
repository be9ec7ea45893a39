//! An entry of `pmem`.

use std::path::PathBuf;

use jumpjack_error::Result;
use jumpjack_machine::{Pmem, PmemFile};
use serde::{Deserialize, Serialize};

use super::{Body, LimiterBody};

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a pmem object")]
pub struct PmemBody {
    pub id: String,
    pub path_on_host: PathBuf,
    #[serde(default)]
    pub root_device: bool,
    #[serde(default)]
    pub read_only: bool,
    pub rate_limiter: Option<LimiterBody>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shared: Option<bool>,
}

impl Body for PmemBody {}

impl PmemBody {
    pub(crate) fn open(&self) -> Result<Pmem> {
        let mut pmem = Pmem::new(
            &self.id,
            PmemFile::open(&self.path_on_host, self.read_only)?,
        );
        (pmem.is_root, pmem.is_shared) = (self.root_device, self.shared == Some(true));
        pmem.limit = LimiterBody::limit(self.rate_limiter);
        Ok(pmem)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a pmem object")]
pub(crate) struct PmemPatch {
    pub id: String,
    pub rate_limiter: Option<LimiterBody>,
}

impl Body for PmemPatch {}

//! The answer to `GET /randomization`.

use jumpjack_machine::EntropyBits;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct RandomizationBody {
    pub mode: String,
    pub applied_by: String,
    pub entropy_bits: Option<EntropyBits>,
    pub load_time_us: u64,
    pub fingerprint: Option<String>,
    pub from_snapshot: bool,
    pub shared_with_clones: bool,
}

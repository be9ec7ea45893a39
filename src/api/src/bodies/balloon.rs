//! `balloon`.

use jumpjack_error::Result;
use jumpjack_machine::Balloon;
use serde::{Deserialize, Serialize};

use super::Body;
use crate::refuse_if;

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a balloon object")]
pub struct BalloonBody {
    pub amount_mib: u32,
    pub deflate_on_oom: bool,
    #[serde(default)]
    pub stats_polling_interval_s: u16,
    #[serde(default)]
    pub free_page_hinting: bool,
    #[serde(default)]
    pub free_page_reporting: bool,
}

impl Body for BalloonBody {}

impl BalloonBody {
    pub(crate) fn device(&self) -> Result<Balloon> {
        refuse_if(self.free_page_hinting, "the balloon's free_page_hinting")?;
        let mut device = Balloon::default();
        (device.target_mib, device.deflate_on_oom) = (self.amount_mib, self.deflate_on_oom);
        device.statistics_interval_s = self.stats_polling_interval_s;
        device.free_page_reporting = self.free_page_reporting;
        Ok(device)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with amount_mib")]
pub(crate) struct BalloonPatch {
    pub amount_mib: u32,
}

impl Body for BalloonPatch {}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "an object with stats_polling_interval_s"
)]
pub(crate) struct StatisticsPatch {
    pub stats_polling_interval_s: u16,
}

impl Body for StatisticsPatch {}

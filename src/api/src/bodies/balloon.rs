//! `balloon`.

use jumpjack_machine::Balloon;
use serde::{Deserialize, Serialize};

use super::Body;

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
    pub(crate) fn device(&self) -> Balloon {
        let mut device = Balloon::default();
        (device.target_mib, device.deflate_on_oom) = (self.amount_mib, self.deflate_on_oom);
        device.statistics_interval_s = self.stats_polling_interval_s;
        device.free_page_reporting = self.free_page_reporting;
        device.free_page_hinting = self.free_page_hinting;
        device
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

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object with acknowledge_on_stop")]
pub(crate) struct HintingStart {
    pub acknowledge_on_stop: Option<bool>,
}

impl Body for HintingStart {}

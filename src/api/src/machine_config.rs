//! `machine-config`.

use jumpjack_error::{Context, Result};
use jumpjack_machine::{MachineConfig, MemoryMap, Topology};
use serde::Deserialize;

use crate::refuse_if;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a machine-config object")]
pub(crate) struct MachineConfigBody {
    vcpu_count: u64,
    mem_size_mib: u64,
    #[serde(alias = "ht_enabled")]
    smt: Option<bool>,
    track_dirty_pages: Option<bool>,
    huge_pages: Option<String>,
    cpu_template: Option<String>,
}

impl MachineConfigBody {
    pub fn apply(self, config: &mut MachineConfig) -> Result<()> {
        refuse_if(
            self.track_dirty_pages == Some(true),
            "\"track_dirty_pages\": true",
        )?;
        for (field, value) in [
            ("huge_pages", self.huge_pages),
            ("cpu_template", self.cpu_template),
        ] {
            value.map_or(Ok(()), |value| {
                refuse_if(value != "None", &format!("\"{field}\": \"{value}\""))
            })?;
        }
        config.topology =
            Topology::new(self.vcpu_count, self.smt.unwrap_or(false)).context(|| "vcpu_count")?;
        config.memory = MemoryMap::new(self.mem_size_mib).context(|| "mem_size_mib")?;
        Ok(())
    }
}

//! `machine-config`.

use jumpjack_error::{Context, Error, Result};
use jumpjack_machine::{
    Balloon, CpuTemplate, HugePages, MachineConfig, MemoryMap, StaticTemplate, Topology,
};
use serde::{Deserialize, Serialize};

use super::Body;
use crate::either_name;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum HugePagesName {
    None,
    Transparent,
    #[serde(rename = "2M")]
    Reserved,
}

#[derive(Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum CpuTemplateName {
    #[default]
    None,
    C3,
    T2,
    T2S,
    T2CL,
    T2A,
}

impl CpuTemplateName {
    fn is_none(&self) -> bool {
        *self == Self::None
    }

    fn template(self) -> CpuTemplate {
        match self {
            Self::None => CpuTemplate::default(),
            Self::C3 => StaticTemplate::C3.into(),
            Self::T2 => StaticTemplate::T2.into(),
            Self::T2S => StaticTemplate::T2S.into(),
            Self::T2CL => StaticTemplate::T2CL.into(),
            Self::T2A => StaticTemplate::T2A.into(),
        }
    }
}

/// The settings in force.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct MachineSettings {
    pub vcpu_count: u64,
    pub mem_size_mib: u64,
    pub smt: bool,
    pub track_dirty_pages: bool,
    pub huge_pages: HugePagesName,
    /// Only for showing: a restored guest has its template in the state of its vCPUs.
    #[serde(default, skip_serializing_if = "CpuTemplateName::is_none")]
    pub cpu_template: CpuTemplateName,
}

impl Default for MachineSettings {
    fn default() -> Self {
        Self {
            vcpu_count: 1,
            mem_size_mib: MachineConfig::default().memory.mib(),
            smt: false,
            track_dirty_pages: false,
            huge_pages: HugePagesName::None,
            cpu_template: CpuTemplateName::None,
        }
    }
}

impl MachineSettings {
    /// Changes `config` only if all of them are good.
    pub(crate) fn apply(self, config: &mut MachineConfig) -> Result<()> {
        let topology = Topology::new(self.vcpu_count, self.smt).context(|| "vcpu_count")?;
        let memory = MemoryMap::new(self.mem_size_mib).context(|| "mem_size_mib")?;
        let huge_pages = match self.huge_pages {
            HugePagesName::None => HugePages::ForLoading,
            HugePagesName::Transparent => HugePages::Transparent,
            HugePagesName::Reserved => HugePages::Reserved,
        };
        huge_pages.check(memory).context(|| "mem_size_mib")?;
        Balloon::check(
            config.balloon.map_or(0, |balloon| balloon.target_mib),
            memory,
            huge_pages,
        )?;
        (config.topology, config.memory, config.huge_pages) = (topology, memory, huge_pages);
        config.track_dirty_pages = self.track_dirty_pages;
        Ok(())
    }
}

/// Of a PUT or a PATCH.
#[derive(Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a machine-config object")]
pub(crate) struct MachineConfigBody {
    vcpu_count: Option<u64>,
    mem_size_mib: Option<u64>,
    smt: Option<bool>,
    track_dirty_pages: Option<bool>,
    huge_pages: Option<HugePagesName>,
    cpu_template: Option<CpuTemplateName>,
    ht_enabled: Option<bool>,
}

impl Body for MachineConfigBody {
    fn is_deprecated(&self) -> bool {
        self.cpu_template.is_some() || self.ht_enabled.is_some()
    }
}

impl MachineConfigBody {
    /// What replaces the template in force, even one from `cpu-config`.
    pub(crate) fn template(&self) -> Option<CpuTemplate> {
        self.cpu_template.map(CpuTemplateName::template)
    }

    /// What a PUT makes of `current`. Of the fields that it leaves out, only the template stays.
    pub(crate) fn whole(&self, current: MachineSettings) -> Result<MachineSettings> {
        for (field, value) in [
            ("vcpu_count", self.vcpu_count),
            ("mem_size_mib", self.mem_size_mib),
        ] {
            if value.is_none() {
                return Err(
                    Error::new(format!("missing field `{field}` in machine-config"))
                        .help("give both vcpu_count and mem_size_mib"),
                );
            }
        }
        self.over(MachineSettings {
            cpu_template: current.cpu_template,
            ..MachineSettings::default()
        })
    }

    /// What a PATCH makes of `current`.
    pub(crate) fn over(&self, current: MachineSettings) -> Result<MachineSettings> {
        if *self == Self::default() {
            return Err(
                Error::new("the machine-config object is empty").help("give the fields to change")
            );
        }
        Ok(MachineSettings {
            vcpu_count: self.vcpu_count.unwrap_or(current.vcpu_count),
            mem_size_mib: self.mem_size_mib.unwrap_or(current.mem_size_mib),
            smt: either_name(("smt", self.smt), ("ht_enabled", self.ht_enabled))?
                .unwrap_or(current.smt),
            track_dirty_pages: self.track_dirty_pages.unwrap_or(current.track_dirty_pages),
            huge_pages: self.huge_pages.unwrap_or(current.huge_pages),
            cpu_template: self.cpu_template.unwrap_or(current.cpu_template),
        })
    }
}

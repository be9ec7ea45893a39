//! `mmds-config`.

use std::net::Ipv4Addr;

use jumpjack_error::{Context, Result};
use jumpjack_mmds::{Settings, Version};
use serde::{Deserialize, Serialize};

use super::Body;

#[derive(Default, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum VersionName {
    #[default]
    V1,
    V2,
}

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an mmds-config object")]
pub struct MmdsConfigBody {
    pub version: VersionName,
    /// Old clients leave it out, having marked the interfaces themselves.
    pub network_interfaces: Option<Vec<String>>,
    pub ipv4_address: Option<Ipv4Addr>,
    pub imds_compat: bool,
}

impl Body for MmdsConfigBody {
    fn is_deprecated(&self) -> bool {
        self.version == VersionName::V1
    }
}

impl MmdsConfigBody {
    /// Fills in the address, too.
    pub(crate) fn settings(&mut self) -> Result<Settings> {
        let version = match self.version {
            VersionName::V1 => Version::V1,
            VersionName::V2 => Version::V2,
        };
        let settings = Settings::new(version, self.ipv4_address, self.imds_compat)
            .context(|| "ipv4_address")?;
        self.ipv4_address = Some(settings.address());
        Ok(settings)
    }

    pub(crate) fn interfaces(&self) -> &[String] {
        self.network_interfaces.as_deref().unwrap_or_default()
    }
}

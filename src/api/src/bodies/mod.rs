//! The JSON objects of the API and the config file, and what each becomes in a machine.
//!
//! The public ones can be written too: for `GET /vm/config`, for snapshots, and by the API's clients.
#![allow(
    missing_docs,
    reason = "docs/openapi.json describes each object and field"
)]

mod balloon;
mod boot_source;
mod cpu_config;
mod drive;
mod interface;
mod limiter;
mod machine_config;
mod memory_hotplug;
mod mmds;
mod output;
mod pmem;
mod randomization;
mod shared_folder;
mod snapshot;
mod vsock;

pub use balloon::BalloonBody;
pub(crate) use balloon::{BalloonPatch, HintingStart, StatisticsPatch};
pub use boot_source::BootSourceBody;
pub(crate) use cpu_config::CpuConfigBody;
pub(crate) use drive::DrivePatch;
pub use drive::{CacheType, DriveBody, IoEngine};
pub use interface::InterfaceBody;
pub(crate) use interface::InterfacePatch;
pub use limiter::{BucketBody, EntropyBody, LimiterBody};
pub(crate) use machine_config::MachineConfigBody;
pub use machine_config::{CpuTemplateName, HugePagesName, MachineSettings};
pub use memory_hotplug::MemoryHotplugBody;
pub(crate) use memory_hotplug::MemoryHotplugPatch;
pub use mmds::{MmdsConfigBody, VersionName};
pub(crate) use output::{LoggerBody, MetricsBody, SerialBody};
pub use pmem::PmemBody;
pub(crate) use pmem::PmemPatch;
pub use randomization::RandomizationBody;
pub use shared_folder::SharedFolderBody;
pub use snapshot::*;
pub use vsock::VsockBody;

/// A request's body.
pub(crate) trait Body: serde::de::DeserializeOwned {
    /// Whether it uses a field or a value that only old clients should.
    fn is_deprecated(&self) -> bool {
        false
    }
}

impl Body for serde_json::Value {}

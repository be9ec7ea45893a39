//! The JSON objects of the API and the config file, and what each becomes in a machine.
//!
//! Those that can be written too are in `GET /vm/config` and in snapshots.

mod balloon;
mod boot_source;
mod cpu_config;
mod drive;
mod interface;
mod limiter;
mod machine_config;
mod mmds;
mod output;
mod snapshot;
mod vsock;

pub(crate) use balloon::{BalloonBody, BalloonPatch, StatisticsPatch};
pub(crate) use boot_source::BootSourceBody;
pub(crate) use cpu_config::CpuConfigBody;
pub(crate) use drive::{DriveBody, DrivePatch};
pub(crate) use interface::{InterfaceBody, InterfacePatch};
pub(crate) use limiter::{EntropyBody, LimiterBody};
pub(crate) use machine_config::{MachineConfigBody, MachineSettings};
pub(crate) use mmds::MmdsConfigBody;
pub(crate) use output::{LoggerBody, MetricsBody, SerialBody};
pub(crate) use snapshot::{CreateSnapshotBody, LoadSnapshotBody};
pub(crate) use vsock::VsockBody;

/// A request's body.
pub(crate) trait Body: serde::de::DeserializeOwned {
    /// Whether it uses a field or a value that only old clients should.
    fn is_deprecated(&self) -> bool {
        false
    }
}

impl Body for serde_json::Value {}

//! What a client can ask, sorted by when it may.

use std::time::Instant;

use jumpjack_error::{Error, Result};
use jumpjack_machine::{Pluggable, SnapshotKind};
use serde_json::Value;

use crate::bodies::*;

/// A request as it arrived, understood or not.
pub(crate) struct Call {
    /// Its method and path.
    pub name: String,
    pub request: Result<Request>,
    pub is_deprecated: bool,
    /// Its group of metrics, and the stem of its counters' names.
    pub counted_as: Option<(&'static str, &'static str)>,
    pub received: Instant,
}

pub(crate) enum Request {
    Anytime(Query),
    BeforeBoot(Preparation),
    AfterBoot(Command),
    FlushMetrics,
}

pub(crate) enum Query {
    Instance,
    Version,
    WholeConfig,
    MachineConfig,
    Balloon,
    Metadata(MetadataRequest),
}

pub(crate) enum MetadataRequest {
    Get,
    Put(Value),
    Patch(Value),
}

pub(crate) enum Preparation {
    Set(Box<Setting>),
    Logger(LoggerBody),
    Metrics(MetricsBody),
    Serial(SerialBody),
    Start,
    LoadSnapshot(LoadSnapshotBody),
}

/// A part of the machine.
pub(crate) enum Setting {
    BootSource(BootSourceBody),
    Machine(MachineConfigBody),
    MachinePatch(MachineConfigBody),
    Cpu(CpuConfigBody),
    Drive(DriveBody),
    Interface(InterfaceBody),
    Mmds(MmdsConfigBody),
    Vsock(VsockBody),
    Entropy(EntropyBody),
    Balloon(BalloonBody),
    Pmem(PmemBody),
    SharedFolder(SharedFolderBody),
    MemoryHotplug(MemoryHotplugBody),
}

pub(crate) enum Command {
    Randomization,
    Pause,
    Resume,
    CtrlAltDel,
    Drive(DrivePatch),
    Interface(InterfacePatch),
    Balloon(BalloonPatch),
    Pmem(PmemPatch),
    Unplug(Pluggable, String),
    RequestMemory(MemoryHotplugPatch),
    PluggedMemory,
    StartHinting(HintingStart),
    StopHinting,
    HintingStatus,
    BalloonStatistics,
    StatisticsInterval(StatisticsPatch),
    Snapshot(SnapshotKind, CreateSnapshotBody),
}

/// Why a request failed.
pub(crate) enum Fault {
    Refused(Error),
    /// The metadata would pass its limit.
    TooLarge(Error),
    /// The monitor ends once it has answered.
    Fatal(Error),
}

impl From<Error> for Fault {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl Fault {
    pub fn map(self, change: fn(Error) -> Error) -> Self {
        match self {
            Self::Refused(error) => Self::Refused(change(error)),
            Self::TooLarge(error) => Self::TooLarge(change(error)),
            Self::Fatal(error) => Self::Fatal(change(error)),
        }
    }

    pub fn into_error(self) -> Error {
        let (Self::Refused(error) | Self::TooLarge(error) | Self::Fatal(error)) = self;
        error
    }
}

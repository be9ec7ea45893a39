//! What each kind of device implements.

use std::any::Any;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Instant;

use jumpjack_error::Result;
use jumpjack_telemetry::Counts;
use kvm_ioctls::VmFd;

use super::CoreNames;
use super::ring::{Ring, Violation};
use crate::memory::Memory;
use crate::snapshot::schema::virtio as schema;

/// Every method is called with the device's lock held, so none may wait for the host.
pub(crate) trait Device: Any + Send {
    fn description(&self) -> Description;

    /// Gives KVM what the device needs there. It comes after any `restore`, and before the guest sees it.
    fn connect(&mut self, _vm: &Arc<VmFd>, _memory: &Memory) -> Result<()> {
        Ok(())
    }

    /// The reverse, once it has been unplugged.
    fn disconnect(&mut self, _vm: &VmFd, _memory: &Memory) -> Result<()> {
        Ok(())
    }

    /// Those of the core's features that it cannot offer.
    fn withheld_features(&self) -> u64 {
        0
    }

    /// Whether a notification must be served before its vCPU goes on.
    fn is_kicked_in_line(&self) -> bool {
        false
    }

    /// Its configuration space.
    fn config(&self) -> Vec<u8>;

    /// The driver has written to its configuration space. Returns whether it may write there.
    fn write_config(&mut self, _offset: u32, _value: u32) -> bool {
        false
    }

    /// The driver is up, with these features.
    fn activate(&mut self, _features: u64) {}

    /// Its host events are readable.
    fn on_host_event(&mut self) {}

    /// Takes a turn: does the work that is waiting. `rings` is empty unless the driver is up.
    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation>;

    /// Whether the last turn has changed its configuration space in a way that the driver must hear of.
    fn take_config_change(&mut self) -> bool {
        false
    }

    /// A bit for each queue on which it ever sets [`Ring::can_wait`].
    fn patient_queues(&self) -> u32 {
        0
    }

    /// What brings its next turn, besides a notification from the driver. Asked after each turn.
    fn next_turn(&mut self) -> NextTurn;

    /// Forgets all that the driver knew of.
    fn reset(&mut self) {}

    /// Whether requests from before the last reset may still touch guest memory.
    fn is_resetting(&self) -> bool {
        false
    }

    /// Hands the host what it is still owed, once the guest has ended. It may wait briefly.
    fn finish(&mut self) {}

    /// What a snapshot needs beyond its configuration and its queues.
    fn save(&self) -> schema::Device;

    /// Gives nothing for the state of another kind of device.
    fn restore(&mut self, saved: &schema::Device) -> Option<()>;
}

#[derive(Default, Clone, Copy)]
pub(crate) struct NextTurn {
    pub(super) deadline: Option<Instant>,
    pub(super) on_host_event: bool,
    /// When the source of its host events can be written to.
    pub(super) on_host_room: bool,
}

impl NextTurn {
    pub(super) fn at(deadline: Option<Instant>) -> Self {
        Self {
            deadline,
            ..Self::default()
        }
    }
}

/// What never changes about a device.
pub(crate) struct Description {
    /// The name of its kind, which is also the key of its metrics.
    pub(super) group: &'static str,
    /// The user's name for it, where a machine can have several of its kind.
    pub(super) name: Option<String>,
    /// Its device type in the virtio specification.
    pub(super) kind: u32,
    /// Its own feature bits; the core adds the common ones.
    pub(super) features: u64,
    pub(super) queues: usize,
    /// Readable when the host's side has work for it.
    pub(super) host_events: Option<Arc<dyn AsFd + Send + Sync>>,
    /// Works without the device's lock, so that the metrics never wait.
    pub(super) take_counts: Box<dyn Fn() -> Counts + Send + Sync>,
    /// Which of the core's counts it reports beside its own.
    pub(super) core_names: CoreNames,
}

impl Description {
    pub fn id(&self) -> String {
        device_id(self.group, self.name.as_deref())
    }
}

/// Names a device on the bus, in snapshots and in the log.
pub(crate) fn device_id(group: &str, name: Option<&str>) -> String {
    name.map_or(group.into(), |name| format!("{group} {name}"))
}

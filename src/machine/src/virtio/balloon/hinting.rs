//! Free page hinting: at the host's command, the guest lends the device its free pages for a while.
//!
//! Linux may take a hinted page back without waiting for the device, from the moment that its
//! notification returns. So a balloon with hinting is served on the vCPU that notifies it.

/// A command that is neither of these is the id of a run.
const STOP: u32 = 0;
const DONE: u32 = 1;

/// The last command of each side.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub struct HintingStatus {
    /// 0 before any run, then the id of a run, and 1 once the guest may take its pages back.
    pub host_cmd: u32,
    /// The id of the run that the guest is in, or 0 once it has no more pages.
    pub guest_cmd: Option<u32>,
}

#[derive(Default)]
pub(super) struct Hinting {
    pub status: HintingStatus,
    pub last_run: u32,
    acknowledges_stop: bool,
}

impl Hinting {
    /// A clone's run is over, so that its guest gets its pages back.
    pub fn after_snapshot(last_run: u32) -> Self {
        let mut hinting = Self {
            last_run,
            ..Self::default()
        };
        hinting.stop();
        hinting
    }

    pub fn start(&mut self, acknowledges_stop: bool) {
        self.last_run = self.last_run.wrapping_add(1).max(DONE + 1);
        (self.status.host_cmd, self.acknowledges_stop) = (self.last_run, acknowledges_stop);
    }

    pub fn stop(&mut self) {
        self.status.host_cmd = DONE;
    }

    /// Whether hints are for the run that the host has asked for.
    pub fn is_running(&self) -> bool {
        self.status.host_cmd > DONE && self.status.guest_cmd == Some(self.status.host_cmd)
    }

    /// Returns whether the host has a new command for it.
    pub fn hear(&mut self, command: u32) -> bool {
        let is_over = command == STOP && self.is_running() && self.acknowledges_stop;
        self.status.guest_cmd = Some(command);
        if is_over {
            self.stop();
        }
        is_over
    }
}

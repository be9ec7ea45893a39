//! Lambda's shutdown phase: first the runtime ends, and then the extensions.

use std::io;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use super::lifecycle::Lifecycle;
use super::{Api, SHUTDOWN_LIMIT};
use crate::protocol::{Report, ShutdownReason};

const RUNTIME_SHARE: Duration = Duration::from_millis(500);
/// For subscribers to take their last records, before they are told to end.
const TELEMETRY_SHARE: Duration = Duration::from_millis(300);

impl Api {
    /// Blocks for at most [`SHUTDOWN_LIMIT`], if the host reads the output. What still runs afterwards
    /// ends with the guest.
    pub fn shut_down(
        &self,
        reason: ShutdownReason,
        signal_runtime: &dyn Fn(Signal),
    ) -> io::Result<()> {
        let began = Instant::now();
        let left = || SHUTDOWN_LIMIT.saturating_sub(began.elapsed());
        self.change(Lifecycle::stop_serving)?;
        signal_runtime(Signal::TERM);
        if !self.wait_until(RUNTIME_SHARE, &|it| !it.is_runtime_running) {
            signal_runtime(Signal::KILL);
        }
        self.output.flush();
        self.change(|it| it.abandon(reason))?;
        self.telemetry.drain(TELEMETRY_SHARE.min(left()));
        self.change(|it| it.announce_shutdown(reason, left()))?;
        self.wait_until(left(), &|it| it.extensions.have_shut_down());
        self.output.flush();
        self.link.send(Report::ShutDown, &[])
    }
}

//! The loop of a device's thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use jumpjack_error::Result;
use rustix::event::PollFlags;

use super::NextTurn;
use super::core::VirtioDevice;
use crate::exit::Ending;
use crate::gate::Gate;
use crate::wait;

/// Why a worker has a turn.
#[derive(Clone, Copy, Default)]
pub(crate) struct Turn {
    /// By the driver, or by the monitor itself.
    pub is_notified: bool,
    pub host_is_ready: bool,
    /// Unset while the machine pauses, is paused or has ended. Requests in flight may still be completed.
    pub may_take_requests: bool,
    pub has_ended: bool,
}

/// The part of a device that its thread owns. The defaults suit a device that never waits for the
/// host, and so does all of its work under its lock.
pub(crate) trait Worker: Send {
    fn take_turn(&mut self, device: &VirtioDevice, turn: Turn) -> NextTurn {
        match turn.may_take_requests {
            true => device.take_turn(turn.host_is_ready),
            false => NextTurn::default(),
        }
    }

    fn host_events<'a>(&'a self, device: &'a VirtioDevice) -> Option<(BorrowedFd<'a>, PollFlags)> {
        let source = device.description.host_events.as_ref()?;
        Some((source.as_fd(), PollFlags::IN))
    }

    /// A pause waits for as long as this holds.
    fn has_requests_in_flight(&self) -> bool {
        false
    }
}

/// A worker with nothing but the defaults.
pub(super) struct Inline;

impl Worker for Inline {}

/// Serves `device` until the machine has ended or the device is unplugged, and the requests in flight are drained.
pub(crate) fn serve(
    device: &VirtioDevice,
    worker: &mut dyn Worker,
    gate: &Gate,
    ending: &Ending,
) -> Result<()> {
    let (mut pass, mut has_ended) = (None, false);
    let mut next = NextTurn {
        on_host_event: true,
        ..NextTurn::default()
    };
    loop {
        let own = (device.wakeup.as_fd(), PollFlags::IN);
        let host = worker.host_events(device).and_then(|(source, events)| {
            let mut events = if next.on_host_event {
                events
            } else {
                PollFlags::empty()
            };
            if next.on_host_room {
                events |= PollFlags::OUT;
            }
            (!events.is_empty()).then_some((source, events))
        });
        let end = (!has_ended).then(|| (ending.as_fd(), PollFlags::IN));
        let timeout = (next.deadline).map(|it| it.saturating_duration_since(Instant::now()));
        let sources = [own, host.unwrap_or(own), end.unwrap_or(own)];
        let [is_notified, host_is_ready, is_ending] = wait(sources, timeout)?;
        if is_notified {
            device.take_wakeup();
        }
        // While the machine is paused this gives nothing, and the resume notifies every device.
        pass = pass.or_else(|| gate.try_enter());
        // The first turn after the end takes what the guest sent last.
        let turn = Turn {
            is_notified,
            host_is_ready: host_is_ready && host.is_some(),
            may_take_requests: pass.is_some() && !gate.is_closed() && !has_ended,
            has_ended: has_ended || is_ending || device.is_unplugged(),
        };
        next = worker.take_turn(device, turn);
        has_ended = turn.has_ended;
        if worker.has_requests_in_flight() {
            continue;
        }
        if has_ended {
            // A machine that ends while it is paused stays just as it was.
            if pass.is_some() {
                device.finish();
            }
            return Ok(());
        }
        pass = None;
    }
}

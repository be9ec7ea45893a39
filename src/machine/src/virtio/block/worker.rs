//! The part of a drive that its thread owns, which does the I/O between two turns of the device.

use std::os::fd::BorrowedFd;

use rustix::event::PollFlags;

use super::device::Block;
use super::storage::{Completion, Engine};
use crate::virtio::NextTurn;
use crate::virtio::core::VirtioDevice;
use crate::virtio::worker::{Turn, Worker};

#[derive(Default)]
pub(crate) struct BlockWorker {
    /// From the first turn on.
    engine: Option<Box<dyn Engine>>,
    completions: Vec<Completion>,
    is_busy: bool,
}

impl BlockWorker {
    /// Gives the device the completions, and the engine the device's new operations.
    fn exchange(&mut self, device: &VirtioDevice, turn: Turn) -> NextTurn {
        device.with(|Block { handover, .. }: &mut Block| {
            handover.may_take_requests = turn.may_take_requests;
            handover.completions.append(&mut self.completions);
        });
        let next = device.take_turn(false);
        let (new_engine, renews, submissions) = device.with(|block: &mut Block| {
            self.is_busy = !block.is_idle();
            (
                block.handover.new_engine.take(),
                std::mem::take(&mut block.handover.renews_lease),
                std::mem::take(&mut block.handover.submissions),
            )
        });
        self.engine = new_engine.map(|new| new()).or(self.engine.take());
        if let Some(engine) = self.engine.as_mut().filter(|_| renews) {
            engine.renew_lease();
        }
        for (tag, operation) in submissions {
            self.engine
                .as_mut()
                .expect("a drive has one")
                .submit(tag, operation);
        }
        next
    }
}

impl Worker for BlockWorker {
    fn take_turn(&mut self, device: &VirtioDevice, turn: Turn) -> NextTurn {
        let mut next = self.exchange(device, turn);
        if let Some(engine) = &mut self.engine {
            engine.complete(&mut self.completions);
        }
        if !self.completions.is_empty() {
            next = self.exchange(device, turn);
        }
        if turn.has_ended && !self.is_busy {
            self.is_busy = self.engine.as_mut().is_some_and(|it| it.wind_up());
        }
        let engine = self.engine.as_ref().and_then(|engine| engine.deadline());
        NextTurn {
            deadline: next.deadline.into_iter().chain(engine).min(),
            on_host_event: true,
            on_host_room: false,
        }
    }

    fn host_events<'a>(&'a self, _: &'a VirtioDevice) -> Option<(BorrowedFd<'a>, PollFlags)> {
        self.engine.as_ref()?.events()
    }

    fn has_requests_in_flight(&self) -> bool {
        self.is_busy
    }
}

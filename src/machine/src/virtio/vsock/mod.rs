//! The virtio socket device, with Firecracker's Unix-socket protocol on the host's side.

mod connection;
mod host;
mod packet;
mod restoration;
mod switch;
#[cfg(test)]
mod tests;

use std::os::fd::AsFd;
use std::time::Instant;

use connection::PATIENCE;
pub(crate) use host::Endpoint;
use jumpjack_error::Result;
use packet::{CREDIT_UPDATE, DATA, Header};
use restoration::Restoration;
use rustix::event::PollFlags;
use switch::Switch;
use virtio_bindings::virtio_ids::VIRTIO_ID_VSOCK;
use zerocopy::IntoBytes;

use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::Vsock;
use crate::snapshot::schema::virtio as schema;
use crate::wakeup::wait;

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        rx_bytes_count, rx_packets_count, tx_bytes_count, tx_packets_count, conns_added, conns_removed,
        conns_killed, rx_read_fails, tx_write_fails, tx_flush_fails, conn_event_fails, muxer_event_fails,
        rx_queue_event_fails, tx_queue_event_fails, ev_queue_event_fails,
    }
    zeros { killq_resync }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::BadConfigAccesses, "cfg_fails"),
    (CoreCount::Batches(0), "rx_queue_event_count"),
    (CoreCount::Batches(1), "tx_queue_event_count"),
];

pub(crate) const GROUP: &str = "vsock";

const SHORT_MESSAGE: usize = 4096;
const TRANSMIT_QUEUE: u32 = 1;

pub(crate) struct VsockDevice {
    guest_cid: u64,
    switch: Switch,
    /// Until a restored guest has dropped its old connections.
    restoration: Option<Restoration>,
}

impl VsockDevice {
    pub fn new(config: Vsock) -> Result<Self> {
        Ok(Self {
            guest_cid: config.guest_cid.into(),
            switch: Switch::new(config.endpoint)?,
            restoration: None,
        })
    }

    fn take_from_guest(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        // The driver only frees a packet that has been sent, so a message need not cost it an interrupt.
        ring.can_wait = true;
        while let Some(mut request) = ring.next()? {
            let mut header = Header::default();
            request
                .from_driver
                .copy_to(header.as_mut_bytes())
                .ok_or(Violation("a packet has no header"))?;
            let mut payload = request
                .from_driver
                .take(header.length as usize)
                .ok_or(Violation("a packet is shorter than it says"))?;
            ring.can_wait &=
                matches!(header.operation, DATA | CREDIT_UPDATE) && payload.len() <= SHORT_MESSAGE;
            self.switch.counters.tx_packets_count.bump();
            self.switch.counters.tx_bytes_count.add(payload.len());
            // A guest may not speak in another's name.
            if header.source_cid == self.guest_cid {
                self.switch.on_guest_packet(&header, &mut payload);
            }
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    fn give_to_guest(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while self.switch.has_packets() {
            let Some(mut request) = ring.next()? else {
                break;
            };
            let header_room = request
                .to_driver
                .take(size_of::<Header>())
                .filter(|_| !request.to_driver.is_empty());
            let mut header_room =
                header_room.ok_or(Violation("a receive buffer has no room for data"))?;
            match self.switch.next_packet(&mut request.to_driver) {
                Some(header) => {
                    header_room.copy_from(
                        Header {
                            destination_cid: self.guest_cid,
                            ..header
                        }
                        .as_bytes(),
                    );
                    self.switch.counters.rx_packets_count.bump();
                    self.switch
                        .counters
                        .rx_bytes_count
                        .add(header.length as usize);
                    ring.answer(request.head, size_of::<Header>() + header.length as usize)?;
                }
                None => ring.put_back(),
            }
        }
        Ok(())
    }
}

impl Device for VsockDevice {
    fn description(&self) -> Description {
        let counters = self.switch.counters.clone();
        Description {
            group: GROUP,
            name: None,
            kind: VIRTIO_ID_VSOCK,
            features: 0,
            queues: 3,
            host_events: Some(self.switch.events.clone()),
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn config(&self) -> Vec<u8> {
        self.guest_cid.as_bytes().to_vec()
    }

    fn process(&mut self, rings: &mut [Ring], _features: u64) -> Result<(), Violation> {
        self.switch.catch_up();
        let [receive, transmit, events] = rings else {
            self.restoration = None;
            return Ok(());
        };
        self.take_from_guest(transmit)
            .inspect_err(|_| self.switch.counters.tx_queue_event_fails.bump())?;
        if let Some(restoration) = self.restoration.take() {
            self.restoration = restoration
                .advance(events)
                .inspect_err(|_| self.switch.counters.ev_queue_event_fails.bump())?;
        }
        if self.restoration.is_none() {
            self.give_to_guest(receive)
                .inspect_err(|_| self.switch.counters.rx_queue_event_fails.bump())?;
        }
        Ok(())
    }

    fn on_host_event(&mut self) {
        self.switch.poll_host();
    }

    fn reset(&mut self) {
        self.restoration = None;
        self.switch.reset();
    }

    fn finish(&mut self) {
        let give_up = Instant::now() + PATIENCE;
        while self.switch.backlog() > 0 {
            let left = give_up.saturating_duration_since(Instant::now());
            if left.is_zero()
                || wait([(self.switch.events.as_fd(), PollFlags::IN)], Some(left)).is_err()
            {
                return log::warn!(
                    "the host did not read the guest's last {} bytes on vsock",
                    self.switch.backlog()
                );
            }
            self.switch.poll_host();
        }
    }

    fn patient_queues(&self) -> u32 {
        1 << TRANSMIT_QUEUE
    }

    fn next_turn(&mut self) -> NextTurn {
        let restoration = self.restoration.as_ref().and_then(Restoration::deadline);
        NextTurn {
            deadline: self.switch.deadline().into_iter().chain(restoration).min(),
            on_host_event: true,
            on_host_room: false,
        }
    }

    /// New connections keep clear of the ports of the guest's old sockets.
    fn save(&self) -> schema::Device {
        schema::Device::Vsock(self.switch.last_host_port)
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Vsock(last_host_port) = saved else {
            return None;
        };
        self.switch.last_host_port = *last_host_port;
        self.restoration = Some(Restoration::default());
        Some(())
    }
}

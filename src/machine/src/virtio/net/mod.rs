//! The virtio network device, on a TAP or a Unix socket. Frames for the metadata service reach neither.

mod link;
mod receive_buffers;
mod socket;
#[cfg(test)]
mod socket_tests;
mod tap;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Instant;

use jumpjack_mmds::{CLAIM_BYTES, Port};
use link::Arrival;
pub use link::Link;
use receive_buffers::{Checked, ReceiveBuffers};
use virtio_bindings::virtio_ids::VIRTIO_ID_NET;
use virtio_bindings::virtio_net::*;

use super::ring::Ring;
use super::{CoreCount, CoreNames, Description, Device, NextTurn, Violation};
use crate::limiter::Limiter;
use crate::log_budget::LogBudget;
use crate::snapshot::schema::virtio as schema;
use crate::virtio::buffers::Buffers;
use crate::{Interface, RateLimit};

pub(crate) const GROUP: &str = "net";
const HEADER_SIZE: usize = 12;
const ETHERNET_HEADER_SIZE: usize = 14;
/// Where the Ethernet source address ends.
const SOURCE_END: usize = HEADER_SIZE + 12;
/// A virtio header, an Ethernet header with a VLAN tag, and the largest IPv6 packet.
const LARGEST_FRAME: usize = HEADER_SIZE + ETHERNET_HEADER_SIZE + 4 + 40 + 65_535;
const FRAME_SIZES: RangeInclusive<usize> = HEADER_SIZE + ETHERNET_HEADER_SIZE..=LARGEST_FRAME;

/// The checksum and segmentation offloads: the feature for transmitting, that for receiving, and the
/// TAP's flag for the latter.
const OFFLOADS: [(u32, u32, u32); 4] = [
    (VIRTIO_NET_F_CSUM, VIRTIO_NET_F_GUEST_CSUM, libc::TUN_F_CSUM),
    (
        VIRTIO_NET_F_HOST_TSO4,
        VIRTIO_NET_F_GUEST_TSO4,
        libc::TUN_F_TSO4,
    ),
    (
        VIRTIO_NET_F_HOST_TSO6,
        VIRTIO_NET_F_GUEST_TSO6,
        libc::TUN_F_TSO6,
    ),
    (
        VIRTIO_NET_F_HOST_UFO,
        VIRTIO_NET_F_GUEST_UFO,
        libc::TUN_F_UFO,
    ),
];

jumpjack_telemetry::counters! {
    pub(crate) struct Counters {
        rx_bytes_count, rx_packets_count, rx_fails, no_rx_avail_buffer, rx_rate_limiter_throttled,
        rx_count, rx_event_rate_limiter_count, rx_tap_event_count, tap_read_fails,
        tx_bytes_count, tx_packets_count, tx_fails, tx_malformed_frames, tx_rate_limiter_throttled,
        tx_count, tx_rate_limiter_event_count, tx_spoofed_mac_count, tap_write_fails,
    }
    timings { tap_write_agg }
}

pub(crate) const CORE_NAMES: CoreNames = &[
    (CoreCount::FailedActivations, "activate_fails"),
    (CoreCount::BadConfigAccesses, "cfg_fails"),
    (CoreCount::Stops, "event_fails"),
    (CoreCount::EmptyWakeups, "no_tx_avail_buffer"),
    (CoreCount::Batches(0), "rx_queue_event_count"),
    (CoreCount::Batches(1), "tx_queue_event_count"),
    (CoreCount::Backlog(1), "tx_remaining_reqs_count"),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Incoming {
    /// The link is watched for frames in this state only, since it stays readable while its frames must wait.
    Nothing,
    Maybe,
    /// The TAP has been deleted, or the socket closed.
    Never,
}

pub(crate) struct Net {
    interface: Interface,
    incoming: Incoming,
    /// Whether a frame of this turn has found the socket full.
    awaits_room: bool,
    /// Whether the socket has been closed, and that has been logged.
    is_cut_off: bool,
    checked: Checked,
    receive_limiter: Limiter,
    transmit_limiter: Limiter,
    mmds: Option<Port>,
    /// A frame of the metadata service that waits for a buffer.
    mmds_frame: Option<Vec<u8>>,
    mmds_deadline: Option<Instant>,
    counters: Arc<Counters>,
    log: LogBudget,
}

impl Net {
    pub fn new(interface: Interface) -> Self {
        Self {
            incoming: Incoming::Maybe,
            awaits_room: false,
            is_cut_off: false,
            checked: Checked::default(),
            receive_limiter: Limiter::new(interface.receive_limit),
            transmit_limiter: Limiter::new(interface.transmit_limit),
            mmds: interface.mmds.clone().map(Port::new),
            mmds_frame: None,
            mmds_deadline: None,
            interface,
            counters: Arc::default(),
            log: LogBudget::default(),
        }
    }

    pub fn update_limits(&mut self, receive: RateLimit, transmit: RateLimit) {
        self.receive_limiter.update(receive);
        self.transmit_limiter.update(transmit);
    }

    fn transmit(&mut self, ring: &mut Ring) -> Result<(), Violation> {
        while let Some(request) = ring.next()? {
            let length = request.from_driver.len();
            if !FRAME_SIZES.contains(&length) {
                self.counters.tx_malformed_frames.bump();
            } else if !self.send(request.from_driver) {
                ring.put_back();
                break;
            }
            ring.answer(request.head, 0)?;
        }
        Ok(())
    }

    /// Returns false if the frame must wait for the limiter, or for room in the socket.
    fn send(&mut self, mut frame: Buffers) -> bool {
        let Some(mmds) = &mut self.mmds else {
            return self.send_to_link(frame);
        };
        // The link gets this copy, so that the guest cannot change the address once it is checked.
        let mut start = [0; HEADER_SIZE + CLAIM_BYTES];
        let start = &mut start[..frame.len().min(HEADER_SIZE + CLAIM_BYTES)];
        frame.copy_to(start);
        let is_claimed = mmds.claims(&start[HEADER_SIZE..]);
        let mut whole = Buffers::default();
        whole.push(start.into());
        whole.extend(&frame);
        if !is_claimed {
            return self.send_to_link(whole);
        }
        let mut bytes = vec![0; whole.len()];
        whole.copy_to(&mut bytes);
        mmds.receive(&bytes[HEADER_SIZE..]);
        true
    }

    fn send_to_link(&mut self, mut frame: Buffers) -> bool {
        let length = frame.len() - HEADER_SIZE;
        let (counters, link) = (&self.counters, &self.interface.link);
        let can_pay = self.transmit_limiter.can_pay(length);
        self.transmit_limiter.count(
            &counters.tx_rate_limiter_throttled,
            &counters.tx_rate_limiter_event_count,
        );
        if !can_pay {
            return false;
        }
        // Such a frame is sent all the same: the guest may be a bridge.
        let is_spoofed =
            (self.interface.mac).is_some_and(|mac| !frame.peek::<SOURCE_END>().ends_with(&mac.0));
        match counters.tap_write_agg.time(|| link.send(&mut frame)) {
            Ok(_) => {
                counters.tx_count.bump();
                counters.tx_packets_count.bump();
                counters.tx_bytes_count.add(length);
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock && link.tap().is_none() => {
                self.awaits_room = true;
                return false;
            }
            // A TAP that is down refuses frames, as a cable that is out would lose them.
            Err(error) => {
                counters.tx_fails.bump();
                counters.tap_write_fails.bump();
                if is_hang_up(&error) && link.tap().is_none() {
                    self.report_hang_up();
                }
            }
        }
        if is_spoofed {
            self.counters.tx_spoofed_mac_count.bump();
        }
        self.transmit_limiter.pay(length);
        true
    }

    fn report_hang_up(&mut self) {
        if !std::mem::replace(&mut self.is_cut_off, true) {
            log::warn!(
                "interface {} drops its frames from now on: the other end has closed its socket",
                self.interface.id
            );
        }
    }

    fn receive_from_mmds(&mut self, buffers: &mut ReceiveBuffers) -> Result<(), Violation> {
        let Some(mmds) = &mut self.mmds else {
            return Ok(());
        };
        while let Some(frame) = self.mmds_frame.take().or_else(|| mmds.next_frame()) {
            let Some(mut room) = buffers.room()? else {
                self.mmds_frame = Some(frame);
                return Ok(());
            };
            match room
                .copy_from(&[0; HEADER_SIZE])
                .and_then(|()| room.copy_from(&frame))
            {
                Some(()) => buffers.deliver(HEADER_SIZE + frame.len())?,
                None => self.counters.rx_fails.bump(),
            }
        }
        self.mmds_deadline = mmds.deadline();
        Ok(())
    }

    fn receive_from_link(&mut self, buffers: &mut ReceiveBuffers) -> Result<(), Violation> {
        while self.incoming == Incoming::Maybe {
            // A frame's size is known only once it is read, so it is paid for afterwards.
            let can_pay = self.receive_limiter.can_pay(1);
            self.receive_limiter.count(
                &self.counters.rx_rate_limiter_throttled,
                &self.counters.rx_event_rate_limiter_count,
            );
            if !can_pay {
                break;
            }
            let Some(mut room) = buffers.room()? else {
                self.counters.no_rx_avail_buffer.bump();
                break;
            };
            match self.interface.link.receive(&mut room) {
                Ok(Arrival::Frame(length)) => {
                    buffers.deliver(length)?;
                    let length = length.saturating_sub(HEADER_SIZE);
                    self.receive_limiter.pay(length);
                    self.counters.rx_count.bump();
                    self.counters.rx_packets_count.bump();
                    self.counters.rx_bytes_count.add(length);
                }
                // It uses up no buffer, so a flood of them would never end the turn.
                Ok(Arrival::Unfit) => {
                    self.counters.rx_fails.bump();
                    self.incoming = Incoming::Nothing;
                }
                Ok(Arrival::Closed) => {
                    self.incoming = Incoming::Never;
                    self.report_hang_up();
                }
                // After a hang-up, the frames that were sent before it can still be read.
                Err(error)
                    if error.kind() == io::ErrorKind::WouldBlock
                        || is_hang_up(&error) && self.interface.link.tap().is_none() =>
                {
                    self.incoming = Incoming::Nothing
                }
                Err(error) => {
                    self.counters.rx_fails.bump();
                    self.counters.tap_read_fails.bump();
                    let is_gone = error.raw_os_error() == Some(libc::EBADFD);
                    self.incoming = if is_gone {
                        Incoming::Never
                    } else {
                        Incoming::Nothing
                    };
                    if self.log.allows() {
                        log::error!(
                            "interface {} cannot read a frame: {error}",
                            self.interface.id
                        );
                    }
                }
            }
        }
        Ok(())
    }
}

fn is_hang_up(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPIPE | libc::ECONNRESET))
}

impl Device for Net {
    fn description(&self) -> Description {
        let offloads = OFFLOADS.iter().fold(0, |all, (sent, received, _)| {
            all | 1 << sent | 1 << received
        });
        let (interface, counters) = (&self.interface, self.counters.clone());
        Description {
            group: GROUP,
            name: Some(interface.id.clone()),
            kind: VIRTIO_ID_NET,
            features: interface.link.tap().map_or(0, |_| offloads)
                | 1 << VIRTIO_NET_F_MRG_RXBUF
                | u64::from(interface.mac.is_some()) << VIRTIO_NET_F_MAC
                | u64::from(interface.mtu.is_some()) << VIRTIO_NET_F_MTU,
            queues: 2,
            host_events: Some(interface.link.clone()),
            take_counts: Box::new(move || counters.take()),
            core_names: CORE_NAMES,
        }
    }

    fn config(&self) -> Vec<u8> {
        let (mac, status_and_queues) = (self.interface.mac.map_or([0; 6], |mac| mac.0), [0; 4]);
        [
            &mac[..],
            &status_and_queues,
            &self.interface.mtu.unwrap_or(0).to_le_bytes(),
        ]
        .concat()
    }

    fn activate(&mut self, features: u64) {
        let Some(tap) = self.interface.link.tap() else {
            return;
        };
        let accepted = OFFLOADS
            .iter()
            .filter(|(_, received, _)| features & 1 << received != 0);
        let flags = accepted.fold(0, |all, (.., flag)| all | flag);
        // Linux refuses segmentation without checksums, and every driver takes finished frames.
        if let Err(error) = tap.set_offloads(flags).or_else(|_| tap.set_offloads(0))
            && self.log.allows()
        {
            log::error!(
                "interface {} cannot set its TAP's offloads: {error}",
                self.interface.id
            );
        }
    }

    fn on_host_event(&mut self) {
        self.counters.rx_tap_event_count.bump();
        if self.incoming == Incoming::Nothing {
            self.incoming = Incoming::Maybe;
        }
    }

    fn process(&mut self, rings: &mut [Ring], features: u64) -> Result<(), Violation> {
        let [receive, transmit] = rings else {
            return Ok(());
        };
        self.transmit(transmit)?;
        let mut checked = std::mem::take(&mut self.checked);
        let can_merge = features & 1 << VIRTIO_NET_F_MRG_RXBUF != 0;
        let mut buffers = ReceiveBuffers::new(receive, &mut checked, can_merge);
        self.receive_from_mmds(&mut buffers)?;
        self.receive_from_link(&mut buffers)?;
        drop(buffers);
        self.checked = checked;
        Ok(())
    }

    fn reset(&mut self) {
        self.checked = Checked::default();
    }

    fn next_turn(&mut self) -> NextTurn {
        let deadlines = [
            self.receive_limiter.retry(),
            self.transmit_limiter.retry(),
            self.mmds_deadline.take(),
        ];
        NextTurn {
            deadline: deadlines.into_iter().flatten().min(),
            on_host_event: self.incoming == Incoming::Nothing,
            on_host_room: std::mem::take(&mut self.awaits_room),
        }
    }

    fn save(&self) -> schema::Device {
        schema::Device::Net([self.receive_limiter.save(), self.transmit_limiter.save()])
    }

    fn restore(&mut self, saved: &schema::Device) -> Option<()> {
        let schema::Device::Net([receive, transmit]) = saved else {
            return None;
        };
        self.receive_limiter.restore(receive);
        self.transmit_limiter.restore(transmit);
        Some(())
    }
}

use std::net::Ipv4Addr;
use std::os::unix::net::UnixDatagram;
use std::sync::Mutex;

use jumpjack_mmds::{Service, Settings, Store, Version};

use super::*;
use crate::virtio::test_driver::Driver;
use crate::{MacAddress, TokenBucket};

pub(super) const RECEIVE: usize = 0;
pub(super) const TRANSMIT: usize = 1;
pub(super) const NO_MERGING: u32 = 1 << VIRTIO_NET_F_MRG_RXBUF;
const MMDS: [u8; 4] = [169, 254, 77, 2];

fn net(declined: u32, change: impl FnOnce(&mut Interface)) -> (Driver, UnixDatagram) {
    let (tap, wire) = Link::pair();
    let mut interface = Interface::new("eth0", Arc::new(tap));
    change(&mut interface);
    (Driver::new(Net::new(interface), declined), wire)
}

pub(super) fn frame(length: usize) -> Vec<u8> {
    [
        vec![0; HEADER_SIZE],
        (1..=251).cycle().take(length).collect(),
    ]
    .concat()
}

fn sent(wire: &UnixDatagram) -> Option<Vec<u8>> {
    let mut bytes = vec![0; LARGEST_FRAME];
    let length = wire.recv(&mut bytes).ok()?;
    Some(bytes[..length].to_vec())
}

fn two_frames() -> RateLimit {
    RateLimit {
        bandwidth: None,
        ops: Some(TokenBucket {
            size: 2,
            refill_ms: 1 << 30,
            one_time_burst: 0,
        }),
    }
}

#[test]
fn a_frame_spreads_over_merged_buffers_and_the_next_starts_in_a_new_one() {
    let (mut driver, wire) = net(0, |_| {});
    let buffers: Vec<u64> = (0..30)
        .map(|_| driver.offer(RECEIVE, &[], &[4096]))
        .collect();
    for length in [10_000, 60] {
        wire.send(&frame(length)).unwrap();
    }
    assert_eq!(
        [0; 5].map(|_| driver.collect(RECEIVE)),
        [Some(4096), Some(4096), Some(1820), Some(72), None]
    );
    for (buffer, length, count) in [(buffers[0], 10_000, 3), (buffers[3], 60, 1)] {
        let mut expected = frame(length);
        expected[10] = count;
        assert!(driver.read(buffer, expected.len()) == expected);
    }
}

#[test]
fn a_frame_waits_in_the_tap_which_is_not_watched_until_there_is_room() {
    let (mut driver, wire) = net(NO_MERGING, |_| {});
    wire.send(&frame(100)).unwrap();
    assert!(!driver.take_turn(true).on_host_event);
    for _ in 0..2 {
        driver.offer(RECEIVE, &[], &[12, 1514]);
    }
    assert!(driver.take_turn(false).on_host_event);
    assert_eq!([0; 2].map(|_| driver.collect(RECEIVE)), [Some(112), None]);
}

#[test]
fn frames_that_are_too_short_or_too_long_are_dropped() {
    let (mut driver, wire) = net(0, |_| {});
    for length in [13, 70_000, 14] {
        driver.offer(TRANSMIT, &[&frame(length)[..5], &frame(length)[5..]], &[]);
        assert_eq!(driver.collect(TRANSMIT), Some(0));
    }
    assert_eq!([sent(&wire), sent(&wire)], [Some(frame(14)), None]);
}

#[test]
fn a_receive_buffer_with_no_room_stops_the_device() {
    let (mut driver, _wire) = net(0, |_| {});
    driver.offer(RECEIVE, &[&[0; 2000]], &[]);
    assert_eq!(driver.collect(RECEIVE), None);
    assert!(driver.is_stopped());
}

#[test]
fn throttled_frames_wait_and_go_on_when_the_limit_is_lifted() {
    let (mut driver, wire) = net(NO_MERGING, |interface| {
        (interface.receive_limit, interface.transmit_limit) = (two_frames(), two_frames());
    });
    for _ in 0..3 {
        driver.offer(RECEIVE, &[], &[2000]);
        driver.offer(TRANSMIT, &[&frame(60)], &[]);
        wire.send(&frame(60)).unwrap();
    }
    let mut passed = |queue| std::iter::from_fn(|| driver.collect(queue)).count();
    assert_eq!([passed(RECEIVE), passed(TRANSMIT)], [2, 2]);
    assert!(driver.take_turn(false).deadline.is_some());
    let off = RateLimit {
        bandwidth: None,
        ops: Some(TokenBucket::default()),
    };
    driver
        .device()
        .control(|net: &mut Net| net.update_limits(off, off))
        .unwrap();
    assert_eq!(
        [driver.collect(RECEIVE), driver.collect(TRANSMIT)],
        [Some(72), Some(0)]
    );
    let released = ["rx_event_rate_limiter_count", "tx_rate_limiter_event_count"];
    assert_eq!(driver.counts(released), [1, 1]);
}

#[test]
fn the_metadata_service_answers_its_own_frames_and_the_tap_gets_the_others() {
    let settings = Settings::new(Version::V2, Some(Ipv4Addr::from(MMDS)), false).unwrap();
    let service = Service::new(settings, Arc::new(Mutex::new(Store::new(100)))).unwrap();
    let (mut driver, wire) = net(NO_MERGING, |interface| {
        interface.mmds = Some(Arc::new(service))
    });
    let who_has = |address: [u8; 4]| {
        let (mac, kind) = ([6, 0, 0, 0, 0, 1], [8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
        [
            &[0; HEADER_SIZE][..],
            &[0xff; 6],
            &mac,
            &kind,
            &mac,
            &[10, 0, 0, 2],
            &[0; 6],
            &address,
        ]
        .concat()
    };
    for address in [MMDS, [10, 0, 0, 1]] {
        driver.offer(TRANSMIT, &[&who_has(address)], &[]);
        assert_eq!(driver.collect(TRANSMIT), Some(0));
    }
    assert_eq!(
        [sent(&wire), sent(&wire)],
        [Some(who_has([10, 0, 0, 1])), None]
    );
    let buffer = driver.offer(RECEIVE, &[], &[2000]);
    assert!(driver.collect(RECEIVE).is_some());
    assert_eq!(driver.read(buffer + HEADER_SIZE as u64 + 28, 4), MMDS);
}

#[test]
fn a_buffer_from_before_a_reset_is_never_written() {
    let (mut driver, wire) = net(NO_MERGING, |_| {});
    let old = driver.offer(RECEIVE, &[], &[2000]);
    assert_eq!(driver.collect(RECEIVE), None);
    driver.configure(NO_MERGING);
    driver.start();
    let new = driver.offer(RECEIVE, &[], &[2000]);
    wire.send(&frame(60)).unwrap();
    assert_eq!(driver.collect(RECEIVE), Some(72));
    assert_eq!([old, new].map(|buffer| driver.read(buffer, 13)[12]), [0, 1]);
}

#[test]
fn a_frame_from_another_address_is_counted_and_sent() {
    let own = MacAddress([7, 8, 9, 10, 11, 12]);
    for (mac, spoofed) in [(None, 0), (Some(own), 0), (Some(MacAddress([6; 6])), 1)] {
        let (mut driver, wire) = net(0, |interface| interface.mac = mac);
        let frame = frame(60);
        driver.offer(TRANSMIT, &[&frame[..20], &frame[20..]], &[]);
        assert_eq!(driver.collect(TRANSMIT), Some(0));
        assert_eq!(sent(&wire), Some(frame));
        assert_eq!(driver.counts(["tx_spoofed_mac_count"]), [spoofed]);
    }
}

#[test]
fn each_queue_and_the_tap_have_their_own_counts() {
    jumpjack_telemetry::start_timing();
    let (mut driver, wire) = net(NO_MERGING, |_| {});
    for _ in 0..3 {
        driver.offer(TRANSMIT, &[&frame(30_000)], &[]);
    }
    driver.take_turn(false);
    let names = [
        "tx_count",
        "tx_queue_event_count",
        "tx_remaining_reqs_count",
        "rx_queue_event_count",
        "tap_write_agg.sum_us",
    ];
    assert!(matches!(driver.counts(names), [3, 1, 3, 0, (1..)]));

    driver.offer(RECEIVE, &[], &[2000]);
    wire.send(&frame(60)).unwrap();
    driver.take_turn(true);
    driver.device().take_wakeup();
    driver.take_turn(false);
    let names = [
        "rx_count",
        "rx_queue_event_count",
        "rx_tap_event_count",
        "no_tx_avail_buffer",
        "tx_queue_event_count",
    ];
    assert_eq!(driver.counts(names), [1, 1, 1, 1, 0]);
}

#[test]
fn a_tap_that_fails_is_counted_for_each_direction() {
    let (tap, wire) = Link::pair();
    let tap = Arc::new(tap);
    let mut driver = Driver::new(Net::new(Interface::new("eth0", tap.clone())), NO_MERGING);
    // A datagram socket gets an error when its peer turns away with messages unread.
    rustix::io::write(&*tap, b"unread").unwrap();
    rustix::net::connect_unspec(&wire).unwrap();
    driver.offer(RECEIVE, &[], &[2000]);
    driver.take_turn(true);
    assert_eq!(driver.counts(["tap_read_fails", "rx_count"]), [1, 0]);

    drop(wire);
    driver.offer(TRANSMIT, &[&frame(60)], &[]);
    assert_eq!(driver.collect(TRANSMIT), Some(0));
    assert_eq!(driver.counts(["tap_write_fails", "tx_count"]), [1, 0]);
}

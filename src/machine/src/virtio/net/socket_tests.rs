use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_DEVICE_FEATURES;

use super::tests::{NO_MERGING, RECEIVE, TRANSMIT, frame};
use super::*;
use crate::TokenBucket;
use crate::virtio::test_driver::Driver;

/// The other end keeps messages apart, though it has the type of a stream.
fn on_socket(declined: u32, change: impl FnOnce(&mut Interface)) -> (Driver, UnixStream) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net");
    let listener = rustix::net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    rustix::net::bind(&listener, &SocketAddrUnix::new(&path).unwrap()).unwrap();
    rustix::net::listen(&listener, 1).unwrap();
    let link = Link::open(&format!("unix:{}", path.display())).unwrap();
    let wire = rustix::net::accept_with(&listener, SocketFlags::NONBLOCK).unwrap();
    let mut interface = Interface::new("eth0", Arc::new(link));
    change(&mut interface);
    (Driver::new(Net::new(interface), declined), wire.into())
}

fn send(mut wire: &UnixStream, length: usize) {
    assert_eq!(wire.write(&frame(length)[HEADER_SIZE..]).unwrap(), length);
}

fn sent(mut wire: &UnixStream) -> Option<Vec<u8>> {
    let mut bytes = vec![0; LARGEST_FRAME];
    let length = wire.read(&mut bytes).ok()?;
    Some(bytes[..length].to_vec())
}

#[test]
fn frames_cross_without_a_header_and_no_offload_is_offered() {
    let (mut driver, wire) = on_socket(0, |_| {});
    assert_eq!(
        driver.get(VIRTIO_MMIO_DEVICE_FEATURES) & 0xff_ffff,
        NO_MERGING
    );
    let mut whole = frame(65_534);
    driver.offer(TRANSMIT, &[&whole[..5], &whole[5..]], &[]);
    assert_eq!(driver.collect(TRANSMIT), Some(0));
    assert!(sent(&wire).unwrap() == whole[HEADER_SIZE..]);

    let buffers = [0; 2].map(|_| driver.offer(RECEIVE, &[], &[40_000]));
    driver.write(buffers[0], &[0xff; HEADER_SIZE]);
    send(&wire, 65_534);
    assert_eq!(
        [0; 2].map(|_| driver.collect(RECEIVE)),
        [Some(40_000), Some(25_546)]
    );
    whole[10] = 2;
    assert!(driver.read(buffers[0], whole.len()) == whole);
}

#[test]
fn a_message_that_is_no_frame_or_does_not_fit_is_dropped() {
    let (mut driver, wire) = on_socket(NO_MERGING, |_| {});
    driver.offer(RECEIVE, &[], &[12, 1514]);
    for length in [0, 13, 1515, 70_000] {
        send(&wire, length);
        assert_eq!(driver.collect(RECEIVE), None);
    }
    send(&wire, 1514);
    assert_eq!(driver.collect(RECEIVE), Some(1526));
    assert_eq!(driver.counts(["rx_fails", "rx_count"]), [4, 1]);
}

#[test]
fn a_full_socket_holds_frames_back_and_each_is_paid_for_once() {
    const FRAMES: usize = 200;
    let (mut driver, wire) = on_socket(NO_MERGING, |interface| {
        interface.transmit_limit.ops = Some(TokenBucket {
            size: FRAMES as u64,
            refill_ms: 1 << 30,
            one_time_burst: 0,
        });
    });
    let whole = frame(65_000);
    for _ in 0..FRAMES {
        driver.offer(TRANSMIT, &[&whole], &[]);
    }
    for _ in 0..3 {
        driver.offer(RECEIVE, &[], &[2000]);
        send(&wire, 60);
        assert_eq!(driver.collect(RECEIVE), Some(72));
        assert!(driver.take_turn(false).on_host_room);
    }
    for _ in 0..FRAMES {
        assert_eq!(sent(&wire).map(|it| it.len()), Some(65_000));
        driver.take_turn(true);
    }
    assert!(!driver.take_turn(false).on_host_room);
    assert_eq!(
        driver.counts(["tx_fails", "tx_rate_limiter_throttled"]),
        [0, 0]
    );
}

#[test]
fn a_closed_socket_gives_its_last_frame_and_is_watched_no_more() {
    let (mut driver, wire) = on_socket(NO_MERGING, |_| {});
    driver.offer(TRANSMIT, &[&frame(60)], &[]);
    assert_eq!(driver.collect(TRANSMIT), Some(0));
    send(&wire, 60);
    drop(wire);
    for _ in 0..2 {
        driver.offer(RECEIVE, &[], &[2000]);
    }
    assert_eq!(
        (0..3)
            .filter_map(|_| driver.collect(RECEIVE))
            .sum::<usize>(),
        72
    );
    driver.offer(TRANSMIT, &[&frame(60)], &[]);
    assert_eq!(driver.collect(TRANSMIT), Some(0));
    let next = driver.take_turn(true);
    assert!(!next.on_host_event && !next.on_host_room);
    assert_eq!(driver.counts(["tx_fails", "tap_read_fails"]), [1, 0]);
}

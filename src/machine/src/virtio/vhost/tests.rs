use std::io::Write;

use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

use super::scripted::{driver_of, greeting, reply};
use super::*;
use crate::snapshot::schema::virtio::Queue;
use crate::virtio::test_driver::{Driver, rings};
use crate::virtio::transport::Transport;
use crate::virtio::worker::Turn;

fn pause(driver: &mut Driver) -> bool {
    driver
        .worker
        .take_turn(driver.transport.device(), Turn::default());
    !driver.worker.has_requests_in_flight()
}

#[test]
fn a_pause_waits_for_the_requests_that_a_stopped_back_end_still_owes() {
    let (mut driver, mut socket) = driver_of(&greeting(), false).unwrap();
    driver.take_turn(false);
    socket.write_all(&reply(11, [0_u32, 2].as_bytes())).unwrap();
    for answered in 0_u16..=2 {
        driver.write(rings(0)[2] + 2, answered.as_bytes());
        assert_eq!(pause(&mut driver), answered == 2);
    }
    let saved = driver.save().core.queues;
    assert!(matches!(
        saved[..],
        [Queue {
            next_available: 2,
            next_used: 2,
            ..
        }]
    ));
}

#[test]
fn the_guest_is_told_of_a_new_size() {
    let (mut driver, mut socket) = driver_of(&greeting(), false).unwrap();
    driver.take_turn(false);
    socket
        .write_all(&reply(24, &[2; 12 + CONFIG_SIZE]))
        .unwrap();
    (driver
        .device()
        .control(|it: &mut VhostDevice| it.wants_config = true))
    .unwrap();
    driver.take_turn(false);
    let seen = [VIRTIO_MMIO_CONFIG, VIRTIO_MMIO_INTERRUPT_STATUS].map(|it| driver.get(it));
    assert_eq!(seen, [0x0202_0202, VIRTIO_MMIO_INT_CONFIG]);
}

#[test]
fn the_guest_is_offered_only_what_the_back_end_has() {
    let (driver, _socket) = driver_of(&greeting(), false).unwrap();
    assert_eq!(driver.get(VIRTIO_MMIO_DEVICE_FEATURES), 0);
}

#[test]
fn a_back_end_that_hangs_up_stops_its_drive_and_holds_nothing_up() {
    let (mut driver, _socket) = driver_of(&greeting(), true).unwrap();
    driver.take_turn(false);
    assert!(!driver.is_stopped());
    driver.take_turn(true);
    assert!(driver.is_stopped() && pause(&mut driver));
    assert!(
        check(driver.device())
            .unwrap_err()
            .to_string()
            .contains("hung up")
    );
}

#[test]
fn a_reply_to_another_request_or_of_another_length_is_refused() {
    for wrong in [reply(2, &[0; 8]), reply(1, &[0; 9])] {
        let error = driver_of(&wrong, true).err().unwrap();
        assert!(
            error.to_string().contains("as the protocol demands"),
            "{error}"
        );
    }
}

use std::io::Write;

use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

use super::scripted::{driver_of, greeting, reply};
use super::*;
use crate::MachineConfig;
use crate::snapshot::schema::virtio::Queue;
use crate::virtio::test_driver::{Driver, machine, rings};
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

/// A driver that is up, whose back end has no configuration space and will start so many `queues`.
fn folder_driver(tag: &str, queues: usize) -> (Driver, UnixStream) {
    let features = reply(1, (1_u64 << 32 | 1 << 30).as_bytes());
    let (ours, mut theirs) = UnixStream::pair().unwrap();
    ours.set_nonblocking(true).unwrap();
    let replies = [
        features.clone(),
        reply(15, &[0; 8]),
        features.repeat(queues),
    ];
    theirs.write_all(&replies.concat()).unwrap();
    let folder = SharedFolder {
        tag: tag.into(),
        back_end: Arc::new(BackEnd::on(ours, Some(tag)).unwrap()),
    };
    let config = MachineConfig {
        shared_folders: vec![folder.clone()],
        ..machine()
    };
    (
        Driver::of(&config, Box::new(VhostDevice::folder(&folder)), 0),
        theirs,
    )
}

#[test]
fn a_folder_shows_its_tag_and_one_request_queue() {
    for tag in ["work", &"x".repeat(TAG_SIZE)] {
        let (driver, _socket) = folder_driver(tag, 0);
        let mut config = [0xff; 40];
        driver.device().read_config(0, &mut config);
        assert_eq!(config, format!("{tag:\0<36}\x01\0\0\0").as_bytes());
        assert_eq!(driver.get(VIRTIO_MMIO_DEVICE_ID), 26);
    }
}

#[test]
fn a_pause_waits_for_each_queue_of_a_folder() {
    let (mut driver, mut socket) = folder_driver("work", 2);
    driver.take_turn(false);
    for state in [[0_u32, 1], [1, 3]] {
        socket.write_all(&reply(11, state.as_bytes())).unwrap();
    }
    for (queue, answered) in [(0, 1_u16), (1, 3)] {
        assert!(!pause(&mut driver));
        driver.write(rings(queue)[2] + 2, answered.as_bytes());
    }
    assert!(pause(&mut driver));
    let queues = driver.save().core.queues;
    assert_eq!([0, 1].map(|it| queues[it].next_available), [1, 3]);
}

#[test]
fn a_queue_that_the_driver_has_not_set_up_is_not_lent() {
    let (mut driver, mut socket) = folder_driver("work", 1);
    driver.configure(0);
    driver.set(VIRTIO_MMIO_QUEUE_SEL, 0);
    driver.set(VIRTIO_MMIO_QUEUE_READY, 0);
    driver.start();
    socket.write_all(&reply(11, [1_u32, 0].as_bytes())).unwrap();
    socket.shutdown(std::net::Shutdown::Write).unwrap();
    driver.take_turn(false);
    assert!(driver.worker.has_requests_in_flight() && pause(&mut driver));
    assert_eq!(check(driver.device()), Ok(()));
}

//! What the core, drives, the entropy device and the balloon count.

use std::time::Duration;

use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_T_IN, VIRTIO_BLK_T_OUT};
use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

use super::balloon::BalloonDevice;
use super::block::Block;
use super::entropy::EntropyDevice;
use super::test_driver::{Driver, RAM};
use crate::bus::BusDevice;
use crate::log_budget::LogBudget;
use crate::{
    Balloon, Drive, Entropy, HugePages, MemoryMap, Metrics, RateLimit, Storage, TokenBucket,
};

impl Driver {
    /// These fields of the device's group, since the last call.
    pub fn counts<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        let mut metrics = Metrics::default();
        self.device().report(&mut metrics);
        let key = self.device().id().replace(' ', "_");
        let (_, counts) = metrics.groups().find(|(it, _)| *it == key).unwrap();
        names.map(|name| counts[name])
    }
}

fn disk(limit: RateLimit) -> Driver {
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(8 << 20).unwrap();
    let mut drive = Drive::new("d", Storage::open(file.path(), false).unwrap());
    drive.limit = limit;
    Driver::new(Block::new(drive), 0)
}

fn offer_read(driver: &mut Driver, length: usize) {
    driver.offer(0, &[[VIRTIO_BLK_T_IN, 0, 0, 0].as_bytes()], &[length + 1]);
}

fn operations(size: u64, refill_ms: u64) -> RateLimit {
    RateLimit {
        bandwidth: None,
        ops: Some(TokenBucket {
            size,
            refill_ms,
            one_time_burst: 0,
        }),
    }
}

#[test]
fn a_batch_is_one_queue_event_and_a_wakeup_for_nothing_finds_no_buffer() {
    let names = [
        "queue_event_count",
        "remaining_reqs_count",
        "no_avail_buffer",
    ];
    let mut driver = disk(RateLimit::default());
    (0..3).for_each(|_| offer_read(&mut driver, 512));
    for expected in [[1, 2 + 1, 0], [0, 0, 1]] {
        driver.device().take_wakeup();
        driver.take_turn(false);
        driver.drain();
        assert_eq!(driver.counts(names), expected);
    }
    driver.take_turn(false);
    assert_eq!(driver.counts(names), [0; 3]);
}

#[test]
fn only_a_stop_during_the_setup_is_a_failed_activation() {
    let names = ["event_fails", "activate_fails"];
    let mut driver = disk(RateLimit::default());
    driver.offer(0, &[&[0; 3]], &[]);
    driver.take_turn(false);
    assert_eq!(driver.counts(names), [1, 0]);
    for (register, value) in [(VIRTIO_MMIO_QUEUE_NUM, 3), (VIRTIO_MMIO_QUEUE_DESC_HIGH, 9)] {
        driver.configure(0);
        driver.set(register, value);
        driver.start();
        assert_eq!(driver.counts(names), [1, 1]);
    }
}

#[test]
fn a_read_past_the_configuration_and_a_write_to_it_are_failures() {
    let driver = disk(RateLimit::default());
    driver.get(VIRTIO_MMIO_CONFIG + 4);
    assert_eq!(driver.counts(["cfg_fails"]), [0]);
    driver.get(VIRTIO_MMIO_CONFIG + 200);
    driver.set(VIRTIO_MMIO_CONFIG, 1);
    driver.transport.write(VIRTIO_MMIO_CONFIG.into(), &[1]);
    assert_eq!(driver.counts(["cfg_fails"]), [3]);
}

#[test]
fn requests_beyond_those_in_flight_wait_for_the_engine() {
    let mut driver = disk(RateLimit::default());
    for (requests, waits) in [(32, false), (33, true)] {
        (0..requests).for_each(|_| offer_read(&mut driver, 512));
        for _ in 0..requests {
            while driver.collect(0).is_none() {}
        }
        assert_eq!(driver.counts(["io_engine_throttled_events"]) != [0], waits);
    }
}

#[test]
fn a_drive_is_timed_and_its_kind_has_only_the_total() {
    jumpjack_telemetry::start_timing();
    let mut driver = disk(RateLimit::default());
    offer_read(&mut driver, 4 << 20);
    let header = [VIRTIO_BLK_T_OUT, 0, 0, 0];
    driver.offer(0, &[header.as_bytes(), &vec![1; 1 << 20]], &[1]);
    driver.take_turn(false);
    driver.drain();
    let mut metrics = Metrics::default();
    driver.device().report(&mut metrics);
    for timing in ["read_agg", "write_agg"] {
        let times = |key| {
            let (_, counts) = metrics.groups().find(|(it, _)| *it == key).unwrap();
            ["min", "max", "sum"].map(|it| counts[&*format!("{timing}.{it}_us")])
        };
        let [.., total] = times("block_d");
        assert!(total > 0);
        assert_eq!(
            [times("block_d"), times("block")],
            [[total; 3], [0, 0, total]]
        );
    }
}

#[test]
fn the_end_of_a_wait_for_the_limiter_is_one_event() {
    let names = ["rate_limiter_throttled_events", "rate_limiter_event_count"];
    let mut driver = disk(operations(1, 1 << 30));
    (0..3).for_each(|_| offer_read(&mut driver, 512));
    driver.take_turn(false);
    assert!(matches!(driver.counts(names), [(1..), 0]));
    let lift = |block: &mut Block| block.update_limit(operations(0, 0));
    driver.device().control(lift).unwrap();
    driver.take_turn(false);
    assert_eq!(driver.counts(names), [0, 1]);
}

#[test]
fn the_entropy_device_counts_its_waits_and_its_stops() {
    let limit = operations(1, 100);
    let mut driver = Driver::new(EntropyDevice::new(Entropy { limit }), 0);
    for _ in 0..2 {
        driver.offer(0, &[], &[8]);
    }
    for _ in 0..2 {
        while driver.collect(0).is_none() {
            std::thread::sleep(Duration::from_millis(10));
        }
    }
    // On a busy machine the bucket may have filled in time for the second request.
    let names = ["entropy_rate_limiter_throttled", "rate_limiter_event_count"];
    let [throttled, released] = driver.counts(names);
    assert_eq!(released, throttled.min(1));
    driver.offer(0, &[&[0]], &[]);
    driver.take_turn(false);
    assert_eq!(driver.counts(["entropy_event_fails"]), [1]);
}

#[test]
fn statistics_that_end_in_a_part_of_an_entry_are_a_failed_update() {
    for (length, fails) in [(20, 0), (23, 1)] {
        let config = Balloon {
            statistics_interval_s: 60,
            ..Balloon::default()
        };
        let memory = MemoryMap::new(RAM >> 20).unwrap();
        let balloon = BalloonDevice::new(config, memory, HugePages::ForLoading).unwrap();
        let mut driver = Driver::new(balloon, 0);
        driver.offer(2, &[&vec![0; length]], &[]);
        driver.take_turn(false);
        assert_eq!(
            driver.counts(["stats_updates_count", "stats_update_fails"]),
            [1, fails]
        );
    }
}

#[test]
fn messages_beyond_the_budget_are_counted() {
    let mut budget = LogBudget::default();
    assert_eq!((0..1000).filter(|_| budget.allows()).count(), 10);
    // Other tests add to it.
    assert!(jumpjack_telemetry::logger::SUPPRESSED.take() >= 990);
}

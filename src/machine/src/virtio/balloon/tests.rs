use std::sync::atomic::Ordering;

use virtio_bindings::virtio_mmio::*;

use super::*;
use crate::virtio::test_driver::{Driver, RAM, WRITABLE};

const INFLATE: usize = 0;
const FAR: u64 = 32 << 20;

fn balloon(declined: u64) -> Driver {
    let config = Balloon {
        statistics_interval_s: 60,
        free_page_reporting: true,
        ..Balloon::default()
    };
    let device = BalloonDevice::new(
        config,
        MemoryMap::new(RAM >> 20).unwrap(),
        HugePages::ForLoading,
    )
    .unwrap();
    Driver::new(device, declined.try_into().unwrap())
}

/// The first byte of each of so many pages.
fn pages(driver: &Driver, start: u64, count: u64) -> Vec<u8> {
    (0..count)
        .map(|page| driver.read(start + page * PAGE, 1)[0])
        .collect()
}

#[test]
fn only_the_pages_given_up_are_dropped_and_never_the_monitors_own() {
    let mut driver = balloon(0);
    driver.write(FAR, &[1; 5 * 4096]);
    driver.write(0xd_d000, &[1]);
    let first = u32::try_from(FAR / PAGE).unwrap();
    driver.offer(
        INFLATE,
        &[[first + 4, first + 1, u32::MAX, 0xdd, first, first + 1].as_bytes()],
        &[],
    );
    assert_eq!(driver.collect(INFLATE), Some(0));
    assert_eq!(pages(&driver, FAR, 5), [0, 0, 1, 1, 0]);
    assert_eq!(pages(&driver, 0xd_d000, 1), [1]);
}

#[test]
fn the_reporting_queue_moves_up_without_statistics_and_drops_whole_pages_only() {
    for (declined, queue) in [(0, 3), (STATISTICS, 2)] {
        let mut driver = balloon(declined);
        driver.write(FAR, &[1; 4 * 4096]);
        driver.offer_raw(queue, &[(FAR + 1, 3 * 4096, WRITABLE, 0)]);
        assert_eq!(driver.collect(queue), Some(0));
        assert_eq!(pages(&driver, FAR, 4), [1, 0, 0, 1]);
    }
}

#[test]
fn statistics_are_read_at_once_and_asked_for_again_when_they_are_due() {
    let mut driver = balloon(0);
    let entry = |tag: u16, value: u64| [tag.as_bytes(), value.as_bytes()].concat();
    driver.offer(2, &[&entry(4, 1000), &entry(999, 1), &[5, 0, 1]], &[]);
    assert_eq!(driver.collect(2), None);
    driver.set(VIRTIO_MMIO_CONFIG + ACTUAL_PAGES, 7);
    let statistics = driver
        .device()
        .control(|balloon: &mut BalloonDevice| {
            balloon.statistics_read = Instant::now().checked_sub(Duration::from_secs(2));
            balloon.set_statistics_interval(1).unwrap();
            balloon.statistics().unwrap()
        })
        .unwrap();
    assert_eq!(
        (statistics.actual_pages, statistics.guest),
        (7, [("free_memory", 1000)].into())
    );
    assert_eq!(driver.collect(2), Some(0));
}

#[test]
fn a_new_target_is_announced_and_one_beyond_ram_is_refused() {
    let driver = balloon(0);
    let set = |mib| {
        driver
            .device()
            .control(|balloon: &mut BalloonDevice| balloon.set_target(mib))
            .unwrap()
    };
    assert!(set(65).is_err() && set(2).is_ok());
    assert_eq!(driver.interrupts.load(Ordering::SeqCst), 1);
    let registers = [
        VIRTIO_MMIO_CONFIG,
        VIRTIO_MMIO_CONFIG_GENERATION,
        VIRTIO_MMIO_INTERRUPT_STATUS,
    ];
    assert_eq!(
        registers.map(|register| driver.get(register)),
        [512, 1, VIRTIO_MMIO_INT_CONFIG]
    );
}

#[test]
fn hinted_pages_are_dropped_before_the_notification_returns_and_only_in_the_hosts_run() {
    const HINTS: usize = 2;
    let config = Balloon {
        free_page_hinting: true,
        ..Balloon::default()
    };
    let device = || {
        BalloonDevice::new(
            config,
            MemoryMap::new(RAM >> 20).unwrap(),
            HugePages::ForLoading,
        )
        .unwrap()
    };
    let mut driver = Driver::new(device(), 0);
    let host_cmd = |driver: &Driver| driver.get(VIRTIO_MMIO_CONFIG + 8);
    let is_dropped = |driver: &mut Driver, command: u32| {
        driver.write(FAR, &[1]);
        driver.offer(HINTS, &[command.as_bytes()], &[]);
        driver.offer_raw(HINTS, &[(FAR, 4096, WRITABLE, 0)]);
        driver.set(VIRTIO_MMIO_QUEUE_NOTIFY, 2);
        driver.read(FAR, 1) == [0]
    };
    assert!(!is_dropped(&mut driver, 0));
    for (run, acknowledges, after) in [(2, true, 1), (3, false, 3)] {
        let start = |it: &mut BalloonDevice| it.start_hinting(acknowledges);
        driver.device().control(start).unwrap().unwrap();
        assert_eq!(host_cmd(&driver), run);
        assert_eq!(
            [run - 1, run, 0].map(|it| is_dropped(&mut driver, it)),
            [false, true, false]
        );
        assert_eq!(host_cmd(&driver), after);
    }
    driver.restore_into(device()).unwrap();
    assert!(host_cmd(&driver) == 1 && !is_dropped(&mut driver, 3));
}

use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use tempfile::NamedTempFile;
use virtio_bindings::virtio_blk::*;
use virtio_bindings::virtio_mmio::*;
use zerocopy::IntoBytes;

use super::storage::{Completion, Engine, Operation, Place, Tag};
use super::*;
use crate::virtio::test_driver::{Descriptor, Driver, NEXT, RAM, WRITABLE};
use crate::{Drive, RateLimit};

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

fn disk(read_only: bool) -> (Driver, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, [9; 4096]).unwrap();
    let drive = Drive::new("d", Storage::open(file.path(), read_only).unwrap());
    (Driver::new(Block::new(drive), 0), file)
}

pub(super) fn header(kind: u32, sector: u64) -> Vec<u8> {
    [[kind, 0].as_bytes(), sector.as_bytes()].concat()
}

/// Returns the status and the data.
fn ask(driver: &mut Driver, kind: u32, sector: u64, data: &[u8], room: usize) -> (u8, Vec<u8>) {
    let answer = driver.offer(0, &[&header(kind, sector), data], &[room, 1]);
    driver.take_turn(true);
    driver.drain();
    driver.collect(0).expect("an answer");
    let mut bytes = driver.read(answer, room + 1);
    (bytes.pop().unwrap(), bytes)
}

#[test]
fn a_request_may_be_cut_into_buffers_anywhere() {
    let (mut driver, file) = disk(false);
    let request = [header(VIRTIO_BLK_T_OUT, 7), vec![1; 512]].concat();
    driver.offer(0, &[&request[..3], &request[3..100], &request[100..]], &[1]);
    assert_eq!(driver.collect(0), Some(1));
    assert_eq!(
        std::fs::read(&file).unwrap(),
        [vec![9; 3584], vec![1; 512]].concat()
    );

    let answer = driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 6)], &[5, 1020]);
    assert_eq!(driver.collect(0), Some(1025));
    assert_eq!(
        driver.read(answer, 1025),
        [vec![9; 512], vec![1; 512], vec![OK]].concat()
    );
    assert_eq!(driver.interrupts.load(Ordering::SeqCst), 2);
}

#[test]
fn a_wrong_request_fails_and_changes_nothing() {
    let (mut driver, file) = disk(false);
    for (sector, length) in [
        (8, 512),
        (7, 1024),
        (0, 511),
        (u64::MAX, 512),
        (1 << 55, 512),
    ] {
        assert_eq!(
            ask(&mut driver, VIRTIO_BLK_T_OUT, sector, &vec![1; length], 0).0,
            IO_ERROR
        );
        assert_eq!(
            ask(&mut driver, VIRTIO_BLK_T_IN, sector, &[], length),
            (IO_ERROR, vec![0; length])
        );
    }
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[1; 512], 0).0,
        IO_ERROR
    );
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &[1; 16], 0).0,
        UNSUPPORTED
    );
    assert_eq!(std::fs::read(&file).unwrap(), [9; 4096]);

    let (mut driver, file) = disk(true);
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0,
        IO_ERROR
    );
    assert_eq!(std::fs::read(&file).unwrap(), [9; 4096]);
}

/// An engine whose operations finish when the test says so.
#[derive(Default, Clone)]
struct Manual(Arc<Mutex<Book>>);

#[derive(Default)]
struct Book {
    /// The initial of each operation.
    submitted: String,
    tags: Vec<Tag>,
    finished: Vec<Completion>,
}

impl Engine for Manual {
    fn submit(&mut self, tag: Tag, operation: Operation) {
        let mut book = self.0.lock().unwrap();
        book.tags.push(tag);
        book.submitted.push(match operation {
            Operation::Read { .. } => 'r',
            Operation::Write { .. } => 'w',
            Operation::Flush => 'f',
            Operation::Discard { .. } => 'd',
        });
    }

    fn complete(&mut self, completions: &mut Vec<Completion>) {
        completions.append(&mut self.0.lock().unwrap().finished);
    }

    fn deadline(&self) -> Option<Instant> {
        None
    }
}

impl Manual {
    fn with_driver(declined: u32) -> (Self, Driver) {
        let engine = Self::default();
        let for_drive = engine.clone();
        let storage = Storage {
            size: 1 << 40,
            is_read_only: false,
            can_discard: true,
            lease: None,
            place: Place::Nowhere,
            new_engine: Arc::new(move || Box::new(for_drive.clone())),
        };
        (
            engine,
            Driver::new(Block::new(Drive::new("d", storage)), declined),
        )
    }

    fn submitted(&self) -> String {
        self.0.lock().unwrap().submitted.clone()
    }

    fn finish(&self, number: usize, result: io::Result<()>) {
        let mut book = self.0.lock().unwrap();
        let tag = book.tags[number];
        book.finished.push((tag, result));
    }
}

#[test]
fn many_requests_are_in_flight_and_each_is_answered_when_it_finishes() {
    let (engine, mut driver) = Manual::with_driver(0);
    let statuses: Vec<_> = (1..=40)
        .map(|sectors| 512 * sectors)
        .map(|size| driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[size + 1]) + size as u64)
        .collect();
    assert_eq!((driver.collect(0), engine.submitted().len()), (None, 32));
    engine.finish(7, Ok(()));
    engine.finish(2, Err(io::ErrorKind::StorageFull.into()));
    assert_eq!(
        [(); 3].map(|()| driver.collect(0)),
        [Some(8 * 512 + 1), Some(1), None]
    );
    assert_eq!(driver.read(statuses[2], 1), [IO_ERROR]);
    assert_eq!(engine.submitted().len(), 34);
}

#[test]
fn a_driver_without_the_flush_feature_gets_a_flush_after_each_write() {
    let (engine, mut driver) = Manual::with_driver(1 << VIRTIO_BLK_F_FLUSH);
    let status = driver.offer(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[1; 512]], &[1]);
    driver.take_turn(true);
    engine.finish(0, Ok(()));
    assert_eq!((driver.collect(0), &*engine.submitted()), (None, "wf"));
    engine.finish(1, Err(io::ErrorKind::StorageFull.into()));
    assert_eq!(
        (driver.collect(0), driver.read(status, 1)),
        (Some(1), vec![IO_ERROR])
    );
}

#[test]
fn only_a_discard_of_one_range_inside_the_drive_reaches_the_storage() {
    let (engine, mut driver) = Manual::with_driver(0);
    let range = |sector: u64, sectors: u32, flags: u32| {
        [sector.as_bytes(), [sectors, flags].as_bytes()].concat()
    };
    for (data, status) in [
        (range((1 << 31) - 1, 2, 0), IO_ERROR),
        (range(0, u32::MAX, 0), IO_ERROR),
        (vec![0; 15], IO_ERROR),
        (range(0, 1, 1), UNSUPPORTED),
        (range(0, 1, 0).repeat(2), UNSUPPORTED),
    ] {
        assert_eq!(
            ask(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &data, 0).0,
            status
        );
    }
    driver.offer(
        0,
        &[
            &header(VIRTIO_BLK_T_DISCARD, 0),
            &range((1 << 31) - 1, 1, 0),
        ],
        &[1],
    );
    driver.take_turn(true);
    assert_eq!(engine.submitted(), "d");
}

#[test]
fn a_reset_waits_for_the_requests_in_flight_and_answers_none_of_them() {
    let (engine, mut driver) = Manual::with_driver(0);
    let status = driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]) + 512;
    driver.write(status, &[0xff]);
    driver.take_turn(true);
    let transport = driver.transport.clone();
    let vcpu = thread::spawn(move || {
        crate::bus::BusDevice::write(&*transport, VIRTIO_MMIO_STATUS.into(), &[0; 4])
    });
    while driver.get(VIRTIO_MMIO_STATUS) != 0 {
        thread::yield_now();
    }
    thread::sleep(Duration::from_millis(20));
    assert!(!vcpu.is_finished());
    engine.finish(0, Ok(()));
    assert_eq!(driver.collect(0), None);
    vcpu.join().unwrap();
    assert_eq!(driver.read(status, 1), [0xff]);
}

#[test]
fn the_hosts_flush_follows_the_requests_in_flight_and_holds_new_ones_back() {
    let (engine, mut driver) = Manual::with_driver(0);
    driver.offer(0, &[&header(VIRTIO_BLK_T_OUT, 0), &[1; 512]], &[1]);
    driver.take_turn(true);
    let transport = driver.transport.clone();
    let main =
        thread::spawn(move || flush(crate::virtio::transport::Transport::device(&*transport)));
    while driver
        .device()
        .with(|block: &mut Block| matches!(block.drain, Drain::Off))
    {
        thread::yield_now();
    }
    driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]);
    assert_eq!((driver.collect(0), &*engine.submitted()), (None, "w"));
    engine.finish(0, Ok(()));
    assert_eq!((driver.collect(0), &*engine.submitted()), (Some(1), "wf"));
    engine.finish(1, Err(io::ErrorKind::StorageFull.into()));
    driver.take_turn(true);
    assert_eq!(
        main.join().unwrap().unwrap_err().kind(),
        ErrorKind::Exhausted
    );
    driver.take_turn(true);
    assert_eq!(engine.submitted(), "wfr");
}

#[test]
fn a_broken_chain_stops_the_device_until_it_is_reset() {
    let chains: [&[Descriptor]; 6] = [
        &[(0x9000, 16, NEXT, 1), (0x9100, 1, WRITABLE | NEXT, 1)],
        &[(0x9000, 16, NEXT, 256)],
        &[(0x9000, 16, NEXT, 1), (RAM - 1, 2, WRITABLE, 0)],
        &[(0x9100, 1, WRITABLE | NEXT, 1), (0x9000, 16, 0, 0)],
        &[(0x9000, 15, NEXT, 1), (0x9100, 1, WRITABLE, 0)],
        &[(0x9000, 16, 0, 0)],
    ];
    for chain in chains {
        let (mut driver, _file) = disk(false);
        driver.offer_raw(0, chain);
        driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]);
        assert_eq!(
            [(); 2].map(|()| driver.collect(0)),
            [None, None],
            "{chain:x?}"
        );
        assert!(driver.is_stopped());

        driver.configure(0);
        driver.start();
        assert_eq!(
            ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512),
            (OK, vec![9; 512])
        );
    }
}

#[test]
fn a_queue_is_checked_once_and_then_keeps_its_shape() {
    let (mut driver, _file) = disk(false);
    driver.set(VIRTIO_MMIO_QUEUE_NUM, 1);
    driver.set(VIRTIO_MMIO_QUEUE_DESC_HIGH, 1);
    assert_eq!(ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 512).0, OK);

    for (register, value) in [
        (VIRTIO_MMIO_QUEUE_NUM, 3),
        (VIRTIO_MMIO_QUEUE_NUM, 512),
        (VIRTIO_MMIO_QUEUE_USED_HIGH, 1),
        (VIRTIO_MMIO_QUEUE_DESC_LOW, 8),
    ] {
        driver.configure(0);
        driver.set(register, value);
        driver.start();
        assert!(driver.is_stopped(), "{register:#x} = {value}");
    }
}

proptest! {
    #[test]
    fn no_descriptors_or_register_writes_crash_the_device_or_resize_the_disk(
        chain in prop::collection::vec((prop_oneof![0..0x4000_u64, any::<u64>()], prop_oneof![0..2048_u32, any::<u32>()], 0..8_u16, 0..5_u16), 1..5),
        writes in prop::collection::vec((0..0x48_u32, prop_oneof![0..16_u32, any::<u32>()]), 0..8),
    ) {
        let (mut driver, file) = disk(false);
        driver.offer_raw(0, &chain);
        for (register, value) in writes {
            driver.collect(0);
            driver.set(4 * register, value);
            driver.get(4 * register);
        }
        driver.collect(0);
        prop_assert_eq!(file.as_file().metadata().unwrap().len(), 4096);
    }
}

#[test]
fn a_throttled_request_is_served_once_by_a_restored_device() {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, [0; 1024]).unwrap();
    let mut drive = Drive::new("d", Storage::open(file.path(), false).unwrap());
    drive.limit.bandwidth = Some(crate::TokenBucket {
        size: 512,
        refill_ms: 1 << 30,
        one_time_burst: 0,
    });
    let mut driver = Driver::new(Block::new(drive.clone()), 0);
    for sector in 0..2 {
        driver.offer(0, &[&header(VIRTIO_BLK_T_OUT, sector), &[1; 512]], &[1]);
    }
    assert_eq!([driver.collect(0), driver.collect(0)], [Some(1), None]);
    std::fs::write(&file, [0; 1024]).unwrap();

    driver.restore_into(Block::new(drive)).unwrap();
    assert_eq!(driver.collect(0), None);
    let off = RateLimit {
        bandwidth: Some(Default::default()),
        ops: None,
    };
    driver
        .device()
        .control(|block: &mut Block| block.update_limit(off))
        .unwrap();
    assert_eq!([driver.collect(0), driver.collect(0)], [Some(1), None]);
    assert_eq!(std::fs::read(&file).unwrap(), [[0; 512], [1; 512]].concat());
}

#[test]
fn the_state_of_another_kind_of_device_is_refused() {
    let (mut driver, _file) = disk(false);
    let entropy = crate::virtio::entropy::EntropyDevice::new(Default::default());
    assert!(driver.restore_into(entropy).is_err());
}

#[test]
fn a_ring_reads_writes_and_flushes_and_fails_past_the_end_of_a_file_that_shrank() {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, [9; 4096]).unwrap();
    let mut drive = Drive::new("d", Storage::open(file.path(), false).unwrap());
    drive.ring = Some(IoRing::new().unwrap());
    let mut driver = Driver::new(Block::new(drive), 0);
    assert_eq!(ask(&mut driver, VIRTIO_BLK_T_OUT, 1, &[1; 512], 0).0, OK);
    let flushes = [0; 3].map(|_| driver.offer(0, &[&header(VIRTIO_BLK_T_FLUSH, 0)], &[1]));
    flushes
        .iter()
        .for_each(|&status| driver.write(status, &[7]));
    driver.take_turn(true);
    driver.drain();
    assert_eq!(
        flushes.map(|status| (driver.collect(0), driver.read(status, 1)[0])),
        [(Some(1), OK); 3]
    );
    let expected = [[9; 512], [1; 512]].concat();
    assert_eq!(
        ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 1024),
        (OK, expected)
    );
    file.as_file().set_len(700).unwrap();
    assert_eq!(ask(&mut driver, VIRTIO_BLK_T_IN, 0, &[], 1024).0, IO_ERROR);
}

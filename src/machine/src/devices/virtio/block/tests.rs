use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};

use proptest::prelude::*;
use tempfile::NamedTempFile;
use virtio_bindings::virtio_mmio::*;

use super::*;
use crate::devices::virtio::test_driver::{Descriptor, Driver, NEXT, RAM, WRITABLE};

const OK: u8 = 0;
const IO_ERROR: u8 = 1;
const UNSUPPORTED: u8 = 2;

fn disk(read_only: bool) -> (Driver, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, [9; 4096]).unwrap();
    let drive = Drive::new("d", FileBackend::open(file.path(), read_only).unwrap());
    (Driver::new(Block::new(drive), 0), file)
}

fn header(kind: u32, sector: u64) -> Vec<u8> {
    [[kind, 0].as_bytes(), sector.as_bytes()].concat()
}

/// Returns the status and the data.
fn ask(driver: &mut Driver, kind: u32, sector: u64, data: &[u8], room: usize) -> (u8, Vec<u8>) {
    let answer = driver.offer(0, &[&header(kind, sector), data], &[room, 1]);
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

/// Records its calls; its second flush fails.
struct Recorder(Arc<Mutex<String>>);

impl BlockBackend for Recorder {
    fn size(&self) -> u64 {
        4096
    }

    fn is_read_only(&self) -> bool {
        false
    }

    fn read(&self, _: u64, _: &mut Buffers) -> io::Result<()> {
        unreachable!()
    }

    fn write(&self, _: u64, _: &mut Buffers) -> io::Result<()> {
        self.0.lock().unwrap().push('w');
        Ok(())
    }

    fn flush(&self) -> io::Result<()> {
        let mut calls = self.0.lock().unwrap();
        let is_first = !calls.contains('f');
        calls.push('f');
        if is_first {
            Ok(())
        } else {
            Err(io::ErrorKind::StorageFull.into())
        }
    }
}

#[test]
fn a_flush_gives_the_hosts_answer_and_a_driver_without_flush_gets_one_after_each_write() {
    let recorded = |declined| {
        let calls = Arc::new(Mutex::new(String::new()));
        let drive = Drive {
            cache: CacheMode::Writeback,
            ..Drive::new("d", Recorder(calls.clone()))
        };
        (Driver::new(Block::new(drive), declined), calls)
    };
    let (mut driver, calls) = recorded(0);
    assert_eq!(ask(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0, OK);
    assert_eq!(
        [(); 2].map(|()| ask(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[], 0).0),
        [OK, IO_ERROR]
    );
    assert_eq!(*calls.lock().unwrap(), "wff");

    let (mut driver, calls) = recorded(1 << VIRTIO_BLK_F_FLUSH);
    assert_eq!(
        [(); 2].map(|()| ask(&mut driver, VIRTIO_BLK_T_OUT, 0, &[1; 512], 0).0),
        [OK, IO_ERROR]
    );
    assert_eq!(*calls.lock().unwrap(), "wfwf");
}

struct SlowDisk(Arc<Mutex<usize>>);

impl BlockBackend for SlowDisk {
    fn size(&self) -> u64 {
        1 << 40
    }

    fn is_read_only(&self) -> bool {
        true
    }

    fn read(&self, _: u64, _: &mut Buffers) -> io::Result<()> {
        std::thread::sleep(std::time::Duration::from_millis(25));
        *self.0.lock().unwrap() += 1;
        Ok(())
    }

    fn write(&self, _: u64, _: &mut Buffers) -> io::Result<()> {
        unreachable!()
    }

    fn flush(&self) -> io::Result<()> {
        unreachable!()
    }
}

#[test]
fn a_slow_disk_gives_way_after_each_request() {
    let reads = Arc::new(Mutex::new(0));
    let mut driver = Driver::new(Block::new(Drive::new("d", SlowDisk(reads.clone()))), 0);
    for _ in 0..3 {
        driver.offer(0, &[&header(VIRTIO_BLK_T_IN, 0)], &[513]);
    }
    for turn in 1..=3 {
        assert!(driver.collect(0).is_some());
        assert_eq!(*reads.lock().unwrap(), turn);
    }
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
    let mut drive = Drive::new("d", FileBackend::open(file.path(), false).unwrap());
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
        .transport
        .with_device(|block: &mut Block| block.update_limit(off));
    assert_eq!([driver.collect(0), driver.collect(0)], [Some(1), None]);
    assert_eq!(std::fs::read(&file).unwrap(), [[0; 512], [1; 512]].concat());
}

#[test]
fn the_state_of_another_kind_of_device_is_refused() {
    let (mut driver, _file) = disk(false);
    let entropy = crate::devices::virtio::entropy::EntropyDevice::new(Default::default());
    assert!(driver.restore_into(entropy).is_err());
}

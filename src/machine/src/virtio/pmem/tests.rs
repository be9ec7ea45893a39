use std::fs;

use tempfile::NamedTempFile;

use super::*;
use crate::TokenBucket;
use crate::virtio::test_driver::Driver;

fn pmem(length: usize, read_only: bool) -> (Pmem, NamedTempFile) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, vec![9; length]).unwrap();
    (
        Pmem::new("p", PmemFile::open(file.path(), read_only).unwrap()),
        file,
    )
}

#[test]
fn waiting_flushes_share_one_charge_of_the_whole_size_and_the_next_waits() {
    let (mut pmem, _file) = pmem(2 << 20, false);
    pmem.limit.bandwidth = Some(TokenBucket {
        size: 3 << 20,
        refill_ms: 1 << 30,
        one_time_burst: 0,
    });
    let mut driver = Driver::new(PmemDevice::new(pmem.clone()), 0);
    let statuses = [FLUSH, 7, FLUSH].map(|kind| driver.offer(0, &[kind.as_bytes()], &[4]));
    statuses
        .iter()
        .for_each(|&status| driver.write(status, &[1; 4]));
    assert_eq!([0; 3].map(|_| driver.collect(0)), [Some(4); 3]);
    assert_eq!(
        statuses.map(|it| driver.read(it, 4)),
        [[0; 4], [0xff; 4], [0; 4]]
    );
    driver.offer(0, &[FLUSH.as_bytes()], &[4]);
    assert!(driver.collect(0).is_none() && driver.take_turn(true).deadline.is_some());
    driver.restore_into(PmemDevice::new(pmem)).unwrap();
    assert_eq!(driver.collect(0), None);
}

#[test]
fn a_request_without_a_type_or_a_status_stops_the_device() {
    for (request, room) in [(&[0_u8; 3][..], 4), (&[0; 4], 3)] {
        let mut driver = Driver::new(PmemDevice::new(pmem(1, true).0), 0);
        driver.offer(0, &[request], &[room]);
        assert!(driver.collect(0).is_none() && driver.is_stopped());
    }
}

#[test]
fn only_a_file_that_the_guest_can_write_to_grows_to_what_the_guest_sees() {
    for (read_only, length) in [(true, 5000), (false, 2 << 20)] {
        let (pmem, file) = pmem(5000, read_only);
        assert_eq!(
            (pmem.file.size(), pmem.file.view().unwrap().length),
            (2 << 20, length)
        );
        let bytes = fs::read(&file).unwrap();
        assert!(bytes.len() as u64 == length && bytes[..5000] == [9; 5000]);
    }
}

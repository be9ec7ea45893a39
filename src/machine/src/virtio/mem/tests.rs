use super::*;
use crate::MachineConfig;
use crate::virtio::test_driver::{Driver, WRITABLE, machine};

const START: u64 = 4 << 30;
const BLOCK: u64 = 2 << 20;

fn device() -> MemDevice {
    MemDevice::new(PhysAddr(START), MemoryHotplug::new(256, 2, 128).unwrap())
}

fn driver(requested_mib: u32) -> Driver {
    let mut device = device();
    device.request_mib(requested_mib).unwrap();
    let memory_hotplug = Some(device.shape);
    Driver::of(
        &MachineConfig {
            memory_hotplug,
            ..machine()
        },
        Box::new(device),
        0,
    )
}

/// Returns the response's type, and the state.
fn ask(driver: &mut Driver, kind: u16, address: u64, blocks: u16) -> [u16; 2] {
    let response = driver.offer(
        0,
        &[[kind.into(), address, blocks.into()].as_bytes()],
        &[10],
    );
    assert_eq!(driver.collect(0), Some(10));
    [0, 8].map(|offset| driver.read(response + offset, 1)[0].into())
}

#[test]
fn a_guest_plugs_no_more_than_is_requested_and_nothing_outside_the_region() {
    let mut driver = driver(6);
    assert_eq!(ask(&mut driver, PLUG, START + 63 * BLOCK, 2)[0], ACK);
    assert_eq!(ask(&mut driver, PLUG, START, 2)[0], NACK);
    let wrong = [
        (START + 1, 1),
        (START - BLOCK, 1),
        (START + 127 * BLOCK, 2),
        (START, 0),
        (!0 << 21, u16::MAX),
    ];
    for (address, blocks) in wrong {
        let responses =
            [PLUG, UNPLUG, STATE].map(|kind| ask(&mut driver, kind, address, blocks)[0]);
        assert_eq!(responses, [ERROR; 3], "{address:#x} {blocks}");
    }
    assert_eq!(ask(&mut driver, PLUG, START + 64 * BLOCK, 1)[0], ERROR);
    assert_eq!(ask(&mut driver, UNPLUG, START + 64 * BLOCK, 2)[0], ERROR);
    driver.restore_into(device()).unwrap();
    let states = [61, 62, 63].map(|block| ask(&mut driver, STATE, START + block * BLOCK, 2));
    assert_eq!(states, [[ACK, UNPLUGGED], [ACK, MIXED], [ACK, PLUGGED]]);
    assert_eq!(
        driver.device().control(|it: &mut MemDevice| it.sizes_mib()),
        Ok([4, 6])
    );
}

#[test]
fn an_unplugged_block_loses_its_bytes_and_is_in_no_snapshot() {
    let mut driver = driver(4);
    ask(&mut driver, PLUG, START, 2);
    (0..2).for_each(|block| driver.write(START + block * BLOCK, &[1]));
    assert_eq!(ask(&mut driver, UNPLUG, START + BLOCK, 1)[0], ACK);
    assert_eq!(
        [0, 1].map(|block| driver.read(START + block * BLOCK, 1)[0]),
        [1, 0]
    );
    let last_saved = driver.memory.used_pages().runs().last().unwrap().end;
    assert!(((64 << 20) + 1..=66 << 20).contains(&last_saved));
    assert_eq!(ask(&mut driver, UNPLUG_ALL, 0, 0)[0], ACK);
    assert_eq!(driver.read(START, 1), [0]);
    assert!(
        driver
            .memory
            .used_pages()
            .runs()
            .all(|run| run.end <= 64 << 20)
    );
}

#[test]
fn a_buffer_that_touches_an_unplugged_block_stops_its_device() {
    let mut driver = driver(2);
    ask(&mut driver, PLUG, START, 1);
    assert!(driver.memory.slice(START, to_usize(BLOCK)).is_some());
    driver.offer_raw(0, &[(START + BLOCK - 4, 10, WRITABLE, 0)]);
    assert!(driver.collect(0).is_none() && driver.is_stopped());
}

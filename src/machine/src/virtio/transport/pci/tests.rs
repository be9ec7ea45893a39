use super::*;
use crate::virtio::test_pci::{BAR, MSIX_CAPABILITY, MSIX_ENABLE, TestBus};

const MESSAGE: (u64, u32) = (0xfee0_0000, 0x41);
const VECTOR_CONTROL: u64 = BAR + 0x201c;
const STATUS: u64 = 0x14;

fn started() -> TestBus {
    let bus = TestBus::new();
    bus.start();
    bus
}

#[test]
fn the_bus_has_a_host_bridge_and_the_device_and_only_their_writable_bits_change() {
    let bus = TestBus::new();
    assert_eq!(bus.config(0, 8) >> 16, 0x0600);
    assert_eq!(
        [1, 2, 31].map(|slot| bus.config(slot, 0)),
        [0x1044_1af4, !0, !0]
    );
    let dump = || {
        (0..64)
            .map(|dword| bus.config(1, 4 * dword))
            .collect::<Vec<_>>()
    };
    let before = dump();
    (0..64).for_each(|dword| bus.set_config(4 * dword, !0));
    let changed = (0..)
        .step_by(4)
        .zip(before.into_iter().zip(dump()))
        .filter(|(_, (old, new))| old != new);
    let offsets: Vec<_> = changed.map(|it| it.0).collect();
    assert_eq!(offsets, [0x04, 0x10, 0x3c, 0x88, 0x8c, 0x90, 0x94, 0x98]);
    assert_eq!(bus.config(1, 0x10), !(BAR_SIZE - 1));
}

#[test]
fn the_registers_and_the_doorbell_follow_the_bar_until_the_device_is_gone() {
    let (bus, elsewhere) = (started(), 0x8000_0000);
    let state = || {
        (
            bus.get(BAR + STATUS, 1),
            bus.get(elsewhere + STATUS, 1),
            lock(&bus.kvm.doorbells).clone(),
        )
    };
    assert_eq!(state(), (15, 0, vec![BAR + 0x1000]));
    bus.set_config(0x10, to_u32(elsewhere));
    assert_eq!(state(), (0, 15, vec![elsewhere + 0x1000]));
    bus.set_config(0x04, 0);
    assert_eq!(state(), (0, 0, vec![]));
    bus.set_config(0x04, 2);
    bus.pci.remove(PciSlot::new(1).unwrap());
    // A vCPU may still be in the middle of an access.
    bus.transport.write_config(0x10, &to_u32(BAR).to_le_bytes());
    assert_eq!((state(), bus.config(1, 0)), ((0, 0, vec![]), !0));
}

#[test]
fn a_masked_message_stays_pending_through_a_snapshot_and_comes_once() {
    let bus = started();
    assert_eq!(bus.request(), [MESSAGE]);
    bus.set(VECTOR_CONTROL, 4, 1);
    assert_eq!([bus.request(), bus.request()].concat(), []);
    let bus = bus.moved();
    assert_eq!((bus.messages(), bus.get(BAR + 0x3000, 8)), (vec![], 2));
    bus.set_config(MSIX_CAPABILITY, MSIX_ENABLE | 1 << 30);
    bus.set(VECTOR_CONTROL, 4, 0);
    assert_eq!(bus.messages(), []);
    bus.set_config(MSIX_CAPABILITY, MSIX_ENABLE);
    assert_eq!(
        (bus.messages(), bus.get(BAR + 0x3000, 8)),
        (vec![MESSAGE], 0)
    );
    assert_eq!(bus.request(), [MESSAGE]);
}

#[test]
fn a_vector_that_the_table_lacks_reads_back_as_none_and_sends_nothing() {
    let bus = started();
    bus.set(BAR + 0x1a, 2, 2);
    assert_eq!((bus.get(BAR + 0x1a, 2), bus.request()), (0xffff, vec![]));
}

#[test]
fn without_msix_a_read_of_the_isr_status_shows_an_answer_once() {
    let bus = started();
    bus.set_config(MSIX_CAPABILITY, 0);
    assert_eq!(
        (bus.request(), [0; 2].map(|_| bus.get(BAR + 0x100, 1))),
        (vec![], [1, 0])
    );
}

#[test]
fn the_registers_can_be_reached_through_configuration_space() {
    let bus = started();
    bus.set_config(0x8c, 0x14);
    bus.set_config(0x90, 1);
    assert_eq!(bus.config(1, 0x94), 15);
    bus.set_config(0x94, 0);
    assert_eq!(bus.get(BAR + STATUS, 1), 0);
}

#[test]
fn a_guest_can_eject_only_what_the_host_wants_back_and_then_cannot_find_it() {
    let (bus, slot) = (started(), PciSlot::new(1).unwrap());
    let eject_all = || bus.buses.ports.write(0x618, &[0xff; 4]);
    eject_all();
    assert!(!bus.pci.hot_plug().is_ejected(slot) && bus.config(1, 0) != !0);
    bus.pci.hot_plug().ask_back(slot);
    eject_all();
    assert!(bus.pci.hot_plug().is_ejected(slot) && bus.config(1, 0) == !0);
    assert_ne!(bus.config(0, 0), !0);
}

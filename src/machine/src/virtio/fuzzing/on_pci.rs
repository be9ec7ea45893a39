//! The PCI bus's fuzz target. The input is a list of accesses to its ports and to a device's BAR.

use arbitrary::{Result, Unstructured};

use super::MAX_MOVES;
use crate::pci::{CONFIG_PORT, HOT_PLUG_PORT, PciSlot};
use crate::snapshot::schema::virtio::Attached;
use crate::virtio::test_pci::{BAR, TestBus};
use crate::virtio::transport::Transport;

/// Plays the accesses against a device that is up. Says whether it sent any message.
pub fn pci(bytes: &[u8]) -> bool {
    let (mut input, mut bus, mut has_sent) = (Unstructured::new(bytes), TestBus::new(), false);
    bus.start();
    for _ in 0..MAX_MOVES {
        if input.is_empty() || play(&mut bus, &mut input).is_err() {
            break;
        }
        has_sent |= !bus.request().is_empty();
    }
    bus.start();
    bus.messages();
    assert_eq!(bus.request().len(), 1, "a reset brings the device back");
    bus.pci.remove(PciSlot::new(1).expect("it is a slot"));
    assert!(
        crate::lock(&bus.kvm.doorbells).is_empty(),
        "it leaves nothing in KVM"
    );
    has_sent
}

fn play(bus: &mut TestBus, input: &mut Unstructured) -> Result<()> {
    let value: u64 = if input.arbitrary()? {
        input.arbitrary()?
    } else {
        input.int_in_range(0..=16)?
    };
    let (width, mut bytes) = (*input.choose(&[1, 2, 3, 4, 8])?, value.to_le_bytes());
    match input.int_in_range(0..=7)? {
        0 | 1 => {
            let offset = 4 * input.int_in_range(0..=63)?;
            bus.config(input.int_in_range(0..=2)?, offset);
            bus.set_config(offset, crate::to_u32(value & 0xffff_ffff));
        }
        2 => {
            let port =
                *input.choose(&[CONFIG_PORT, HOT_PLUG_PORT])? + input.int_in_range(0..=11)?;
            bus.buses.ports.write(port.into(), &bytes[..width]);
            bus.buses.ports.read(port.into(), &mut bytes[..width]);
        }
        3..=5 => {
            let part = *input.choose(&[0, 0x100, 0x200, 0xfc0, 0x2000, 0x2fe0, 0x3fe0])?;
            let address = BAR + part + input.int_in_range(0..=0x40)?;
            bus.get(address, width);
            bus.set(address, width, value);
        }
        6 => *bus = bus.moved(),
        _ => bus.start(),
    }
    Ok(())
}

/// The state of a device that is up.
pub(crate) fn saved_on_pci() -> Attached {
    let bus = TestBus::new();
    bus.start();
    bus.save()
}

/// Puts `state` in a device, and uses that. Says whether it was taken.
pub(super) fn restore(state: &Attached) -> bool {
    let bus = TestBus::new();
    let is_taken = bus.transport.restore(state).is_ok();
    if is_taken {
        (0..0x40).for_each(|offset| _ = [1, 2, 4].map(|width| bus.get(BAR + offset, width)));
        bus.request();
    }
    is_taken
}

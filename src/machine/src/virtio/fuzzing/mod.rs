//! The devices' fuzz targets. The input is a list of moves by a driver and by the host.

mod host;
mod on_pci;
mod requests;

use arbitrary::{Result, Unstructured};
use host::Host;
pub use on_pci::pci;
pub(crate) use on_pci::saved_on_pci;
use virtio_bindings::virtio_mmio::VIRTIO_MMIO_STATUS;

use super::test_driver::{Descriptor, Driver, RAM};
use crate::snapshot::schema::virtio::{Attached, Device, Transport};
use crate::virtio::transport::Transport as _;

/// With these bounds, the driver's buffers always fit in RAM.
const MAX_MOVES: usize = 100;
const MAX_BUFFERS: usize = 4;
const LENGTHS: [usize; 12] = [0, 1, 11, 12, 13, 44, 45, 512, 513, 1526, 4096, 66_000];

/// A kind of virtio device.
#[derive(Debug, Clone, Copy, PartialEq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum Kind {
    Block,
    Net,
    Vsock,
    Entropy,
    Balloon,
    /// A block device on an io_uring.
    Uring,
    Pmem,
    Memory,
}

impl Kind {
    /// Those that have a state of their own in a snapshot.
    pub(crate) const ALL: [Self; 7] = [
        Self::Block,
        Self::Net,
        Self::Vsock,
        Self::Entropy,
        Self::Balloon,
        Self::Pmem,
        Self::Memory,
    ];
}

/// Plays the moves against a new device. Says whether it answered any request.
pub fn device(kind: Kind, bytes: &[u8]) -> bool {
    let mut input = Unstructured::new(bytes);
    let mut host = Host::new(kind, input.arbitrary().unwrap_or_default());
    let mut driver = host.driver();
    let mut has_answered = false;
    for _ in 0..MAX_MOVES {
        if input.is_empty() || play(&mut driver, &mut host, &mut input).is_err() {
            break;
        }
        driver.drain();
        has_answered |= driver.interrupts.load(std::sync::atomic::Ordering::SeqCst) > 0;
    }
    driver.take_turn(true);
    driver.drain();
    host.assert_unharmed();
    driver.configure(0);
    driver.start();
    driver.take_turn(true);
    assert!(!driver.is_stopped(), "a reset brings any device back");
    has_answered
}

fn play(driver: &mut Driver, host: &mut Host, input: &mut Unstructured) -> Result<()> {
    let queue = input.choose_index(driver.queue_count())?;
    match input.int_in_range(0..=15)? {
        0..=3 => {
            let request = requests::plausible(host.kind, input)?;
            let (front, back) = request.split_at(input.int_in_range(0..=request.len())?);
            driver.offer(queue, &[front, back], &lengths(input)?);
        }
        4 | 5 => {
            _ = driver.offer(
                queue,
                &[],
                &[&lengths(input)?[..], &[*input.choose(&LENGTHS)?]].concat(),
            )
        }
        6 => {
            let chain = (0..input.int_in_range(1..=MAX_BUFFERS)?).map(|_| descriptor(input));
            driver.offer_raw(queue, &chain.collect::<Result<Vec<_>>>()?);
        }
        // Anywhere in the queue's descriptors and rings.
        7 => {
            let part = 0x10000 * queue as u64 + 0x1000 * input.int_in_range(1..=3)?;
            driver.write(
                part + input.int_in_range(0..=0x808)?,
                &input.arbitrary::<[u8; 2]>()?,
            );
        }
        8 => {
            let register = 4 * input.int_in_range(0..=0x44)?;
            let value = if input.arbitrary()? {
                input.arbitrary()?
            } else {
                input.int_in_range(0..=16)?
            };
            driver.get(register);
            driver.set(register, value);
        }
        9 => match input.int_in_range(0..=3)? {
            0 => driver.set(VIRTIO_MMIO_STATUS, 0),
            1 => driver.configure(input.arbitrary()?),
            2 => driver.start(),
            _ => {
                driver.configure(input.arbitrary()?);
                driver.start();
            }
        },
        10 if input.ratio(1, 4)? => {
            let restored = driver.restore_into_box(host.device());
            restored.expect("no guest can make its own snapshot unloadable");
        }
        10..=12 => host.act(input)?,
        _ => _ = driver.take_turn(true),
    }
    Ok(())
}

fn lengths(input: &mut Unstructured) -> Result<Vec<usize>> {
    let count = input.int_in_range(0..=MAX_BUFFERS - 1)?;
    (0..count)
        .map(|_| input.choose(&LENGTHS).copied())
        .collect()
}

/// Its address is mostly near an edge: of the rings, of the buffers, of RAM or of all addresses.
fn descriptor(input: &mut Unstructured) -> Result<Descriptor> {
    let edge = *input.choose(&[
        0,
        0x1000,
        0x3000,
        1 << 20,
        RAM,
        0xc000_0000,
        4 << 30,
        1 << 63,
    ])?;
    let length = match input.arbitrary()? {
        true => input.arbitrary::<u16>()?.into(),
        false => *input.choose(&[0, 16, 32, 4096, 1 << 20, 1 << 31, u32::MAX])?,
    };
    let address = edge.wrapping_add_signed(input.arbitrary::<i8>()?.into());
    Ok((
        address,
        length,
        input.int_in_range(0..=7)?,
        input.int_in_range(0..=260)?,
    ))
}

/// The state of a device that is up.
pub(crate) fn saved(kind: Kind) -> Attached {
    Host::new(kind, u8::MAX).driver().save()
}

/// Puts `state` in a device of its kind, and uses that. Says whether it was taken.
pub(crate) fn restore(state: &Attached) -> bool {
    let kind = match state.core.device {
        _ if matches!(state.transport, Transport::Pci(_)) => return on_pci::restore(state),
        // Its state is its back end's, which has a target of its own.
        Device::Vhost(_) => return false,
        Device::Pmem(_) => Kind::Pmem,
        Device::Memory(_) => Kind::Memory,
        Device::Balloon(_) => Kind::Balloon,
        Device::Block(_) | Device::Volume(_) => Kind::Block,
        Device::Entropy(_) => Kind::Entropy,
        Device::Net(_) => Kind::Net,
        Device::Vsock(_) => Kind::Vsock,
    };
    let host = Host::new(kind, u8::MAX);
    let mut driver = host.driver();
    let is_taken = driver.transport.restore(state).is_ok();
    if is_taken {
        (0..driver.queue_count()).for_each(|queue| _ = driver.offer(queue, &[&[0; 44]], &[513]));
        driver.take_turn(true);
        driver.drain();
        (0..=0x44).for_each(|register| _ = driver.get(4 * register));
        driver.start();
        driver.take_turn(true);
    }
    is_taken
}

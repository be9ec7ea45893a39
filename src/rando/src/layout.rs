//! Choosing where a kernel goes. Pure: no I/O, and the same choice for the same seed.

use std::fmt;
use std::ops::Range;

use sha2::{Digest, Sha256};
use zerocopy::IntoBytes;

use crate::address::{KERNEL_WINDOW, SLOT_SIZE, Slide};
use crate::bytes::low_word;
use crate::error::{Error, ErrorKind, Result};
use crate::file::KernelFile;
use crate::free_ram::FreeRam;
use crate::kernel::{Kernel, Mode};
use crate::seed::{Seed, Stream};
use crate::shuffle::{Order, Plan, Unit};
use crate::{MIB, PhysAddr, PhysRange};

/// One boot's slide, physical base and order of functions.
#[derive(Clone, PartialEq, Eq)]
pub struct Layout {
    slide: Slide,
    range: PhysRange,
    pub(crate) order: Option<Order>,
    fingerprint: Option<[u8; 16]>,
}

/// How many equally likely layouts a kernel has in some memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entropy {
    /// Possible virtual slides.
    pub slides: u32,
    /// Possible physical bases; 0 where the kernel does not fit.
    pub physical_bases: u32,
    /// Pieces of text whose order is drawn.
    pub shuffled_units: usize,
}

impl Layout {
    /// Draws the strongest layout that `kernel` allows, each part uniformly and from its own stream.
    pub fn choose(kernel: &Kernel, free_ram: &FreeRam, seed: &Seed) -> Result<Self> {
        let entropy = Entropy::of(kernel, free_ram);
        if entropy.physical_bases == 0 {
            return Err(no_room(kernel));
        }
        let base = match kernel.mode() {
            Mode::None => kernel.link_address(),
            Mode::Kaslr | Mode::Fgkaslr => {
                let slot = seed
                    .draws(Stream::PhysicalBase)
                    .below(entropy.physical_bases);
                nth_slot(kernel, free_ram, slot)
            }
        };
        let slide = u64::from(seed.draws(Stream::Slide).below(entropy.slides)) * SLOT_SIZE;
        let order = kernel
            .plan
            .as_ref()
            .map(|plan| Order::draw(plan, seed))
            .transpose();
        let slide = Slide(low_word(slide));
        Ok(Self {
            slide,
            fingerprint: (kernel.plan.as_ref()).and_then(|plan| fingerprint(plan, seed, slide)),
            range: base..base + kernel.footprint(),
            order: order.map_err(|error| kernel.file.blame(error))?,
        })
    }

    /// The given bases, with every function where it was linked. This is for comparing with what
    /// another loader made; a monitor wants [`Layout::choose`].
    pub fn unshuffled(kernel: &Kernel, slide: Slide, base: PhysAddr) -> Result<Self> {
        let steps = u64::from(slide.0) / SLOT_SIZE;
        if !(u64::from(slide.0) | base.0).is_multiple_of(SLOT_SIZE)
            || steps >= slides(kernel).into()
        {
            return Err(ErrorKind::ForeignLayout.into());
        }
        let order = kernel.plan.as_ref().map(Order::identity).transpose()?;
        Ok(Self {
            slide,
            range: base..base + kernel.footprint(),
            order,
            fingerprint: None,
        })
    }

    /// The virtual slide. A secret.
    pub fn slide(&self) -> Slide {
        self.slide
    }

    /// Where the pieces of `kernel`'s text have gone, in link order. None move unless functions are
    /// shuffled.
    pub fn moves(&self, kernel: &Kernel) -> Vec<Move> {
        let (Some(plan), Some(order)) = (&kernel.plan, &self.order) else {
            return Vec::new();
        };
        let describe = |(unit, distance): (&Unit, &u32)| {
            let start = kernel.image.virtual_base() + u64::from(unit.start);
            Move {
                linked: start..start + u64::from(unit.size),
                distance: distance.cast_signed().into(),
            }
        };
        plan.units()
            .iter()
            .zip(&order.moves[1..])
            .map(describe)
            .collect()
    }

    /// A name for the slide and the order of functions that gives neither away. A layout has none if
    /// there are so few like it that one could try them all.
    pub fn fingerprint(&self) -> Option<[u8; 16]> {
        self.fingerprint
    }

    /// The guest RAM that the kernel takes. A secret.
    pub fn range(&self) -> PhysRange {
        self.range.clone()
    }
}

/// A piece of text that a layout has moved, mostly one function.
#[derive(Clone, PartialEq, Eq)]
pub struct Move {
    /// Its link-time virtual addresses.
    pub linked: Range<u64>,
    /// How far it has moved, the slide aside. A secret.
    pub distance: i64,
}

impl fmt::Debug for Layout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Layout(secret)")
    }
}

impl Entropy {
    /// Counts the choices that [`Layout::choose`] has.
    pub fn of(kernel: &Kernel, free_ram: &FreeRam) -> Self {
        let start = kernel.link_address();
        Self {
            slides: slides(kernel),
            physical_bases: match kernel.mode() {
                Mode::None => free_ram
                    .holds(&(start..start + kernel.image.size as u64))
                    .into(),
                Mode::Kaslr | Mode::Fgkaslr => free_ram
                    .slots(start, kernel.footprint())
                    .map(|(_, count)| count)
                    .sum(),
            },
            shuffled_units: kernel.plan.as_ref().map_or(0, |plan| plan.units().len()),
        }
    }

    /// The bits in the slide.
    pub fn slide_bits(&self) -> f64 {
        f64::from(self.slides).log2()
    }

    /// The bits in the physical base.
    pub fn physical_bits(&self) -> f64 {
        f64::from(self.physical_bases.max(1)).log2()
    }

    /// The bits in the order of functions: as many as there are orders, up to the seed's 256.
    pub fn order_bits(&self) -> f64 {
        (2..=self.shuffled_units.min(64))
            .map(|count| (count as f64).log2())
            .sum::<f64>()
            .min(256.0)
    }
}

/// The order follows from the seed and the plan, so hashing those does as well as hashing it.
fn fingerprint(plan: &Plan, seed: &Seed, slide: Slide) -> Option<[u8; 16]> {
    // There are more than 2^128 orders of so many.
    const ENOUGH_UNITS: usize = 35;
    let hash = Sha256::new_with_prefix("jumpjack layout 2")
        .chain_update(seed.reveal())
        .chain_update([slide.0, plan.checksum].as_bytes())
        .finalize();
    (hash.first_chunk().copied()).filter(|_| plan.units().len() >= ENOUGH_UNITS)
}

fn slides(kernel: &Kernel) -> u32 {
    match kernel.mode() {
        Mode::None => 1,
        Mode::Kaslr | Mode::Fgkaslr => {
            low_word((KERNEL_WINDOW - kernel.link_address().0 - kernel.footprint()) / SLOT_SIZE + 1)
        }
    }
}

fn nth_slot(kernel: &Kernel, free_ram: &FreeRam, mut slot: u32) -> PhysAddr {
    for (first, count) in free_ram.slots(kernel.link_address(), kernel.footprint()) {
        if slot < count {
            return first + u64::from(slot) * SLOT_SIZE;
        }
        slot -= count;
    }
    unreachable!("the slot was drawn below the sum of these counts")
}

fn no_room(kernel: &Kernel) -> Error {
    ErrorKind::NoRoom {
        size_mib: kernel.footprint() / MIB,
        floor_mib: kernel.link_address().0 / MIB,
    }
    .into()
}

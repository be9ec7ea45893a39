use std::collections::BTreeMap;

use jumpjack_rando::sample::{LINK_ADDRESS, Sample};
use jumpjack_rando::{
    Entropy, ErrorKind, FreeRam, GIB, Kernel, Layout, MIB, PhysAddr, PhysRange, SLOT_SIZE, Seed,
};
use proptest::prelude::*;

use crate::open;

fn kernel_of(mib: u64) -> Kernel {
    let sample = Sample {
        bss: (mib - 1) * MIB,
        ..Sample::new()
    };
    open(&sample.elf(), Some(&sample.table())).unwrap()
}

fn range(start: u64, end: u64) -> PhysRange {
    PhysAddr(start)..PhysAddr(end)
}

fn numbered_seed(number: u32) -> Seed {
    std::array::from_fn(|at| number.to_le_bytes().get(at).copied().unwrap_or(0)).into()
}

/// Fails if `counts` is less even than chance would make it once in a million.
fn assert_uniform<K>(counts: &BTreeMap<K, u32>) {
    let expected = f64::from(counts.values().sum::<u32>()) / counts.len() as f64;
    let chi_square: f64 = counts
        .values()
        .map(|&count| (f64::from(count) - expected).powi(2) / expected)
        .sum();
    let freedom = counts.len() as f64 - 1.0;
    assert!(
        chi_square < freedom + 5.5 * (2.0 * freedom).sqrt(),
        "{chi_square} for {freedom} degrees of freedom"
    );
}

#[test]
fn every_legal_slot_is_as_likely_and_the_two_bases_are_independent() {
    let kernel = kernel_of(50);
    // Ranges of very different sizes: a slot must not be likelier for lying in a small one.
    let mut free = FreeRam::new([range(MIB, 300 * MIB), range(4 * GIB, 4 * GIB + 53 * MIB)]);
    free.reserve(range(71 * MIB, 72 * MIB));
    let (mut slides, mut bases, mut pairs) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for number in 0..200_000 {
        let layout = Layout::choose(&kernel, &free, &numbered_seed(number)).unwrap();
        let (slide, base) = (
            u64::from(layout.slide().0) / MIB,
            layout.range().start.0 / MIB,
        );
        *slides.entry(slide).or_default() += 1;
        *bases.entry(base).or_default() += 1;
        *pairs.entry((slide / 96, base)).or_default() += 1;
    }
    assert!(slides.keys().copied().eq((0..=1024 - 16 - 50).step_by(2)));
    assert!(
        bases.keys().copied().eq([16, 18, 20]
            .into_iter()
            .chain((72..=250).step_by(2))
            .chain([4096, 4098]))
    );
    assert_eq!(pairs.len(), 10 * bases.len());
    assert_uniform(&slides);
    assert_uniform(&bases);
    assert_uniform(&pairs);
    let entropy = Entropy::of(&kernel, &free);
    assert_eq!(
        (entropy.slides as usize, entropy.physical_bases as usize),
        (slides.len(), bases.len())
    );
}

#[test]
fn a_seed_gives_the_slide_that_chacha20_says() {
    // The first word of the all-zero key's stream is 0xade0b876 (RFC 8439), which picks 326 of 480.
    let layout = Layout::choose(
        &kernel_of(50),
        &FreeRam::new([range(MIB, GIB)]),
        &numbered_seed(0),
    )
    .unwrap();
    assert_eq!(u64::from(layout.slide().0), 326 * SLOT_SIZE);
    assert_eq!(
        format!("{layout:?} {:?}", layout.slide()),
        "Layout(secret) Slide(secret)"
    );
}

proptest! {
    #[test]
    fn no_layout_leaves_its_limits_or_overlaps_anything(
        size in 2..1000_u64,
        low in MIB..3 * GIB,
        high in prop_oneof![Just(0), 0..8 * GIB],
        taken in prop::collection::vec((0..6 * GIB, 1..GIB), 0..6),
        initrd in 1..GIB,
        seed in any::<[u8; 32]>(),
    ) {
        let (kernel, ram) = (kernel_of(size), [range(MIB, low), range(4 * GIB, 4 * GIB + high)]);
        let mut free = FreeRam::new(ram.clone());
        let mut taken: Vec<_> = taken.into_iter().map(|(start, length)| range(start, start + length)).collect();
        taken.iter().for_each(|range| free.reserve(range.clone()));
        let overlaps = |a: &PhysRange, b: &PhysRange| a.start < b.end && b.start < a.end;
        if let Some(initrd) = free.take_highest(initrd, PhysAddr(3 * GIB)) {
            prop_assert!(initrd.end.0 <= low && initrd.start.0 >= MIB && !taken.iter().any(|other| overlaps(other, &initrd)));
            taken.push(initrd);
        }

        let footprint = size.next_multiple_of(2) * MIB;
        let is_legal = |place: &PhysRange| {
            ram.iter().any(|ram| ram.start <= place.start && place.end <= ram.end) && !taken.iter().any(|other| overlaps(other, place))
        };
        let slots = (LINK_ADDRESS..12 * GIB).step_by(2 << 20).map(|start| range(start, start + footprint));
        let legal: Vec<_> = slots.filter(is_legal).collect();
        prop_assert_eq!(Entropy::of(&kernel, &free).physical_bases as usize, legal.len());

        match Layout::choose(&kernel, &free, &seed.into()) {
            Ok(layout) => {
                let slide = u64::from(layout.slide().0);
                prop_assert!(legal.contains(&layout.range()));
                prop_assert!(slide % SLOT_SIZE == 0 && LINK_ADDRESS + slide + footprint <= GIB);
                let elsewhere = Layout::choose(&kernel, &FreeRam::new([range(0, 2 * GIB)]), &seed.into()).unwrap();
                prop_assert_eq!(elsewhere.slide(), layout.slide());
            }
            Err(error) => prop_assert!(legal.is_empty() && matches!(error.kind(), ErrorKind::NoRoom { .. }), "{}", error),
        }
    }
}

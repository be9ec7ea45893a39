use jumpjack_rando::sample::Sample;
use jumpjack_rando::{GuestRam, Layout, Mode, PhysAddr, PhysRange, SLOT_SIZE, Slide};

use crate::{load, open};

const SLIDE: u32 = 0x2a40_0000;

/// The segment after a slide, by the boot protocol's own words.
fn slid(sample: &Sample) -> Vec<u8> {
    let mut bytes = sample.linked();
    let mut add = |sites: &[u32], width: usize, amount: u64| {
        for &site in sites {
            let (field, mut value) = (&mut bytes[site as usize..][..width], [0; 8]);
            value[..width].copy_from_slice(field);
            field.copy_from_slice(
                &u64::from_le_bytes(value).wrapping_add(amount).to_le_bytes()[..width],
            );
        }
    };
    add(&sample.wide, 8, SLIDE.into());
    add(
        sample.inverse.as_deref().unwrap_or_default(),
        4,
        u64::from(SLIDE).wrapping_neg(),
    );
    add(&sample.narrow, 4, SLIDE.into());
    bytes
}

fn assert_loads_as(sample: &Sample, expected: &[u8]) {
    for kernel in [
        open(&sample.elf(), Some(&sample.table())).unwrap(),
        open(&sample.prepared(), None).unwrap(),
    ] {
        for threads in [1, 3] {
            let loaded = load(&kernel, SLIDE, threads).unwrap();
            assert!(
                loaded[..expected.len()] == *expected
                    && loaded[expected.len()..].iter().all(|&byte| byte == 0)
            );
        }
    }
}

#[test]
fn both_table_formats_are_applied() {
    for inverse in [Some(vec![0x1011]), None] {
        let sample = Sample {
            inverse,
            ..Sample::new()
        };
        assert_loads_as(&sample, &slid(&sample));
    }
}

#[test]
fn a_site_across_any_seam_of_the_loader_is_patched_once() {
    const PAGE: u32 = 2 << 20;
    for before in 0..=8 {
        // The loader works in pieces of 128 KiB, and gives each 2 MiB to one thread.
        let around = |seams: [u32; 2]| seams.map(|seam| seam - before).to_vec();
        let mut sample = Sample {
            wide: around([0x2_0000, PAGE]),
            inverse: Some(around([0x4_0000, 2 * PAGE])),
            narrow: around([0x6_0000, 3 * PAGE]),
            ..Sample::new()
        };
        sample.bytes.resize(3 * PAGE as usize + 4096, 0x5a);
        assert_loads_as(&sample, &slid(&sample));
    }
}

#[test]
fn runs_of_zeros_are_skipped_and_what_lies_around_them_is_not() {
    let mut sample = Sample::new();
    sample
        .bytes
        .resize(usize::try_from(3 * SLOT_SIZE).unwrap(), 0);
    sample.bytes.extend([1, 2, 3]);
    sample.narrow.push(0x30_0001);
    assert_loads_as(&sample, &slid(&sample));
}

#[test]
fn a_huge_page_of_padding_is_left_to_memory_that_can_provide_it() {
    #[derive(Default)]
    struct Padding {
        bytes: Vec<u8>,
        padded: Vec<PhysRange>,
        filled: Vec<PhysRange>,
    }
    impl GuestRam for Padding {
        fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
            self.bytes = vec![0; (range.end - range.start).try_into().unwrap()];
            Some(&mut self.bytes)
        }
        fn will_fill(&mut self, range: PhysRange) {
            self.filled.push(range);
        }
        fn pad(&mut self, range: PhysRange, byte: u8) -> bool {
            self.padded.push(range);
            byte == 0xcc
        }
    }
    // The first huge page has enough code to be filled, and the second has a page of it.
    let mut sample = Sample::new();
    sample.bytes.resize(1 << 20, 0x90);
    sample.bytes.resize(4 << 20, 0xcc);
    sample.bytes[2 << 20] = 0x90;
    let mut expected = slid(&sample);
    assert_loads_as(&sample, &expected);

    let (kernel, mut memory) = (open(&sample.prepared(), None).unwrap(), Padding::default());
    let layout = Layout::unshuffled(&kernel, Slide(SLIDE), PhysAddr(0)).unwrap();
    kernel.load(&layout, &mut memory).unwrap();
    assert_eq!(memory.filled, [PhysAddr(0)..PhysAddr(SLOT_SIZE)]);
    assert_eq!(
        memory.padded,
        [PhysAddr(SLOT_SIZE + 4096)..PhysAddr(2 * SLOT_SIZE)]
    );
    expected[(2 << 20) + 4096..].fill(0);
    assert!(memory.bytes.starts_with(&expected));
}

#[test]
fn sites_in_the_notes_are_left_alone() {
    let sample = Sample {
        wide: vec![0x1000, 0x1100, 0x1200],
        notes: 0x1100..0x1110,
        ..Sample::new()
    };
    let mut expected = slid(&sample);
    expected[0x1100..0x1108].copy_from_slice(&sample.linked()[0x1100..0x1108]);
    assert_loads_as(&sample, &expected);
}

#[test]
fn bytes_patched_after_preparing_are_loaded() {
    let mut prepared = Sample::new().prepared();
    prepared[4096..4099].copy_from_slice(b"new");
    let kernel = open(&prepared, None).unwrap();
    assert_eq!(
        (kernel.mode(), &load(&kernel, SLIDE, 1).unwrap()[..3]),
        (Mode::Kaslr, &b"new"[..])
    );
}

//! The shuffle's result, and the orders that it draws.

use std::collections::HashMap;

use goblin::elf::Elf;
use jumpjack_rando::prepare::Census;
use jumpjack_rando::{Layout, Mode};
use jumpjack_tests::{for_each_linux, kernel};

use crate::{BASE, DEFAULT, assert_same, built_from, layout, load, moved, open, reference};

for_each_linux!(
    the_identity_order_is_plain_kaslr_byte_for_byte,
    the_fast_path_equals_the_reference,
    every_order_fits_in_the_text_and_keeps_alignments_and_ranges,
    under_two_percent_of_the_code_is_fixed_and_cold_code_moves_by_the_function,
);

#[test]
fn the_default_kernel_is_shuffled_as_the_reference_does_it_and_nearly_all_of_it_moves() {
    the_identity_order_is_plain_kaslr_byte_for_byte(DEFAULT);
    the_fast_path_equals_the_reference(DEFAULT);
    under_two_percent_of_the_code_is_fixed_and_cold_code_moves_by_the_function(DEFAULT);
}

fn the_identity_order_is_plain_kaslr_byte_for_byte(series: &str) {
    let path = built_from(series);
    let (shuffled, plain) = (open(&path, Mode::Fgkaslr), open(&path, Mode::Kaslr));
    let bases = layout(&plain, 9);
    let identity = Layout::unshuffled(&shuffled, bases.slide(), bases.range().start).unwrap();
    assert!(identity.moves(&shuffled).len() > 15_000);
    assert_same(
        &load(&shuffled, &identity),
        &load(&plain, &bases),
        "the identity order",
    );
}

#[test]
fn only_a_shuffled_layout_has_a_fingerprint_and_each_has_its_own() {
    let path = kernel("microvm");
    let (shuffled, plain) = (open(&path, Mode::Fgkaslr), open(&path, Mode::Kaslr));
    let [first, again, second] =
        [1, 1, 2].map(|byte| layout(&shuffled, byte).fingerprint().unwrap());
    assert!(first == again && first != second);
    assert_eq!(layout(&plain, 1).fingerprint(), None);
}

fn the_fast_path_equals_the_reference(series: &str) {
    let path = built_from(series);
    let (shuffled, plain) = (open(&path, Mode::Fgkaslr), open(&path, Mode::Kaslr));
    let vmlinux = ["vmlinux.unstripped", "vmlinux"]
        .iter()
        .find_map(|name| std::fs::read(path.with_file_name(name)).ok())
        .unwrap();
    let elf = Elf::parse(&vmlinux).unwrap();
    for byte in 0..4 {
        let (chosen, bases) = (layout(&shuffled, byte), layout(&plain, byte));
        assert_eq!(
            (chosen.slide(), chosen.range()),
            (bases.slide(), bases.range())
        );
        let expected = reference::shuffle(
            &elf,
            &load(&plain, &bases),
            bases.slide().0.into(),
            &chosen.moves(&shuffled),
        );
        assert_same(
            &load(&shuffled, &chosen),
            &expected,
            &format!("seed {byte}"),
        );
    }
}

fn every_order_fits_in_the_text_and_keeps_alignments_and_ranges(series: &str) {
    let path = built_from(series);
    let (kernel, file) = (open(&path, Mode::Fgkaslr), std::fs::read(&path).unwrap());
    let elf = Elf::parse(&file).unwrap();
    let symbols: HashMap<_, _> = elf
        .syms
        .iter()
        .map(|symbol| (&elf.strtab[symbol.st_name], symbol.st_value))
        .collect();
    for byte in 0..100 {
        let moves = layout(&kernel, byte).moves(&kernel);
        let mut places: Vec<_> = moves
            .iter()
            .map(|piece| {
                [piece.linked.start, piece.linked.end]
                    .map(|at| at.wrapping_add_signed(piece.distance))
            })
            .collect();
        places.sort_unstable();
        assert!(places.as_flattened().is_sorted());
        let (first, end) = (places[0][0], places[places.len() - 1][1]);
        assert!(first > BASE && end <= symbols["_etext"]);
        // Every process can see this page.
        let entry_page = symbols["__entry_text_start"] & !0x1f_ffff;
        assert!(end <= entry_page || first >= entry_page + (2 << 20));

        let distance = |name: &str| moved(&moves, symbols[name]).wrapping_sub(symbols[name]);
        for (name, alignment) in [
            ("vfs_read", 16),
            ("commit_creds", 16),
            ("retbleed_return_thunk", 64),
            // Against indirect target selection, their branches lie in the upper half of a cache line.
            ("__x86_indirect_its_thunk_rax", 64),
            ("its_return_thunk", 64),
        ] {
            assert_eq!(distance(name) % alignment, 0, "{name}");
        }
        for name in [
            "_stext",
            "startup_64",
            "entry_SYSCALL_64",
            "srso_alias_untrain_ret",
            "srso_alias_safe_ret",
            "_etext",
        ] {
            assert_eq!(distance(name), 0, "{name}");
        }
        for (start, member, end) in [
            ("__sched_text_start", "schedule", "__sched_text_end"),
            (
                "__noinstr_text_start",
                "do_syscall_64",
                "__noinstr_text_end",
            ),
        ] {
            assert_eq!([distance(start), distance(end)], [distance(member); 2]);
        }
    }
}

#[test]
fn a_function_is_as_likely_in_any_part_of_the_order() {
    const PARTS: usize = 10;
    let kernel = open(&kernel("microvm"), Mode::Fgkaslr);
    let mut counts = [[0_u32; PARTS]; PARTS];
    for byte in 0..50 {
        let moves = layout(&kernel, byte).moves(&kernel);
        let mut order: Vec<usize> = (0..moves.len()).collect();
        order.sort_by_key(|&unit| {
            moves[unit]
                .linked
                .start
                .wrapping_add_signed(moves[unit].distance)
        });
        for (place, &unit) in order.iter().enumerate() {
            counts[unit * PARTS / order.len()][place * PARTS / order.len()] += 1;
        }
        // About one pair of neighbours stays together by chance.
        assert!(
            order
                .windows(2)
                .filter(|pair| pair[0] + 1 == pair[1])
                .count()
                < 12
        );
    }
    let expected = f64::from(counts.as_flattened().iter().sum::<u32>()) / 100.0;
    let chi_square: f64 = counts
        .as_flattened()
        .iter()
        .map(|&count| (f64::from(count) - expected).powi(2) / expected)
        .sum();
    // Chance exceeds this less than once in a million, with 81 degrees of freedom.
    assert!(chi_square < 160.0, "{chi_square}");
}

fn under_two_percent_of_the_code_is_fixed_and_cold_code_moves_by_the_function(series: &str) {
    let path = built_from(series);
    let census = Census::of(&open(&path, Mode::Fgkaslr)).unwrap();
    assert!(
        census.code > 4_000_000 && census.fixed() > 0 && census.fixed() * 50 < census.code.into(),
        "{census:?}"
    );
    assert!(census.in_blocks * 25 < census.code, "{census:?}");
}

//! Every call and jump, decoded by a disassembler that knows nothing of relocations.

use goblin::elf::Elf;
use goblin::elf::sym::STT_FUNC;
use iced_x86::{Decoder, DecoderOptions};
use jumpjack_rando::Mode;
use jumpjack_rando::prepare::Symbols;
use jumpjack_tests::for_each_linux;

use crate::{BASE, DEFAULT, built_from, layout, load, open, size};

/// A function's address and size.
type Function = (u64, u64);

/// For each direct branch in `functions`: which of `labels` it reaches, and how far past it.
fn targets(image: &[u8], base: u64, functions: &[Function], labels: &[u64]) -> Vec<(usize, u64)> {
    let mut by_address: Vec<(u64, usize)> = labels.iter().copied().zip(0..).collect();
    by_address.sort_unstable();
    let mut found = Vec::new();
    for &(start, length) in functions {
        let code = &image[size(start - base)..][..size(length)];
        let branches = Decoder::with_ip(64, code, start, DecoderOptions::NONE)
            .into_iter()
            .map(|instruction| instruction.near_branch_target());
        // A call to an undefined weak function, never taken, goes to address 0.
        for target in branches.filter(|&target| target >= base) {
            let (label, number) =
                by_address[by_address.partition_point(|&(address, _)| address <= target) - 1];
            found.push((number, target - label));
        }
    }
    found
}

for_each_linux!(every_branch_reaches_the_same_symbol_and_offset_under_many_seeds);

#[test]
fn every_branch_of_the_default_kernel_reaches_its_target() {
    every_branch_reaches_the_same_symbol_and_offset_under_many_seeds(DEFAULT);
}

fn every_branch_reaches_the_same_symbol_and_offset_under_many_seeds(series: &str) {
    let path = built_from(series);
    let (shuffled, fixed) = (open(&path, Mode::Fgkaslr), open(&path, Mode::None));
    let decode = |kernel, layout: &jumpjack_rando::Layout| {
        let file = Symbols::new(kernel, layout, None).unwrap().elf().unwrap();
        let elf = Elf::parse(&file).unwrap();
        let in_code = |symbol: &goblin::elf::Sym| {
            elf.section_headers
                .get(symbol.st_shndx)
                .is_some_and(|section| section.is_executable())
        };
        let symbols: Vec<_> = elf.syms.iter().filter(in_code).collect();
        let functions: Vec<Function> = symbols
            .iter()
            .filter(|symbol| symbol.st_type() == STT_FUNC)
            .map(|symbol| (symbol.st_value, symbol.st_size))
            .collect();
        let labels: Vec<u64> = symbols.iter().map(|symbol| symbol.st_value).collect();
        targets(
            &load(kernel, layout),
            BASE + u64::from(layout.slide().0),
            &functions,
            &labels,
        )
    };
    let expected = decode(&fixed, &layout(&fixed, 0));
    assert!(
        expected.len() > 200_000,
        "only {} branches were found",
        expected.len()
    );
    for byte in 0..12 {
        assert!(
            decode(&shuffled, &layout(&shuffled, byte)) == expected,
            "{path:?} under seed {byte}"
        );
    }
}

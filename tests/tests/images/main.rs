//! Real kernels as the randomizer writes them into memory, held against independent witnesses.
//! No guest runs.

mod branches;
mod own_loader;
mod preparing;
mod reference;
mod shuffling;

use std::path::{Path, PathBuf};

use jumpjack_rando::{
    FreeRam, GIB, GuestRam, InputFile, Kernel, Layout, Mode, Move, PhysAddr, PhysRange,
};

/// The link-time address of the first byte of every kernel here.
const BASE: u64 = 0xffff_ffff_8100_0000;

/// In place of a series, this names the default kernel.
const DEFAULT: &str = "default";

/// The kernel with the most tables that is built from that series of Linux.
fn built_from(series: &str) -> PathBuf {
    match series {
        DEFAULT => jumpjack_tests::kernel("microvm"),
        _ => jumpjack_tests::kernel_of("debug", series),
    }
}

fn open(path: &Path, limit: Mode) -> Kernel {
    Kernel::read(InputFile::open(path).unwrap(), None, limit).unwrap()
}

fn layout(kernel: &Kernel, byte: u8) -> Layout {
    Layout::choose(
        kernel,
        &FreeRam::new([PhysAddr(0)..PhysAddr(GIB)]),
        &[byte; 32].into(),
    )
    .unwrap()
}

/// The kernel's bytes in memory, from its first.
fn load(kernel: &Kernel, layout: &Layout) -> Vec<u8> {
    struct Window(Vec<u8>);
    impl GuestRam for Window {
        fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
            self.0 = vec![0; size(range.end - range.start)];
            Some(&mut self.0)
        }
    }
    let mut window = Window(Vec::new());
    kernel.load(layout, &mut window).unwrap();
    window.0
}

fn size(value: u64) -> usize {
    value.try_into().unwrap()
}

/// Where a link-time address has gone, the slide aside.
fn moved(moves: &[Move], address: u64) -> u64 {
    let piece = moves.get(moves.partition_point(|piece| piece.linked.end <= address));
    address.wrapping_add_signed(
        piece
            .filter(|piece| piece.linked.contains(&address))
            .map_or(0, |piece| piece.distance),
    )
}

fn assert_same(ours: &[u8], theirs: &[u8], what: &str) {
    assert_eq!(ours.len(), theirs.len());
    let first_difference = ours.iter().zip(theirs).position(|(a, b)| a != b);
    assert!(
        first_difference.is_none(),
        "{what} differs at offset {first_difference:x?}"
    );
}

//! The section that `prepare` writes, and the one that it wrote in the first release.

use std::ops::Range;

use goblin::elf::Elf;
use jumpjack_rando::prepare::{Options, prepare};
use jumpjack_rando::sample::Sample;
use jumpjack_rando::{ErrorKind, FreeRam, GIB, Layout, PhysAddr, Result};
use zerocopy::IntoBytes;

use crate::{Window, file, open};

/// Forty made-up functions with rows in every table, as a release that wrote format 1 prepared them.
const FORMAT_1: &[u8] = include_bytes!("format-1.kernel");

fn in_todays_format() -> Vec<u8> {
    prepare(file(FORMAT_1).path(), &Options::default()).unwrap()
}

fn section(prepared: &[u8]) -> Range<usize> {
    let elf = Elf::parse(prepared).unwrap();
    let mut sections = elf.section_headers.iter();
    let ours = sections.find(|it| &elf.shdr_strtab[it.sh_name] == ".jumpjack");
    ours.unwrap().file_range().unwrap()
}

/// The checksum of the loaded kernel, and the layout's fingerprint.
fn shuffle(prepared: &[u8], seed: u8, threads: usize) -> Result<(u32, Option<[u8; 16]>)> {
    let (kernel, mut window) = (open(prepared, None)?, Window::default());
    let ram = FreeRam::new([PhysAddr(0)..PhysAddr(GIB)]);
    let layout = Layout::choose(&kernel, &ram, &[seed; 32].into())?;
    kernel.load_on_threads(&layout, &mut window, threads, None)?;
    Ok((crc32fast::hash(&window.0), layout.fingerprint()))
}

#[test]
fn a_seed_gives_the_layout_that_it_gave_with_format_1() {
    let new = in_todays_format();
    let again = prepare(file(&new).path(), &Options::default()).unwrap();
    assert!(new[section(&new)] == again[section(&again)]);
    // What that release loaded for each seed.
    for (seed, checksum) in [(7, 0xad09_2f83), (8, 0x74e9_149e)] {
        let old = shuffle(FORMAT_1, seed, 1).unwrap();
        assert!(old.0 == checksum && old.1.is_some());
        assert_eq!(
            [1, 3].map(|threads| shuffle(&new, seed, threads).unwrap()),
            [old; 2]
        );
    }
}

#[test]
fn the_section_is_format_3_as_documented() {
    let sites = [0x1000, 0x1011, 0x1022_u32];
    let code = [0x2000, 256, 1, 1, 1, 0, 0x3033, 0x3033_u32];
    let zeros = [0x1000, 0, 0, 0, 0, 0, 0, 0];
    let index = [&[1, 0, 16][..], &code, &zeros].concat();
    let sizes = [3, 76, crc32fast::hash(index.as_bytes()), 0, 0];
    let header = [b"JUMPJACK", sizes.as_bytes()].concat();
    let checksum = crc32fast::hash(&header);
    let expected = [
        &header,
        checksum.as_bytes(),
        index.as_bytes(),
        sites.as_bytes(),
    ]
    .concat();
    let prepared = Sample::new().prepared();
    assert_eq!(prepared[section(&prepared)], expected);
}

#[test]
fn a_change_to_any_byte_of_the_section_is_noticed() {
    for prepared in [FORMAT_1.to_vec(), in_todays_format()] {
        let bytes = section(&prepared);
        for at in bytes.clone() {
            let mut changed = prepared.clone();
            changed[at] ^= 4;
            let error = shuffle(&changed, 7, 1).unwrap_err();
            let is_version = (bytes.start + 8..bytes.start + 12).contains(&at);
            assert!(
                matches!(
                    (error.kind(), is_version),
                    (ErrorKind::BadSection(_), false) | (ErrorKind::NewerSection { .. }, true)
                ),
                "{error}"
            );
        }
    }
}

#[test]
fn a_site_outside_its_piece_is_refused_though_the_checksum_is_right() {
    let mut prepared = Sample::new().prepared();
    let end = section(&prepared).end;
    prepared[end - 12..end].copy_from_slice([0x1ffc, 0x15, 0x1022_u32].as_bytes());
    let error = shuffle(&prepared, 7, 1).unwrap_err().to_string();
    assert!(error.contains("outside their pieces"), "{error}");
}

//! The link map's fuzz target: the map is parsed, and the text of a made-up build is cut by it.

use std::sync::LazyLock;

use goblin::elf::Elf;
use zerocopy::IntoBytes;

use super::{Linked, link_map as parser, units};
use crate::fuzzing::MemoryFile;
use crate::prepare::Vmlinux;
use crate::sample::{Sample, VIRTUAL_BASE};
use crate::shuffle::TRAP;

const ENTRY_CODE: usize = 2 << 20;

const MAP: &str = "\
.text           0xffffffff81000000   0x200010 load address 0x0000000001000000
                0xffffffff81000000                _text = .
 *(.head.text)
 .head.text     0xffffffff81000000       0x10 a.o
 .text.f        0xffffffff81000010       0x10 a.o
                0xffffffff81000010                f
 *fill*         0xffffffff81000020       0x10 cccccccc
                0xffffffff81000030                __sched_text_start = .
 .text.g
                0xffffffff81000030       0x10 a.o
                0xffffffff81000040                __sched_text_end = .
                0xffffffff81200000                . = ALIGN (0x200000)
 .entry.text    0xffffffff81200000       0x10 a.o

.rodata         0xffffffff81201000       0x10
";

/// An object file with the two functions of the map.
fn object() -> Vec<u8> {
    const NAMES: &[u8; 24] = b"\0.text.f\0.text.g\0\0\0\0\0\0\0\0";
    let section = |name: u64, kind: u64, flags: u64, size: u64| {
        [name | kind << 32, flags, 0, 64, size, 0, 16, 0]
    };
    let sections = [
        [0; 8],
        section(0, 3, 0, 24),
        section(1, 1, 6, 16),
        section(9, 1, 6, 16),
    ];
    [
        b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
        [1_u16, 62, 1, 0].as_bytes(),
        [0_u64, 0, 64 + 24].as_bytes(),
        [0_u16, 0, 64, 0, 0, 64, 4, 1].as_bytes(),
        NAMES,
        sections.as_bytes(),
    ]
    .concat()
}

/// A `vmlinux.map`. Says whether it was taken.
pub fn link_map(bytes: &[u8]) -> bool {
    static BUILD: LazyLock<(Vmlinux, MemoryFile)> = LazyLock::new(|| {
        let (wide, narrow) = (Vec::new(), Vec::new());
        let sample = Sample {
            bytes: vec![TRAP; ENTRY_CODE + 4096],
            wide,
            inverse: None,
            narrow,
            ..Sample::new()
        };
        (
            Vmlinux::parse(sample.elf()).expect("a sample is sound"),
            MemoryFile::new(&object()),
        )
    });
    let (kernel, object) = (&BUILD.0, BUILD.1.path());
    let text = String::from_utf8_lossy(bytes);
    let Ok(mut map) = parser::parse(&text) else {
        return false;
    };
    // The input names no file of the host's.
    for section in &mut map.sections {
        section.object = object.to_str().expect("it is ASCII");
    }
    let entry = ("__entry_text_start", VIRTUAL_BASE + ENTRY_CODE as u64);
    let linked = Linked {
        kernel,
        elf: Elf::lazy_parse(kernel.image.header).expect("a sample is sound"),
        addresses: [entry]
            .into_iter()
            .chain(map.markers.iter().copied())
            .collect(),
    };
    units::cut(&linked, &map, "/".as_ref()).is_ok_and(|text| {
        assert!(
            text.units
                .is_sorted_by(|one, next| one.offsets().end <= next.offsets().start)
        );
        true
    })
}

/// A sound input for [`link_map`].
pub fn link_map_seeds() -> Vec<Vec<u8>> {
    vec![MAP.into()]
}

//! Small made-up kernels, for tests and examples.

use zerocopy::IntoBytes;

use crate::MIB;
use crate::address::KERNEL_MAP;
use crate::bytes::{index, low_word, word};
use crate::prepare::{Vmlinux, assemble, table_from_bytes};

/// Where a sample is linked.
pub const LINK_ADDRESS: u64 = 16 * MIB;
/// The virtual address of its first byte.
pub const VIRTUAL_BASE: u64 = KERNEL_MAP + LINK_ADDRESS;
const PAGE: usize = 4096;

/// A kernel of one segment, a page of per-CPU data and some bss. Fields are offsets in the segment.
#[derive(Debug, Clone)]
pub struct Sample {
    /// The segment, before its sites are filled in. The entry point is its first byte.
    pub bytes: Vec<u8>,
    /// Bytes of bss.
    pub bss: u64,
    /// Sites that hold their own 64-bit address.
    pub wide: Vec<u32>,
    /// Sites that refer to per-CPU data. `None` makes a kernel like 6.15, whose table has two lists.
    pub inverse: Option<Vec<u32>>,
    /// Sites that hold the low half of their own address.
    pub narrow: Vec<u32>,
    /// The part of the segment that holds notes.
    pub notes: std::ops::Range<u64>,
}

impl Default for Sample {
    fn default() -> Self {
        Self::new()
    }
}

impl Sample {
    /// A kernel that halts, with a site of each kind.
    pub fn new() -> Self {
        Self::with_code(b"\xf4\xeb\xfd")
    }

    /// A kernel that runs `code`, which is shorter than a page.
    pub fn with_code(code: &[u8]) -> Self {
        let mut bytes = code.to_vec();
        bytes.resize(2 * PAGE, 0);
        Self {
            bytes,
            bss: MIB,
            wide: vec![0x1000],
            inverse: Some(vec![0x1011]),
            narrow: vec![0x1022],
            notes: 0..0,
        }
    }

    /// The segment as it is linked.
    pub fn linked(&self) -> Vec<u8> {
        let mut bytes = self.bytes.clone();
        let mut set = |sites: &[u32], width: usize, value: fn(u64) -> u64| {
            for &site in sites {
                let value = value(VIRTUAL_BASE + u64::from(site)).to_le_bytes();
                bytes[site as usize..][..width].copy_from_slice(&value[..width]);
            }
        };
        set(&self.wide, 8, |address| address);
        set(self.inverse.as_deref().unwrap_or_default(), 4, |address| {
            (address + 4).wrapping_neg()
        });
        set(&self.narrow, 4, |address| address);
        bytes
    }

    /// Its vmlinux.
    pub fn elf(&self) -> Vec<u8> {
        let (page, size) = (PAGE as u64, self.bytes.len() as u64);
        let per_cpu = size.next_multiple_of(page);
        let per_cpu_address = if self.inverse.is_some() {
            0
        } else {
            VIRTUAL_BASE + per_cpu
        };
        let program = |kind: u64, offset: u64, address: u64, in_file: u64, in_memory: u64| {
            [
                kind | 7 << 32,
                page + offset,
                address,
                LINK_ADDRESS + offset,
                in_file,
                in_memory,
                page,
            ]
        };
        let notes = self.notes.end - self.notes.start;
        let programs = [
            program(1, 0, VIRTUAL_BASE, size, size),
            program(1, per_cpu, per_cpu_address, page, page + self.bss),
            program(
                4,
                self.notes.start,
                VIRTUAL_BASE + self.notes.start,
                notes,
                notes,
            ),
        ];
        let mut file = [
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0",
            [2_u16, 62, 1, 0].as_bytes(),
            [LINK_ADDRESS, 64, 0].as_bytes(),
            [0_u16, 0, 64, 56, 3, 64, 0, 0].as_bytes(),
            programs.as_bytes(),
        ]
        .concat();
        file.resize(PAGE, 0);
        file.extend(self.linked());
        file.resize(index(2 * page + per_cpu), 0);
        file
    }

    /// Its `vmlinux.relocs`.
    pub fn table(&self) -> Vec<u8> {
        let lists = [Some(&self.wide), self.inverse.as_ref(), Some(&self.narrow)]
            .into_iter()
            .flatten();
        let words = lists.flat_map(|sites| {
            [0].into_iter()
                .chain(sites.iter().map(|site| site + low_word(VIRTUAL_BASE)))
        });
        words.flat_map(u32::to_le_bytes).collect()
    }

    /// What a bzImage of it would pack.
    pub fn payload(&self) -> Vec<u8> {
        [self.elf(), self.table()].concat()
    }

    /// It, prepared.
    pub fn prepared(&self) -> Vec<u8> {
        let kernel = Vmlinux::parse(self.elf()).expect("a sample is sound");
        let table = table_from_bytes(&kernel, &self.table()).expect("a sample's table is sound");
        assemble(&kernel, &table, None).expect("a sample has few sections")
    }
}

/// A bzImage around `payload`. Its loader asks the keyboard controller for a reset.
pub fn bzimage(payload: &[u8]) -> Vec<u8> {
    const BODY: usize = 1024;
    const PAYLOAD: usize = 0x300;
    let mut file = vec![0; BODY + PAYLOAD];
    let mut set = |at: usize, bytes: &[u8]| file[at..at + bytes.len()].copy_from_slice(bytes);
    set(0x1f1, &[1]);
    set(
        0x1f4,
        word((PAYLOAD + payload.len()).div_ceil(16)).as_bytes(),
    );
    set(0x1fe, b"\x55\xaa\xeb\x6aHdrS\x0f\x02");
    set(0x211, &[1]);
    set(0x214, low_word(MIB).as_bytes());
    set(
        0x22c,
        [0x7fff_ffff, low_word(2 * MIB), 0x0001_1501, 2047].as_bytes(),
    );
    set(0x248, [word(PAYLOAD), word(payload.len())].as_bytes());
    set(0x258, [LINK_ADDRESS, 8 * MIB].as_bytes());
    set(BODY + 0x200, b"\xb0\xfe\xe6\x64\xf4");
    file.extend(payload);
    file
}

/// An ELF file with `code` at `address`, and the note of a PVH entry.
pub fn pvh_kernel(code: &[u8], elf_entry: u64, address: u64, pvh_entry: u32) -> Vec<u8> {
    let words = |words: &[u64]| {
        words
            .iter()
            .flat_map(|it| it.to_le_bytes())
            .collect::<Vec<_>>()
    };
    let note = [4, 4, 18, u32::from_le_bytes(*b"Xen\0"), pvh_entry].map(u32::to_le_bytes);
    let size = code.len() as u64;
    [
        &b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x3e\0\x01\0\0\0"[..],
        &words(&[elf_entry, 64, 0, 56 << 48 | 64 << 32, 2]),
        &words(&[1, 176, elf_entry, address, size, 4096, 1]),
        &words(&[4, 176 + size, 0, 0, 20, 20, 4]),
        code,
        note.as_flattened(),
    ]
    .concat()
}

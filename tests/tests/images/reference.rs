//! A shuffle written for clarity. It shares nothing with the real one but the list of moves: it
//! reads the linker's relocations anew, and rebuilds each table by decoding and sorting it.

use std::collections::HashMap;
use std::ops::Range;

use goblin::elf::Elf;
use goblin::elf::reloc::{
    R_X86_64_64, R_X86_64_NONE, R_X86_64_PC32, R_X86_64_PC64, R_X86_64_PLT32,
};
use goblin::elf::section_header::SHT_NOTE;
use goblin::elf::sym::STT_SECTION;
use jumpjack_rando::Move;

use crate::{BASE, moved, size};

pub struct Reference<'a> {
    elf: &'a Elf<'a>,
    symbols: HashMap<&'a str, u64>,
    moves: &'a [Move],
    slide: u64,
    /// The kernel after the slide alone.
    old: &'a [u8],
    new: Vec<u8>,
}

pub fn shuffle(elf: &Elf, slid: &[u8], slide: u64, moves: &[Move]) -> Vec<u8> {
    let symbols = elf
        .syms
        .iter()
        .map(|symbol| (&elf.strtab[symbol.st_name], symbol.st_value))
        .collect();
    let mut reference = Reference {
        elf,
        symbols,
        moves,
        slide,
        old: slid,
        new: slid.to_vec(),
    };
    reference.move_text();
    reference.relocate();
    reference.sort_exceptions();
    reference.sort_orc();
    reference.sort_mcount();
    reference.sort_kallsyms();
    reference.new
}

fn read(image: &[u8], address: u64, width: usize) -> u64 {
    image[size(address - BASE)..][..width]
        .iter()
        .rev()
        .fold(0, |value, &byte| value << 8 | u64::from(byte))
}

impl<'a> Reference<'a> {
    fn bytes(&self, address: u64, length: u64) -> &'a [u8] {
        &self.old[size(address - BASE)..][..size(length)]
    }

    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.new[size(address - BASE)..][..bytes.len()].copy_from_slice(bytes);
    }

    fn write(&mut self, address: u64, width: usize, value: u64) {
        self.put(address, &value.to_le_bytes()[..width]);
    }

    /// What a self-relative word points at.
    fn follow(&self, address: u64) -> u64 {
        address.wrapping_add_signed((read(self.old, address, 4) << 32).cast_signed() >> 32)
    }

    fn point(&mut self, address: u64, target: u64) {
        self.write(address, 4, target.wrapping_sub(address));
    }

    /// Empty where the kernel lacks the table.
    fn table(&self, name: &str) -> Range<u64> {
        let bound = |edge| {
            self.symbols
                .get(format!("__{edge}_{name}").as_str())
                .copied()
                .unwrap_or(0)
        };
        bound("start")..bound("stop")
    }

    fn move_text(&mut self) {
        for piece in self.moves {
            self.put(
                piece.linked.start,
                &vec![0xcc; size(piece.linked.end - piece.linked.start)],
            );
        }
        for piece in self.moves {
            self.put(
                moved(self.moves, piece.linked.start),
                self.bytes(piece.linked.start, piece.linked.end - piece.linked.start),
            );
        }
    }

    fn relocate(&mut self) {
        let sorted = ["__ex_table", "orc_unwind_ip", "mcount_loc"].map(|name| self.table(name));
        for (number, relocations) in &self.elf.shdr_relocs {
            let section =
                &self.elf.section_headers[self.elf.section_headers[*number].sh_info as usize];
            let template = if section.sh_addr == 0 {
                self.symbols["__per_cpu_load"]
            } else {
                0
            };
            for relocation in relocations
                .iter()
                .filter(|relocation| relocation.r_type != R_X86_64_NONE)
            {
                let site = relocation.r_offset + template;
                if !section.is_alloc()
                    || section.sh_type == SHT_NOTE
                    || sorted.iter().any(|table| table.contains(&site))
                {
                    continue;
                }
                let symbol = self.elf.syms.get(relocation.r_sym).unwrap();
                let is_relative = matches!(
                    relocation.r_type,
                    R_X86_64_PC32 | R_X86_64_PLT32 | R_X86_64_PC64
                );
                let mut target = symbol.st_value;
                if symbol.st_type() == STT_SECTION {
                    let from_next_instruction = if is_relative && section.is_executable() {
                        4
                    } else {
                        0
                    };
                    target = target
                        .wrapping_add_signed(relocation.r_addend.unwrap() + from_next_instruction);
                }
                let is_to_code = self
                    .elf
                    .section_headers
                    .get(symbol.st_shndx)
                    .is_some_and(|section| section.is_executable());
                let distance = |address| moved(self.moves, address).wrapping_sub(address);
                let change = (if is_to_code { distance(target) } else { 0 })
                    .wrapping_sub(if is_relative { distance(site) } else { 0 });
                let width = if matches!(relocation.r_type, R_X86_64_64 | R_X86_64_PC64) {
                    8
                } else {
                    4
                };
                self.write(
                    moved(self.moves, site),
                    width,
                    read(self.old, site, width).wrapping_add(change),
                );
            }
        }
    }

    fn sort_exceptions(&mut self) {
        let rows = self.table("__ex_table").step_by(12);
        let decode = |row| {
            (
                moved(self.moves, self.follow(row)),
                moved(self.moves, self.follow(row + 4)),
                self.bytes(row + 8, 4),
            )
        };
        let mut entries: Vec<_> = rows.clone().map(decode).collect();
        entries.sort_by_key(|entry| entry.0);
        for (row, (instruction, fix_up, kind)) in rows.zip(entries) {
            self.point(row, instruction);
            self.point(row + 4, fix_up);
            self.put(row + 8, kind);
        }
    }

    fn sort_orc(&mut self) {
        let rows = self
            .table("orc_unwind_ip")
            .step_by(4)
            .zip(self.table("orc_unwind").step_by(6));
        let (mut entries, mut previous) = (Vec::new(), 0);
        for (row, rule) in rows.clone() {
            let (address, rule) = (self.follow(row), self.bytes(rule, 6));
            // The empty rule that ends a function goes with the byte before it.
            let start_of = |address| {
                self.moves
                    .partition_point(|piece| piece.linked.start <= address)
            };
            let is_end =
                rule == [0; 6] && previous < address && start_of(previous) == start_of(address - 1);
            let anchor = address - u64::from(is_end);
            entries.push((moved(self.moves, anchor), u64::from(is_end), rule));
            previous = address;
        }
        entries.sort_by_key(|entry| entry.0);
        for ((row, place), (anchor, past, rule)) in rows.zip(entries) {
            self.point(row, anchor + past);
            self.put(place, rule);
        }
    }

    fn sort_mcount(&mut self) {
        let rows = self.table("mcount_loc").step_by(8);
        let mut calls: Vec<_> = rows
            .clone()
            .map(|row| moved(self.moves, read(self.old, row, 8).wrapping_sub(self.slide)))
            .collect();
        calls.sort_unstable();
        for (row, call) in rows.zip(calls) {
            self.write(row, 8, call.wrapping_add(self.slide));
        }
    }

    /// The address in a row of `kallsyms_offsets`, and how to write one back.
    fn symbol_codec(
        &self,
    ) -> (
        impl Fn(u64) -> u64 + use<'a>,
        impl Fn(u64, u64) -> u64 + use<>,
    ) {
        let old = self.old;
        let base =
            (self.symbols.get("kallsyms_relative_base")).map(|&at| read(old, at, 8) - self.slide);
        // Where per-CPU symbols count up from 0, all others count down from the base.
        let counts_down = self.symbols["__per_cpu_start"] == 0;
        let decode = move |row: u64| match (base, read(old, row, 4)) {
            (None, value) => row.wrapping_add_signed((value << 32).cast_signed() >> 32),
            (Some(base), value) if !counts_down => base + value,
            (Some(_), value) if value >> 31 == 0 => value,
            (Some(base), value) => base + (0xffff_ffff - value),
        };
        let encode = move |row: u64, address: u64| match base {
            None => address.wrapping_sub(row),
            Some(base) if !counts_down => address - base,
            Some(base) if address < base => address,
            Some(base) => 0xffff_ffff - (address - base),
        };
        (decode, encode)
    }

    fn sort_kallsyms(&mut self) {
        let [count, offsets, names, markers, by_name] =
            ["num_syms", "offsets", "names", "markers", "seqs_of_names"]
                .map(|array| self.symbols[format!("kallsyms_{array}").as_str()]);
        let (count, (decode, encode)) = (read(self.old, count, 4), self.symbol_codec());

        let (mut entries, mut at) = (Vec::new(), names);
        for number in 0..count {
            let address = moved(self.moves, decode(offsets + 4 * number));
            let length = match self.bytes(at, 2) {
                &[low, high] if low >= 0x80 => 2 + u64::from(low - 0x80) + 128 * u64::from(high),
                short => 1 + u64::from(short[0]),
            };
            entries.push((address, number, self.bytes(at, length)));
            at += length;
        }
        entries.sort();

        let (mut new_numbers, mut at) = (HashMap::new(), names);
        for (number, (address, old_number, name)) in (0..).zip(entries) {
            let row = offsets + 4 * number;
            self.write(row, 4, encode(row, address));
            if number % 256 == 0 {
                self.write(markers + number / 256 * 4, 4, at - names);
            }
            self.put(at, name);
            at += name.len() as u64;
            new_numbers.insert(old_number, number);
        }
        for row in (by_name..by_name + 3 * count).step_by(3) {
            let old_number = read(self.old, row, 3).swap_bytes() >> 40;
            self.put(row, &new_numbers[&old_number].to_be_bytes()[5..]);
        }
    }
}

//! The baseline where there is no peer: a process that only reads a kernel into fresh 4 KiB pages.
//! A monitor that loads a kernel in the ordinary way cannot be faster.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::program_header::PT_LOAD;
use goblin::elf::{Elf, ProgramHeader};
use memmap2::{Advice, MmapMut};

use crate::stopwatch::{MEMORY_MIB, print_mark, size};

pub fn run(kernel: &Path) {
    let (file, mut start) = (File::open(kernel).expect("the kernel opens"), [0; 4096]);
    file.read_exact_at(&mut start, 0).expect("it has headers");
    let header = Elf::parse_header(&start).expect("it is an ELF file");
    let programs = ProgramHeader::parse(
        &start,
        size(header.e_phoff),
        header.e_phnum.into(),
        Ctx::new(Container::Big, Endian::Little),
    );

    let mut memory = MmapMut::map_anon(size(MEMORY_MIB << 20)).expect("there is memory");
    // A host without huge pages refuses this advice, and needs none.
    let _ = memory.advise(Advice::NoHugePage);
    for segment in programs
        .expect("it has segments")
        .iter()
        .filter(|program| program.p_type == PT_LOAD)
    {
        let bytes = &mut memory[size(segment.p_paddr)..][..size(segment.p_filesz)];
        file.read_exact_at(bytes, segment.p_offset)
            .expect("it is whole");
    }
    print_mark();
}

//! Xen's PVH boot protocol, for kernels that have no 64-bit entry of Linux's kind.
//!
//! Such a kernel runs where it was linked. It is entered in 32-bit mode, and EBX leads to all else.

use jumpjack_base::{InputFile, MIB, PhysAddr, PhysRange};
use jumpjack_error::{Context, Error, Result};
use jumpjack_rando::{CommandLine, Mode};
use linux_loader::elf::{ELFCLASS64, EM_X86_64, Elf64_Ehdr, Elf64_Phdr, PT_LOAD, PT_NOTE};
use linux_loader::start_info::{
    XEN_HVM_START_MAGIC_VALUE, hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use vm_memory::ByteValued;

use super::randomization::{Request, Shortfall};
use super::{Loaded, Protocol, does_not_fit, load_initrd, params, read_into};
use crate::arch::memory_map::{ACPI_TABLES, BOOT_PARAMS, COMMAND_LINE, DEVICE_HOLE};
use crate::memory::FreshMemory;
use crate::{BootSource, MemoryMap, to_u32, to_usize};

const ENTRY_NOTE: (&[u8], u32) = (b"Xen\0", 18);
const LINUX_NOTE: &[u8] = b"Linux\0";
/// No kernel comes near these.
const MAX_SEGMENTS: u16 = 64;
const MAX_NOTES: u64 = 64 << 10;

pub(super) struct PvhKernel {
    entry: PhysAddr,
    segments: Vec<Elf64_Phdr>,
}

impl PvhKernel {
    /// Nothing for Linux, whose PVH entry cannot be told that it is randomized, unless it has no other.
    /// Nothing either for a damaged file, of which the loader for a vmlinux says what is wrong.
    pub fn find(file: &InputFile) -> Option<Self> {
        let (header, programs) = read_headers(file)?;
        let (mut entry, mut is_linux) = (None, false);
        for program in programs.iter().filter(|it| it.p_type == PT_NOTE) {
            let mut bytes = vec![0; to_usize(program.p_filesz.min(MAX_NOTES))];
            file.read_at(&mut bytes, program.p_offset).ok()?;
            for (name, kind, value) in notes(&bytes, program.p_align) {
                is_linux |= name == LINUX_NOTE;
                if (name, kind) == ENTRY_NOTE {
                    entry = value.first_chunk().copied().map(u32::from_le_bytes);
                }
            }
        }
        let is_loaded = |it: &Elf64_Phdr| it.p_type == PT_LOAD && it.p_memsz > 0;
        let kernel = Self {
            entry: PhysAddr(entry?.into()),
            segments: programs.into_iter().filter(is_loaded).collect(),
        };
        (!is_linux || !kernel.has_code_at(header.e_entry)).then_some(kernel)
    }

    fn has_code_at(&self, address: u64) -> bool {
        (self.segments.iter()).any(|it| address.wrapping_sub(it.p_paddr) < it.p_filesz)
    }

    pub fn load(
        &self,
        source: &BootSource,
        line: CommandLine,
        map: MemoryMap,
        memory: &mut FreshMemory,
    ) -> Result<Loaded> {
        let (file, mut free) = (&source.kernel, map.free_ram());
        let request = Request::new(source, line.has_flag("nokaslr"))?;
        let (mode, notes) = request.grant(file.path(), Mode::None, Shortfall::PVH_ONLY)?;
        let kernel = (self.range(file))
            .context(|| format!("cannot load \"{}\"", file.path().display()))
            .help("copy or build the kernel again")?;
        if !free.holds(&kernel) {
            let (start, end) = (kernel.start.0, kernel.end.0.div_ceil(MIB));
            return Err(Error::new(format!(
                "it is linked for the RAM from {start:#x} to {end} MiB"
            ))
            .context(does_not_fit(file.path(), None, map))
            .help("give the guest more memory, and link the kernel from 1 MiB to 3 GiB"));
        }
        for segment in self.segments.iter().filter(|it| it.p_filesz > 0) {
            let start = PhysAddr(segment.p_paddr);
            read_into(
                file,
                segment.p_offset,
                &(start..start + segment.p_filesz),
                memory,
            )?;
        }
        // A kernel may take the RAM straight after itself before it looks where the initrd is.
        free.reserve(PhysAddr(0)..kernel.end);
        let load = |file| load_initrd(file, &mut free, DEVICE_HOLE.start, map, memory);
        Ok(Loaded {
            entry: self.entry,
            protocol: Protocol::Pvh,
            mode,
            notes,
            line,
            layout: None,
            header: Default::default(),
            kernel,
            initrd: source.initrd.as_ref().map(load).transpose()?,
            _tables: None,
        })
    }

    fn range(&self, file: &InputFile) -> Result<PhysRange> {
        if !self.has_code_at(self.entry.0) {
            return Err(Error::new("its PVH entry is not a loaded physical address"));
        }
        let mut range = self.entry..self.entry;
        for segment in &self.segments {
            let is_in_file = segment.p_offset.saturating_add(segment.p_filesz) <= file.size();
            let end = (segment.p_paddr.checked_add(segment.p_memsz))
                .filter(|_| is_in_file && segment.p_filesz <= segment.p_memsz)
                .ok_or_else(|| Error::new("a segment is cut or damaged"))?;
            range = range.start.min(PhysAddr(segment.p_paddr))..range.end.max(PhysAddr(end));
        }
        Ok(range)
    }
}

fn read_headers(file: &InputFile) -> Option<(Elf64_Ehdr, Vec<Elf64_Phdr>)> {
    let mut header = Elf64_Ehdr::default();
    file.read_at(header.as_mut_slice(), 0).ok()?;
    let is_ours = header.e_ident[4] == ELFCLASS64 && header.e_machine == EM_X86_64;
    if !is_ours || header.e_phnum > MAX_SEGMENTS {
        return None;
    }
    let mut table = vec![0; usize::from(header.e_phnum) * size_of::<Elf64_Phdr>()];
    file.read_at(&mut table, header.e_phoff).ok()?;
    let programs = table.chunks(size_of::<Elf64_Phdr>()).map(|bytes| {
        let mut program = Elf64_Phdr::default();
        program.as_mut_slice().copy_from_slice(bytes);
        program
    });
    Some((header, programs.collect()))
}

/// Each note's name, type and value.
fn notes(mut bytes: &[u8], alignment: u64) -> impl Iterator<Item = (&[u8], u32, &[u8])> {
    let alignment = if alignment == 8 { 8 } else { 4 };
    std::iter::from_fn(move || {
        let words: [[u8; 4]; 3] = *bytes.as_chunks().0.first_chunk()?;
        let [name_length, length, kind] = words.map(u32::from_le_bytes);
        let name = size_of_val(&words)..size_of_val(&words) + name_length as usize;
        let start = name.end.next_multiple_of(alignment);
        let note = (
            bytes.get(name)?,
            kind,
            bytes.get(start..start + length as usize)?,
        );
        let next = (start + length as usize).next_multiple_of(alignment);
        bytes = bytes.get(next..).unwrap_or_default();
        Some(note)
    })
}

/// The start information, and behind it the list of modules and the memory map.
pub(super) fn write_start_info(loaded: &Loaded, map: MemoryMap, memory: &mut FreshMemory) {
    let modules = BOOT_PARAMS + size_of::<hvm_start_info>() as u64;
    if let Some(initrd) = &loaded.initrd {
        let module = hvm_modlist_entry {
            paddr: initrd.start.0,
            size: initrd.end - initrd.start,
            ..Default::default()
        };
        memory.write(modules, module.as_slice());
    }
    let (regions, mut count) = (modules + size_of::<hvm_modlist_entry>() as u64, 0);
    for (range, type_) in params::e820(map) {
        let region = hvm_memmap_table_entry {
            addr: range.start.0,
            size: range.end - range.start,
            type_,
            reserved: 0,
        };
        memory.write(
            regions + count * size_of_val(&region) as u64,
            region.as_slice(),
        );
        count += 1;
    }
    let info = hvm_start_info {
        magic: XEN_HVM_START_MAGIC_VALUE,
        version: 1,
        nr_modules: loaded.initrd.is_some().into(),
        modlist_paddr: loaded.initrd.as_ref().map_or(0, |_| modules.0),
        cmdline_paddr: COMMAND_LINE.0,
        rsdp_paddr: ACPI_TABLES.0,
        memmap_paddr: regions.0,
        memmap_entries: to_u32(count),
        ..Default::default()
    };
    memory.write(BOOT_PARAMS, info.as_slice());
}

//! The headers of a vmlinux: which bytes of the file go where.
//!
//! From here on a place in the kernel is an *offset*: its distance from the lowest loaded byte.

use std::ops::Range;

use goblin::container::{Container, Ctx, Endian};
use goblin::elf::header::{self, EM_X86_64, ET_EXEC};
use goblin::elf::program_header::{PT_DYNAMIC, PT_INTERP, PT_LOAD, PT_NOTE};
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR, SHT_NOBITS};
use goblin::elf::{Elf, Header, ProgramHeader, SectionHeader};

use crate::address::{KERNEL_MAP, KERNEL_WINDOW, SLOT_SIZE};
use crate::bytes::{index, word};
use crate::error::{ErrorKind, Result, damaged};
use crate::file::Source;
use crate::{MIB, PhysAddr};

pub(crate) const ELF_HEADER_SIZE: u64 = 64;
pub(crate) const PROGRAM_HEADER_SIZE: u64 = 56;
pub(crate) const SECTION_HEADER_SIZE: u64 = 64;
pub(crate) const ELF_64: Ctx = Ctx {
    container: Container::Big,
    le: Endian::Little,
};
/// A longer one is cut, since all sections could share it.
const MAX_SECTION_NAME: usize = 200;
const MAX_SECTION_NAMES: u64 = 16 * MIB;

/// Bytes of the file that are loaded, and the offset that they go to.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Extent {
    pub offsets: Range<usize>,
    pub file_position: u64,
}

#[derive(Debug)]
pub(crate) struct Image {
    #[cfg_attr(not(feature = "prepare"), expect(dead_code))]
    pub header: Header,
    pub sections: Vec<SectionHeader>,
    section_names: Vec<u8>,
    pub programs: Vec<ProgramHeader>,
    /// Ascending and disjoint.
    pub segments: Vec<Extent>,
    /// The physical address that the kernel was linked for.
    pub link_address: PhysAddr,
    /// Bytes from the lowest loaded one to the end of the zeroed areas.
    pub size: usize,
    pub entry: usize,
    /// The template of per-CPU data, in kernels that link it at address 0 (SMP, before 6.15).
    pub per_cpu: Option<Range<usize>>,
    pub notes: Vec<Range<usize>>,
}

impl Image {
    pub fn read(source: &(impl Source + ?Sized)) -> Result<Self> {
        let header = read_header(source)?;
        let table = source.read(
            header.e_phoff,
            u64::from(header.e_phnum) * PROGRAM_HEADER_SIZE,
        )?;
        let programs =
            ProgramHeader::parse(&table, 0, header.e_phnum.into(), ELF_64).map_err(damaged)?;
        if header.e_type != ET_EXEC
            || programs
                .iter()
                .any(|program| matches!(program.p_type, PT_INTERP | PT_DYNAMIC))
        {
            return Err(ErrorKind::NotAKernel("a program, a library or an object file").into());
        }

        let mut loads: Vec<_> = programs
            .iter()
            .filter(|program| program.p_type == PT_LOAD && program.p_memsz > 0)
            .collect();
        loads.sort_by_key(|load| load.p_paddr);
        let base = loads
            .first()
            .ok_or_else(|| damaged("it has nothing to load"))?
            .p_paddr;
        let size = check_segments(source, &loads)? - base;
        let offsets = |program: &ProgramHeader| {
            let start = index(program.p_paddr.wrapping_sub(base));
            start..start.saturating_add(index(program.p_filesz))
        };
        let segments: Vec<_> = loads
            .iter()
            .map(|load| Extent {
                offsets: offsets(load),
                file_position: load.p_offset,
            })
            .collect();

        let entry = index(header.e_entry.wrapping_sub(base));
        if !segments
            .iter()
            .any(|segment| segment.offsets.contains(&entry))
        {
            return Err(damaged("its entry point is not a loaded physical address"));
        }
        let (sections, section_names) = read_sections(source, &header)?;
        Ok(Self {
            header,
            sections,
            section_names,
            segments,
            link_address: PhysAddr(base),
            size: index(size),
            entry,
            per_cpu: loads
                .iter()
                .find(|load| load.p_vaddr == 0)
                .map(|load| offsets(load)),
            notes: programs
                .iter()
                .filter(|program| program.p_type == PT_NOTE)
                .map(offsets)
                .collect(),
            programs,
        })
    }

    /// The link-time virtual address of offset 0.
    pub fn virtual_base(&self) -> u64 {
        KERNEL_MAP + self.link_address.0
    }

    pub fn can_slide(&self) -> bool {
        self.link_address.0.is_multiple_of(SLOT_SIZE)
    }

    pub fn section_name(&self, section: &SectionHeader) -> &[u8] {
        let rest = self
            .section_names
            .get(section.sh_name..)
            .unwrap_or_default();
        let rest = &rest[..rest.len().min(MAX_SECTION_NAME)];
        rest.split(|&byte| byte == 0).next().unwrap_or_default()
    }

    pub fn section(&self, name: &str) -> Option<&SectionHeader> {
        self.sections
            .iter()
            .find(|section| self.section_name(section) == name.as_bytes())
    }

    /// The offsets of a loaded section.
    pub fn offsets_of(&self, section: &SectionHeader) -> Option<Range<usize>> {
        if section.sh_flags & u64::from(SHF_ALLOC) == 0 {
            return None;
        }
        self.programs
            .iter()
            .filter(|program| program.p_type == PT_LOAD && program.p_memsz > 0)
            .find_map(|load| {
                let inside = section.sh_addr.checked_sub(load.p_vaddr)?;
                if inside.checked_add(section.sh_size)? > load.p_memsz {
                    return None;
                }
                let start = load.p_paddr - self.link_address.0 + inside;
                Some(index(start)..index(start + section.sh_size))
            })
    }

    pub fn code(&self) -> impl Iterator<Item = Range<usize>> {
        let is_code = |section: &&SectionHeader| section.sh_flags & u64::from(SHF_EXECINSTR) != 0;
        self.sections
            .iter()
            .filter(is_code)
            .filter_map(|section| self.offsets_of(section))
    }

    /// Sections such as .bss, which the file may spell out as zeros in the middle of a segment.
    pub fn blank_sections(&self) -> Vec<Range<usize>> {
        let blank = self
            .sections
            .iter()
            .filter(|section| section.sh_type == SHT_NOBITS);
        blank
            .filter_map(|section| self.offsets_of(section))
            .collect()
    }

    /// Whether each of the ascending `sites` has `width` loaded bytes.
    pub fn holds_all<T>(&self, sites: &[T], offset: impl Fn(&T) -> u32, width: usize) -> bool {
        let before = |limit: usize| sites.partition_point(|site| offset(site) < word(limit));
        let inside = |segment: &Extent| {
            before((segment.offsets.end + 1).saturating_sub(width))
                .saturating_sub(before(segment.offsets.start))
        };
        self.segments.iter().map(inside).sum::<usize>() == sites.len()
    }
}

/// Copies the parts of `extents` that fall in `window`, whose first byte is offset `start`.
pub(crate) fn copy_extents(
    source: &(impl Source + ?Sized),
    extents: &[Extent],
    window: &mut [u8],
    start: usize,
) -> Result<()> {
    for extent in extents {
        let (from, to) = (
            extent.offsets.start.max(start),
            extent.offsets.end.min(start + window.len()),
        );
        if from < to {
            let position = extent.file_position + (from - extent.offsets.start) as u64;
            source.fill(&mut window[from - start..to - start], position)?;
        }
    }
    Ok(())
}

fn read_header(source: &(impl Source + ?Sized)) -> Result<Header> {
    let header = Elf::parse_header(&source.read(0, ELF_HEADER_SIZE)?).map_err(damaged)?;
    let foreign = match header.e_machine {
        EM_X86_64
            if header.container().is_ok_and(|size| size.is_big())
                && header.endianness().is_ok_and(|order| order.is_little()) =>
        {
            None
        }
        EM_X86_64 | header::EM_386 => Some("32-bit x86"),
        header::EM_AARCH64 => Some("AArch64"),
        other => Some(header::machine_to_str(other)),
    };
    if let Some(architecture) = foreign {
        return Err(ErrorKind::ForeignArchitecture(architecture.into()).into());
    }
    let sized = |count: u16, size: u16, expected: u64| count == 0 || u64::from(size) == expected;
    if !sized(header.e_phnum, header.e_phentsize, PROGRAM_HEADER_SIZE)
        || !sized(header.e_shnum, header.e_shentsize, SECTION_HEADER_SIZE)
    {
        return Err(damaged("its ELF headers have the wrong size"));
    }
    Ok(header)
}

/// Returns the end of the last segment.
fn check_segments(source: &(impl Source + ?Sized), loads: &[&ProgramHeader]) -> Result<u64> {
    let mut end = MIB;
    for load in loads {
        source.require(load.p_offset, load.p_filesz)?;
        if load.p_paddr < end || load.p_filesz > load.p_memsz {
            return Err(damaged(
                "its segments overlap each other or the first MiB of memory",
            ));
        }
        end = load.p_paddr.saturating_add(load.p_memsz);
    }
    if end > KERNEL_WINDOW {
        return Err(ErrorKind::TooLarge {
            what: "its highest load address",
            limit_mib: KERNEL_WINDOW / MIB,
        }
        .into());
    }
    Ok(end)
}

fn read_sections(
    source: &(impl Source + ?Sized),
    header: &Header,
) -> Result<(Vec<SectionHeader>, Vec<u8>)> {
    if header.e_shnum == 0 {
        return Ok(Default::default());
    }
    let table = source.read(
        header.e_shoff,
        u64::from(header.e_shnum) * SECTION_HEADER_SIZE,
    )?;
    let sections =
        SectionHeader::parse_from(&table, 0, header.e_shnum.into(), ELF_64).map_err(damaged)?;
    let names = match sections.get(usize::from(header.e_shstrndx)) {
        Some(names) if names.sh_size <= MAX_SECTION_NAMES => {
            source.read(names.sh_offset, names.sh_size)?
        }
        _ => return Err(damaged("its section names are missing")),
    };
    Ok((sections, names))
}

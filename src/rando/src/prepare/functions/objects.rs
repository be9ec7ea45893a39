//! What only the object files know about a text section, since linking erases it.

use std::collections::HashMap;
use std::path::Path;

use goblin::elf::reloc::{R_X86_64_PC32, R_X86_64_PLT32};
use goblin::elf::section_header::{SHF_ALLOC, SHF_EXECINSTR};
use goblin::elf::sym::{STT_FUNC, STT_SECTION};
use goblin::elf::{Elf, SectionHeader};

use super::{read_file, refuse};
use crate::error::Result;

#[derive(Debug, Default, Clone, Copy)]
pub(super) struct TextSection {
    pub alignment: u64,
    /// A symbol or a reference names the address just past its last byte. In the linked kernel,
    /// that could not be told from the start of the next section.
    pub end_is_named: bool,
    /// How many functions are in it, their padding prefixes aside.
    pub functions: usize,
}

/// The text sections of one object file, by name and size.
pub(super) fn text_sections(
    folder: &Path,
    object: &str,
) -> Result<HashMap<(String, u64), TextSection>> {
    let bytes = read_file(&folder.join(object))
        .map_err(|_| refuse(format!("{object} of its build cannot be read")))?;
    let elf = Elf::parse(&bytes)
        .map_err(|_| refuse(format!("{object} of its build is not an ELF object")))?;
    let name_of =
        |section: &SectionHeader| elf.shdr_strtab.get_at(section.sh_name).unwrap_or_default();
    let is_code = |section: &&SectionHeader| section.sh_flags & u64::from(SHF_EXECINSTR) != 0;
    let mut found = vec![TextSection::default(); elf.section_headers.len()];

    let mut starts = std::collections::HashSet::new();
    for symbol in elf
        .syms
        .iter()
        .filter(|symbol| symbol.st_type() != STT_SECTION)
    {
        let Some(section) = elf.section_headers.get(symbol.st_shndx).filter(is_code) else {
            continue;
        };
        let name = elf.strtab.get_at(symbol.st_name).unwrap_or_default();
        let is_function = symbol.st_type() == STT_FUNC
            && !name.starts_with("__pfx_")
            && !name.starts_with("__cfi_");
        found[symbol.st_shndx].end_is_named |= symbol.st_value >= section.sh_size;
        found[symbol.st_shndx].functions +=
            usize::from(is_function && starts.insert((symbol.st_shndx, symbol.st_value)));
    }

    for (number, relocations) in &elf.shdr_relocs {
        let Some(patched) = elf
            .section_headers
            .get(elf.section_headers[*number].sh_info as usize)
        else {
            continue;
        };
        // ORC's rows at the ends of sections are told apart by their content.
        if patched.sh_flags & u64::from(SHF_ALLOC) == 0
            || name_of(patched).starts_with(".discard")
            || name_of(patched) == ".orc_unwind_ip"
        {
            continue;
        }
        for relocation in relocations {
            let Some(symbol) = elf
                .syms
                .get(relocation.r_sym)
                .filter(|symbol| symbol.st_type() == STT_SECTION)
            else {
                continue;
            };
            let Some(target) = elf.section_headers.get(symbol.st_shndx).filter(is_code) else {
                continue;
            };
            let inside = relocation
                .r_addend
                .unwrap_or(0)
                .wrapping_add(end_of_instruction(relocation.r_type, patched))
                .cast_unsigned();
            if inside > target.sh_size
                && relocation.r_type != 0
                && name_of(target).contains("text")
                && !is_never_moved(name_of(target))
            {
                return Err(refuse(format!(
                    "{} of {object} refers to an address outside {}",
                    name_of(patched),
                    name_of(target)
                )));
            }
            found[symbol.st_shndx].end_is_named |= inside == target.sh_size;
        }
    }

    let mut sections: HashMap<_, TextSection> = HashMap::new();
    for (header, found) in elf
        .section_headers
        .iter()
        .zip(found)
        .filter(|(header, _)| is_code(header))
    {
        // Twins of one name and size cannot be told apart in the map, so each gets the stricter.
        let section = sections
            .entry((name_of(header).to_owned(), header.sh_size))
            .or_default();
        section.alignment = section.alignment.max(header.sh_addralign).max(1);
        section.end_is_named |= found.end_is_named;
        section.functions = section.functions.max(found.functions);
    }
    Ok(sections)
}

/// In code, a PC-relative word counts from the end of its instruction, and the addend allows for that.
pub(super) fn end_of_instruction(kind: u32, patched: &SectionHeader) -> i64 {
    let is_code = patched.sh_flags & u64::from(SHF_EXECINSTR) != 0;
    if is_code && matches!(kind, R_X86_64_PC32 | R_X86_64_PLT32) {
        4
    } else {
        0
    }
}

fn is_never_moved(section: &str) -> bool {
    [".head.text", ".entry.text", ".init.text", ".exit.text"].contains(&section)
}

//! Turning the linker's relocations into the words that a shuffle changes.

use std::ops::Range;

use goblin::elf::reloc::{
    self, R_X86_64_32, R_X86_64_32S, R_X86_64_64, R_X86_64_NONE, R_X86_64_PC32, R_X86_64_PC64,
    R_X86_64_PLT32,
};
use goblin::elf::section_header::{SHF_EXECINSTR, SHN_ABS, SHN_UNDEF, SHT_NOTE};
use goblin::elf::sym::STT_SECTION;
use goblin::elf::{Reloc, SectionHeader, header::EM_X86_64};

use super::objects::end_of_instruction;
use super::units::Text;
use super::{Linked, refuse};
use crate::address::{KERNEL_MAP, KERNEL_WINDOW};
use crate::bytes::index;
use crate::error::Result;
use crate::shuffle::Site;

/// Sections that may point at functions because the kernel does not care in what order their
/// addresses come, or sorts them itself at boot. Any other might be searched by address.
const ORDER_FREE: &[&str] = &[
    ".text",
    ".rodata",
    ".data",
    ".data..percpu",
    ".data_nosave",
    "__init_rodata",
    ".init.text",
    ".init.data",
    ".exit.text",
    ".exit.data",
    ".altinstructions",
    ".altinstr_aux",
    ".altinstr_replacement",
    ".parainstructions",
    ".retpoline_sites",
    ".return_sites",
    ".call_sites",
    ".ibt_endbr_seal",
    ".cfi_sites",
    ".smp_locks",
    "__bug_table",
    "__kcfi_traps",
    "__ksymtab",
    "__ksymtab_gpl",
    "__param",
    "__modver",
    ".pci_fixup",
    ".x86_cpu_dev.init",
    ".apicdrivers",
    ".tracedata",
];
const ORDER_FREE_PREFIXES: &[&str] = &["runtime_mask_", "runtime_ptr_", "runtime_shift_"];

/// Checks every relocation outside the `rewritten` tables, and keeps those that a shuffle changes.
pub(super) fn find(linked: &Linked, text: &Text, rewritten: &[Range<usize>]) -> Result<Vec<Site>> {
    let (elf, image) = (&linked.elf, &linked.kernel.image);
    let mut sites = Vec::new();
    let mut text_has_relocations = false;
    for (number, relocations) in &elf.shdr_relocs {
        let Some(header) = elf
            .section_headers
            .get(elf.section_headers[*number].sh_info as usize)
        else {
            continue;
        };
        // Any user of the guest can read the notes, so they must not learn the layout.
        let Some(offsets) = image
            .offsets_of(header)
            .filter(|_| header.sh_type != SHT_NOTE)
        else {
            continue;
        };
        let name = elf.shdr_strtab.get_at(header.sh_name).unwrap_or_default();
        text_has_relocations |= name == ".text";
        let is_known = ORDER_FREE.contains(&name)
            || ORDER_FREE_PREFIXES
                .iter()
                .any(|prefix| name.starts_with(prefix));
        let section = Section {
            linked,
            text,
            header,
            name,
        };

        for relocation in relocations
            .iter()
            .filter(|relocation| relocation.r_type != R_X86_64_NONE)
        {
            let offset = offsets
                .start
                .wrapping_add(index(relocation.r_offset.wrapping_sub(header.sh_addr)));
            if rewritten.iter().any(|table| table.contains(&offset)) {
                continue;
            }
            if let Some(site) = section.site(&relocation, offset)? {
                if !is_known {
                    return Err(refuse(format!(
                        "its table {name} points at functions, and is not understood"
                    )));
                }
                sites.push(site);
            }
        }
    }
    if !text_has_relocations {
        return Err(refuse("its vmlinux has been stripped of its relocations"));
    }
    Ok(sites)
}

struct Section<'a> {
    linked: &'a Linked<'a>,
    text: &'a Text,
    header: &'a SectionHeader,
    name: &'a str,
}

impl Section<'_> {
    fn site(&self, relocation: &Reloc, offset: usize) -> Result<Option<Site>> {
        let wrong = |how: &str| {
            refuse(format!(
                "the relocation at {:#x} in {} {how}",
                relocation.r_offset, self.name
            ))
        };
        let (width, is_relative) = match relocation.r_type {
            R_X86_64_64 => (8, false),
            R_X86_64_32 | R_X86_64_32S => (4, false),
            R_X86_64_PC32 | R_X86_64_PLT32 => (4, true),
            R_X86_64_PC64 => (8, true),
            other => {
                return Err(wrong(&format!(
                    "is of the unknown type {}",
                    reloc::r_to_str(other, EM_X86_64)
                )));
            }
        };
        let symbol = self
            .linked
            .elf
            .syms
            .get(relocation.r_sym)
            .ok_or_else(|| wrong("has no symbol"))?;
        let sum = symbol
            .st_value
            .wrapping_add_signed(relocation.r_addend.unwrap_or(0));
        let value = if is_relative {
            sum.wrapping_sub(relocation.r_offset)
        } else {
            sum
        };
        let found = self
            .linked
            .kernel
            .loaded
            .get(offset..)
            .and_then(|rest| rest.get(..width));
        if found != Some(&value.to_le_bytes()[..width]) {
            return Err(wrong(
                "does not match the bytes there, so something unknown has rewritten them",
            ));
        }

        // A named symbol is followed whatever is added to it; a local target is a section and a sum.
        let target = match symbol.st_type() {
            STT_SECTION => {
                sum.wrapping_add_signed(end_of_instruction(relocation.r_type, self.header))
            }
            _ => symbol.st_value,
        };
        let in_text = self
            .linked
            .elf
            .section_headers
            .get(symbol.st_shndx)
            .is_some_and(|section| section.sh_flags & u64::from(SHF_EXECINSTR) != 0);
        let gains = match u32::try_from(symbol.st_shndx) {
            Ok(SHN_ABS) if self.text.offsets.contains(&self.linked.offset(target)) => {
                return Err(wrong("is to an absolute symbol in the text"));
            }
            Ok(SHN_ABS | SHN_UNDEF) => 0,
            _ if !in_text => 0,
            _ => self
                .text
                .owner(self.linked.offset(target))
                .ok_or_else(|| wrong("points between functions"))?,
        };
        let own = self
            .text
            .owner(offset)
            .filter(|&unit| self.text.owner(offset + width - 1) == Some(unit));
        let own = own.ok_or_else(|| wrong("lies between functions"))?;
        let loses = if is_relative { own } else { 0 };
        if gains == loses {
            return Ok(None);
        }
        // Only the low word is patched. That is enough for an address in the kernel, slid or not,
        // and for its physical form, which hibernation takes of a function.
        let address = if sum < KERNEL_WINDOW {
            sum + KERNEL_MAP
        } else {
            sum
        };
        if width == 8
            && (is_relative || self.linked.offset(address) >= self.linked.kernel.loaded.len())
        {
            return Err(wrong(
                "is a 64-bit value that a move could carry out of its low half",
            ));
        }
        Ok(Some(Site::new(offset, gains, loses)))
    }
}

//! Writing a vmlinux again, with another set of sections behind its segments.

use goblin::elf::section_header::{SHF_ALLOC, SHN_LORESERVE, SHT_PROGBITS, SHT_STRTAB, SHT_SYMTAB};
use goblin::elf::{Header, SectionHeader, header, section_header};
use zerocopy::IntoBytes;

use super::Vmlinux;
use crate::bytes::{index, word};
use crate::error::{Result, damaged};
use crate::file::Source;
use crate::image::SECTION_HEADER_SIZE;
use crate::section;

/// The kernel's segments and symbols, and `contents` as our section. Relocation and debug sections
/// are left out; their entries stay, empty, because symbols refer to sections by number.
pub(crate) fn with_section(kernel: &Vmlinux, contents: &[u8]) -> Result<Vec<u8>> {
    let mut writer = Writer::new(kernel);
    writer.copy_sections(kernel, |_| {}, None)?;
    writer.add(section::NAME, SHT_PROGBITS, contents);
    writer.finish()
}

pub(crate) struct Writer {
    pub bytes: Vec<u8>,
    header: Header,
    sections: Vec<SectionHeader>,
    names: Vec<u8>,
}

impl Writer {
    /// Starts with the file up to the end of its segments, which keep their positions.
    pub fn new(kernel: &Vmlinux) -> Self {
        let end = kernel.end_of_segments().max(header::header64::SIZEOF_EHDR);
        Self {
            bytes: kernel.file[..end].to_vec(),
            header: kernel.image.header,
            sections: Vec::new(),
            names: vec![0],
        }
    }

    /// Takes over the loaded sections, passed through `change`, and the symbols or `new_symbols`.
    pub fn copy_sections(
        &mut self,
        kernel: &Vmlinux,
        change: impl Fn(&mut SectionHeader),
        new_symbols: Option<&[u8]>,
    ) -> Result<()> {
        let old = &kernel.image.sections;
        // Only one table is copied, or a small file could list the same large bytes many times.
        let symbols = old.iter().position(|it| it.sh_type == SHT_SYMTAB);
        let symbol_names = symbols.map(|number| old[number].sh_link as usize);
        for (number, section) in old.iter().enumerate() {
            let (mut copy, name) = (section.clone(), kernel.image.section_name(section));
            // Whatever its flags, it would hide the new one.
            let is_ours = name == section::NAME.as_bytes();
            if !is_ours && section.sh_flags & u64::from(SHF_ALLOC) != 0 {
                change(&mut copy);
            } else if !is_ours && [symbols, symbol_names].contains(&Some(number)) {
                let contents = kernel
                    .file
                    .as_slice()
                    .read(section.sh_offset, section.sh_size)?;
                copy.sh_offset = self.append(
                    new_symbols
                        .filter(|_| section.sh_type == SHT_SYMTAB)
                        .unwrap_or(&contents),
                );
            } else {
                self.sections.push(inactive());
                continue;
            }
            copy.sh_name = self.name(name);
            self.sections.push(copy);
        }
        Ok(())
    }

    /// Adds a section that is not loaded.
    pub fn add(&mut self, name: &str, kind: u32, contents: &[u8]) -> &mut SectionHeader {
        if self.sections.is_empty() {
            self.sections.push(inactive());
        }
        let section = SectionHeader {
            sh_name: self.name(name.as_bytes()),
            sh_type: kind,
            sh_offset: self.append(contents),
            sh_size: contents.len() as u64,
            sh_addralign: 8,
            ..inactive()
        };
        self.sections.push_mut(section)
    }

    /// The number that the next section will get.
    pub fn next_number(&self) -> u32 {
        word(self.sections.len().max(1))
    }

    pub fn finish(mut self) -> Result<Vec<u8>> {
        const NAMES: &str = ".shstrtab";
        let names = [&self.names, NAMES.as_bytes(), &[0]].concat();
        self.add(NAMES, SHT_STRTAB, &names);
        let count = u16::try_from(self.sections.len())
            .ok()
            .filter(|&count| u32::from(count) < SHN_LORESERVE);
        let count = count.ok_or_else(|| damaged("it has too many sections"))?;

        let table: Vec<u8> = self.sections.iter().flat_map(encode).collect();
        let position = self.append(&table);
        self.bytes[0x28..0x30].copy_from_slice(&position.to_le_bytes());
        let entry_size = u16::try_from(SECTION_HEADER_SIZE).expect("64");
        self.bytes[0x3a..0x40].copy_from_slice([entry_size, count, count - 1].as_bytes());
        Ok(self.bytes)
    }

    /// Sets the virtual address in program header `number`.
    pub fn set_virtual_address(&mut self, number: usize, address: u64) {
        let at = index(self.header.e_phoff) + number * usize::from(self.header.e_phentsize) + 16;
        self.bytes[at..at + 8].copy_from_slice(&address.to_le_bytes());
    }

    fn name(&mut self, name: &[u8]) -> usize {
        let at = self.names.len();
        self.names.extend(name.iter().chain(&[0]));
        at
    }

    fn append(&mut self, contents: &[u8]) -> u64 {
        let position = self.bytes.len().next_multiple_of(8);
        self.bytes.resize(position, 0);
        self.bytes.extend_from_slice(contents);
        position as u64
    }
}

fn inactive() -> SectionHeader {
    section_header::section_header64::SectionHeader::default().into()
}

fn encode(section: &SectionHeader) -> Vec<u8> {
    [
        [word(section.sh_name), section.sh_type].as_bytes(),
        [
            section.sh_flags,
            section.sh_addr,
            section.sh_offset,
            section.sh_size,
        ]
        .as_bytes(),
        [section.sh_link, section.sh_info].as_bytes(),
        [section.sh_addralign, section.sh_entsize].as_bytes(),
    ]
    .concat()
}

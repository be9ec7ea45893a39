//! Where a kernel's symbols are in one layout, for studying a crash.

use goblin::elf::section_header::{
    SHF_ALLOC, SHF_EXECINSTR, SHF_WRITE, SHN_ABS, SHT_NOBITS, SHT_STRTAB, SHT_SYMTAB,
};
use goblin::elf::sym::{
    STB_GLOBAL, STB_LOCAL, STB_WEAK, STT_FILE, STT_FUNC, STT_NOTYPE, STT_OBJECT, STT_SECTION,
};
use goblin::elf::{Elf, SectionHeader, Sym};
use zerocopy::IntoBytes;

use super::Vmlinux;
use super::elf_writer::Writer;
use crate::address::KERNEL_MAP;
use crate::bytes::{index, word};
use crate::error::{ErrorKind, Result, damaged};
use crate::file::KernelFile;
use crate::{GuestRam, Kernel, Layout, Move, PhysRange};

/// A line of a System.map.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Symbol {
    /// Its virtual address.
    pub address: u64,
    /// The letter that `nm` gives it.
    pub kind: char,
    /// Its name.
    pub name: String,
}

/// A kernel's symbols, moved to one layout.
pub struct Symbols<'a> {
    kernel: &'a Kernel,
    layout: &'a Layout,
    moves: Vec<Move>,
    vmlinux: Vmlinux,
    /// At their link-time addresses.
    table: Vec<Sym>,
    names: Vec<String>,
    from_map: bool,
}

impl<'a> Symbols<'a> {
    /// Takes the symbols from the kernel's file or, if that is stripped, from the text of its
    /// `system_map`.
    pub fn new(kernel: &'a Kernel, layout: &'a Layout, system_map: Option<&str>) -> Result<Self> {
        let vmlinux = Vmlinux::open(kernel.file.path())?;
        let (table, names): (Vec<Sym>, Vec<String>) = match system_map {
            Some(text) => parse_map(text, &vmlinux)?.into_iter().unzip(),
            None => {
                let elf =
                    Elf::parse(&vmlinux.file).map_err(|error| kernel.file.blame(damaged(error)))?;
                let name = |symbol: &Sym| {
                    elf.strtab
                        .get_at(symbol.st_name)
                        .unwrap_or_default()
                        .to_owned()
                };
                elf.syms
                    .iter()
                    .map(|symbol| (symbol, name(&symbol)))
                    .unzip()
            }
        };
        if table.is_empty() {
            return Err(kernel.file.blame(ErrorKind::NoSymbols));
        }
        Ok(Self {
            kernel,
            layout,
            moves: layout.moves(kernel),
            vmlinux,
            table,
            names,
            from_map: system_map.is_some(),
        })
    }

    /// In address order.
    pub fn list(&self) -> Vec<Symbol> {
        let is_listed = |(symbol, name): &(&Sym, &String)| {
            symbol.st_shndx != 0
                && !matches!(symbol.st_type(), STT_FILE | STT_SECTION)
                && !name.is_empty()
                && !name.starts_with(".L")
        };
        let describe = |(symbol, name): (&Sym, &String)| Symbol {
            address: self.moved(symbol),
            kind: self.kind(symbol),
            name: name.clone(),
        };
        let mut list: Vec<_> = self
            .table
            .iter()
            .zip(&self.names)
            .filter(is_listed)
            .map(describe)
            .collect();
        list.sort_by(|a, b| (a.address, &a.name).cmp(&(b.address, &b.name)));
        list
    }

    /// An ELF file with the code and symbols of this layout, for a debugger.
    pub fn elf(&self) -> Result<Vec<u8>> {
        let mut loaded = OnlyTheKernel(vec![0; self.vmlinux.loaded.len()]);
        self.kernel.load(self.layout, &mut loaded)?;
        let mut writer = Writer::new(&self.vmlinux);
        for segment in &self.vmlinux.image.segments {
            writer.bytes[index(segment.file_position)..][..segment.offsets.len()]
                .copy_from_slice(&loaded.0[segment.offsets.clone()]);
        }
        for (number, program) in self.vmlinux.image.programs.iter().enumerate() {
            writer.set_virtual_address(number, self.slid(program.p_vaddr));
        }
        let slide_section =
            |section: &mut SectionHeader| section.sh_addr = self.slid(section.sh_addr);
        let encode = |symbol: &Sym, name: usize| {
            let section = u16::try_from(symbol.st_shndx).unwrap_or_default();
            [
                word(name).as_bytes(),
                &[symbol.st_info, symbol.st_other],
                section.as_bytes(),
                [self.moved(symbol), symbol.st_size].as_bytes(),
            ]
            .concat()
        };
        if !self.from_map {
            let table: Vec<u8> = self
                .table
                .iter()
                .flat_map(|symbol| encode(symbol, symbol.st_name))
                .collect();
            writer.copy_sections(&self.vmlinux, slide_section, Some(&table))?;
            return writer.finish();
        }
        writer.copy_sections(&self.vmlinux, slide_section, None)?;
        let (mut table, mut names) = (encode(&Sym::default(), 0), vec![0]);
        for (symbol, name) in self.table.iter().zip(&self.names) {
            table.extend(encode(symbol, names.len()));
            names.extend(name.bytes().chain([0]));
        }
        let names_section = writer.next_number();
        writer.add(".strtab", SHT_STRTAB, &names);
        let locals = self
            .table
            .iter()
            .take_while(|symbol| symbol.st_bind() == STB_LOCAL)
            .count();
        let section = writer.add(".symtab", SHT_SYMTAB, &table);
        (section.sh_link, section.sh_info, section.sh_entsize) =
            (names_section, word(locals + 1), 24);
        writer.finish()
    }

    fn slid(&self, address: u64) -> u64 {
        if address >= KERNEL_MAP {
            address.wrapping_add(self.layout.slide().0.into())
        } else {
            address
        }
    }

    fn moved(&self, symbol: &Sym) -> u64 {
        if symbol.st_shndx == SHN_ABS as usize {
            return symbol.st_value;
        }
        let next = self
            .moves
            .partition_point(|piece| piece.linked.end <= symbol.st_value);
        let piece = self.moves.get(next).filter(|piece| {
            piece.linked.contains(&symbol.st_value) && symbol.st_type() != STT_SECTION
        });
        self.slid(symbol.st_value)
            .wrapping_add_signed(piece.map_or(0, |piece| piece.distance))
    }

    fn kind(&self, symbol: &Sym) -> char {
        let letter = match self.vmlinux.image.sections.get(symbol.st_shndx) {
            _ if symbol.st_bind() == STB_WEAK => {
                return if symbol.st_type() == STT_OBJECT {
                    'V'
                } else {
                    'W'
                };
            }
            None => 'a',
            Some(section) if section.sh_flags & u64::from(SHF_EXECINSTR) != 0 => 't',
            Some(section) if section.sh_type == SHT_NOBITS => 'b',
            Some(section) if section.sh_flags & u64::from(SHF_WRITE) != 0 => 'd',
            Some(_) => 'r',
        };
        if symbol.st_bind() == STB_LOCAL {
            letter
        } else {
            letter.to_ascii_uppercase()
        }
    }
}

/// Symbols as an ELF table would have them: local ones first.
fn parse_map(text: &str, vmlinux: &Vmlinux) -> Result<Vec<(Sym, String)>> {
    let section_of = |address: u64| {
        let holds = |section: &SectionHeader| {
            section.sh_flags & u64::from(SHF_ALLOC) != 0
                && address.checked_sub(section.sh_addr).is_some()
        };
        let sections = vmlinux
            .image
            .sections
            .iter()
            .enumerate()
            .filter(|(_, section)| holds(section));
        sections
            .max_by_key(|(_, section)| section.sh_addr)
            .map(|(number, _)| number)
    };
    let parse = |line: &str| {
        let [address, kind, name] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        let address = u64::from_str_radix(address, 16).ok()?;
        let (binding, kind) = match kind.as_bytes() {
            [b'W' | b'w'] => (STB_WEAK, b't'),
            [b'V' | b'v'] => (STB_WEAK, b'd'),
            [letter] if letter.is_ascii_uppercase() => (STB_GLOBAL, letter.to_ascii_lowercase()),
            [letter] => (STB_LOCAL, *letter),
            _ => return None,
        };
        let symbol = Sym {
            st_value: address,
            st_info: binding << 4
                | match kind {
                    b't' => STT_FUNC,
                    b'a' => STT_NOTYPE,
                    _ => STT_OBJECT,
                },
            st_shndx: section_of(address)
                .filter(|_| kind != b'a')
                .unwrap_or(SHN_ABS as usize),
            ..Sym::default()
        };
        Some((symbol, name.to_owned()))
    };
    let lines = text
        .lines()
        .enumerate()
        .filter(|(_, line)| !line.trim().is_empty());
    let mut symbols = lines
        .map(|(number, line)| {
            parse(line).ok_or_else(|| {
                ErrorKind::BadSystemMap(format!(
                    "line {} is not an address, a letter and a name",
                    number + 1
                ))
                .into()
            })
        })
        .collect::<Result<Vec<_>>>()?;
    // A map read from a running guest is slid already, and one of another build ends elsewhere.
    let address = |wanted: &str| {
        symbols
            .iter()
            .find(|(_, name)| name == wanted)
            .map(|(symbol, _)| symbol.st_value)
    };
    let text_end = vmlinux
        .image
        .section(".text")
        .map(|text| text.sh_addr.wrapping_add(text.sh_size));
    if address("_text") != Some(vmlinux.image.virtual_base())
        || text_end.is_some() && address("_etext") != text_end
    {
        return Err(
            ErrorKind::BadSystemMap("its _text and _etext are not this kernel's".into()).into(),
        );
    }
    symbols.sort_by_key(|(symbol, _)| symbol.st_bind() != STB_LOCAL);
    Ok(symbols)
}

/// Memory that is just large enough, wherever the layout puts the kernel.
struct OnlyTheKernel(Vec<u8>);

impl GuestRam for OnlyTheKernel {
    fn bytes_mut(&mut self, range: PhysRange) -> Option<&mut [u8]> {
        self.0.get_mut(..index(range.end - range.start))
    }
}

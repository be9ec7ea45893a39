//! What goes into a prepared kernel's section, and writing it there.

use goblin::elf::Elf;
use zerocopy::IntoBytes;

use super::{Vmlinux, elf_writer};
use crate::buffer::Buffer;
use crate::bytes::{index, word};
use crate::error::{ErrorKind, Result};
use crate::index::{Entry, Index, READ, checksum};
use crate::pieces::{self, MAX_RUNS, PIECE, Run};
use crate::section::{self, Part, Section};
use crate::shuffle::{PLAN_ARRAYS, Plan, SITES_ARRAY, TRAP};
use crate::table::Table;
use crate::{CommandLine, Traits};

const PAGE: usize = 4096;

/// The table and the plan of a kernel that is prepared already, in any format.
pub(super) fn read_back(kernel: &Vmlinux, section: &Section) -> Result<(Table, Option<Plan>)> {
    let (file, image) = (kernel.file.as_slice(), &kernel.image);
    let plan = (section.has(Part::Functions)).then(|| Plan::read(file, section, image));
    let plan = plan.transpose()?;
    if !section.is_indexed() {
        return Ok((section.listed_bases(file, image)?.0, plan));
    }
    let (table, sites) = Index::read(file, section, image)?.0.join(file, image)?;
    let with_sites = |plan: Plan| {
        let mut arrays = arrays_of(&plan);
        arrays[SITES_ARRAY] = super::functions::words(sites.as_slice());
        plan_of(kernel, &arrays)
    };
    Ok((table, plan.map(with_sites).transpose()?))
}

/// Checks `arrays` as a boot would.
pub(super) fn plan_of(kernel: &Vmlinux, arrays: &[&[u32]]) -> Result<Plan> {
    let words = Buffer::holding(&section::encode_part(arrays))?;
    let arrays = section::find_arrays(&words)?;
    Plan::new(words, arrays, &kernel.image)
}

fn arrays_of(plan: &Plan) -> [&[u32]; PLAN_ARRAYS] {
    std::array::from_fn(|number| plan.array(number))
}

pub(crate) fn assemble(kernel: &Vmlinux, table: &Table, plan: Option<&Plan>) -> Result<Vec<u8>> {
    let all = table.sites_with(plan);
    let (mut entries, mut body) = (Vec::new(), Vec::new());
    for piece in pieces::cut(&kernel.image, &runs(kernel), plan, all) {
        let (sites, first) = (all.within(&piece.offsets), body.len());
        if all.lie_across(piece.offsets.end) {
            return Err(ErrorKind::ForeignTable("its sites overlap".into()).into());
        }
        body.extend(sites.slid().concat().as_bytes());
        let slid = checksum(&body[first..]);
        body.extend(sites.shuffled.as_bytes());
        let [wide, inverse, narrow] = sites.slid().map(<[_]>::len);
        entries.push(Entry {
            length: word(piece.offsets.len()),
            fill: piece.fill.map_or(READ, u32::from),
            counts: [wide, inverse, narrow, sites.shuffled.len()].map(word),
            checksums: [slid, checksum(&body[first..])],
        });
    }
    let mut arrays: Vec<&[u32]> = plan.into_iter().flat_map(arrays_of).collect();
    for (number, array) in arrays.iter_mut().enumerate().skip(SITES_ARRAY) {
        // The index has the sites, and a table without rows needs no bounds.
        if number == SITES_ARRAY || array.last() == Some(&0) {
            *array = &[];
        }
    }
    let index = [
        &[traits(kernel).to_word()],
        super::functions::words(entries.as_slice()),
    ];
    let section = section::encode(section::VERSION, [&index, &arrays], &body);
    elf_writer::with_section(kernel, &section)
}

/// The long runs of pages of zeros or of padding, which a boot need not read.
fn runs(kernel: &Vmlinux) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (start, page) in (0..).step_by(PAGE).zip(kernel.loaded.chunks(PAGE)) {
        let (end, byte) = (start + page.len(), page[0]);
        let is_run = matches!(byte, 0 | TRAP) && page.iter().all(|&other| other == byte);
        if !is_run || (start..end).contains(&kernel.image.entry) {
            continue;
        }
        match runs.last_mut() {
            Some((last, its)) if (last.end, *its) == (start, byte) => last.end = end,
            _ => runs.push((start..end, byte)),
        }
    }
    runs.retain(|(offsets, _)| offsets.len() >= PIECE);
    runs.truncate(MAX_RUNS);
    runs
}

/// A stripped kernel has none: without its symbols, nothing shows what its built-in words are.
fn traits(kernel: &Vmlinux) -> Traits {
    let Ok(elf) = Elf::parse(&kernel.file) else {
        return Traits::default();
    };
    let find = |name| (elf.syms.iter()).find(|it| elf.strtab.get_at(it.st_name) == Some(name));
    let has = |names: &[&'static str]| names.iter().all(|name| find(name).is_some());
    // It could start another kernel, of which nothing is known.
    if has(&["machine_kexec"]) {
        return Traits::default();
    }
    let built_in = find("builtin_cmdline").and_then(|symbol| {
        let offset = index(symbol.st_value.wrapping_sub(kernel.image.virtual_base()));
        kernel.loaded.get(offset..)?.split(|&byte| byte == 0).next()
    });
    let traits = Traits {
        // Linux's ACPI interpreter does not start without PCI support.
        finds_devices_by_acpi: has(&["virtio_mmio_acpi_match", "pci_arch_init"]),
        can_do_without_pit: has(&["apic_needs_pit", "kvmclock_init", "acpi_boot_init"]),
        // There are no ISA interrupts then, and a kernel with EFI would reboot through that.
        takes_reduced_acpi: has(&["acpi_ged_irq_handler", "serial_pnp_probe"])
            && has(&["i8042_init"]) == has(&["i8042_pnp_kbd_probe"])
            && !has(&["efi_reboot_required"]),
        lacks_vmclock: has(&["acpi_boot_init"])
            && !has(&["vmclock_probe"])
            && !has(&["apply_relocate_add"]),
    };
    traits.under(&CommandLine::new(String::from_utf8_lossy(
        built_in.unwrap_or_default(),
    )))
}

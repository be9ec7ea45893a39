//! Finding sites that a relocation table leaves out. It has no length and no checksum, so only the
//! kernel's own bytes can show that a part of it is missing.

use super::Vmlinux;
use crate::bytes::{low_word, word};
use crate::error::{ErrorKind, Result};
use crate::table::{Table, loads_address};

/// A value can look like an address by chance, but not this many in a row.
const LONGEST_GAP: usize = 16;

/// Fails if a long run of what must be sites is not in `table`.
pub(super) fn check(kernel: &Vmlinux, table: &Table) -> Result<()> {
    let lists = table.sites();
    check_list("64-bit", lists.wide, pointers(kernel))?;
    check_list("per-CPU", lists.inverse, per_cpu_accesses(kernel))?;
    check_list("32-bit", lists.narrow, address_loads(kernel))
}

fn check_list(list: &'static str, sites: &[u32], found: impl Iterator<Item = usize>) -> Result<()> {
    let mut gap = Vec::new();
    for offset in found {
        if sites.binary_search(&word(offset)).is_ok() {
            gap.clear();
            continue;
        }
        gap.push(offset);
        if gap.len() > LONGEST_GAP {
            let from = gap[0];
            return Err(ErrorKind::MissingSites { list, from }.into());
        }
    }
    Ok(())
}

/// Aligned words that hold an address in the kernel. The notes keep their link-time ones.
fn pointers(kernel: &Vmlinux) -> impl Iterator<Item = usize> {
    let image = &kernel.image;
    let is_address =
        |bytes| u64::from_le_bytes(bytes).wrapping_sub(image.virtual_base()) < image.size as u64;
    let words = (0..).step_by(8).zip(kernel.loaded.as_chunks().0);
    words
        .filter(move |(_, bytes)| is_address(**bytes))
        .map(|(offset, _)| offset)
        .filter(|offset| !image.notes.iter().any(|notes| notes.contains(offset)))
}

/// The operands of `mov $address, %register`.
fn address_loads(kernel: &Vmlinux) -> impl Iterator<Item = usize> {
    operands(kernel, |_, code| loads_address(&kernel.image, code))
}

/// The operands of `mov`, `inc` and `dec` on `%gs:variable(%rip)`, where per-CPU data is linked at 0.
fn per_cpu_accesses(kernel: &Vmlinux) -> impl Iterator<Item = usize> {
    let base = low_word(kernel.image.virtual_base());
    let size = kernel.image.per_cpu.as_ref().map_or(0, |area| area.len());
    operands(kernel, move |offset, code| {
        let [0x65, 0x8b | 0xff, mode, distance @ ..] = code else {
            return false;
        };
        let next = base.wrapping_add(word(offset + 4));
        mode & 0xc7 == 5 && (next.wrapping_add(u32::from_le_bytes(distance)) as usize) < size
    })
}

/// The offsets of the last four of any seven bytes of code, where that offset and the bytes are `is_wanted`.
fn operands(
    kernel: &Vmlinux,
    is_wanted: impl Fn(usize, [u8; 7]) -> bool + Copy,
) -> impl Iterator<Item = usize> {
    kernel.image.code().flat_map(move |code| {
        let bytes = kernel.loaded.get(code.clone()).unwrap_or_default();
        (code.start + 3..)
            .zip(bytes.array_windows())
            .filter_map(move |(offset, &bytes)| is_wanted(offset, bytes).then_some(offset))
    })
}

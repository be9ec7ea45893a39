//! The kernel build's `vmlinux.relocs`: the places that hold a virtual address.

use std::ops::{AddAssign, Range};

use crate::InputFile;
use crate::address::KERNEL_MAP;
use crate::buffer::Buffer;
use crate::bytes::{index, low_word, rises_by, u32_at, word};
use crate::error::{ErrorKind, Result};
use crate::file::{KernelFile, Source};
use crate::image::{Image, copy_extents};
use crate::shuffle::Plan;
use crate::sites::Sites;

pub(crate) const MAX_TABLE_MIB: u64 = 64;
/// A compiler may fold any constant into an address, so a few sites may hold odd values.
const TOLERATED_MISFITS: usize = 16;
/// How far past the kernel's end a value may point and still pass for its address.
const REACH: u64 = 16 << 20;
/// Any real stretch of kernel code this long uses an absolute address.
const CODE_SAMPLE: usize = 32 << 10;

/// Fewer than any Linux has. A small program may well have sites of one kind only.
const FEW_SITES: usize = 4096;

/// Three ascending lists of offsets, each site known to lie in the image.
#[derive(Debug)]
pub(crate) struct Table {
    words: Buffer,
    lists: [Range<usize>; 3],
}

/// How many sites held a value that cannot be what the table says it is.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Misfits {
    absolute: usize,
    inverse: usize,
}

impl Table {
    /// Takes the lists at `lists` in `words`, which already hold offsets.
    fn new(words: Buffer, lists: [Range<usize>; 3], image: &Image) -> Result<Self> {
        let table = Self { words, lists };
        for (sites, width) in table.sites().slid().into_iter().zip([8, 4, 4]) {
            if !rises_by(sites, 1) || !image.holds_all(sites, |&site| site, width) {
                return Err(ErrorKind::ForeignTable(
                    "it lists places outside the kernel, or out of order".into(),
                )
                .into());
            }
        }
        if !image.can_slide() {
            return Err(ErrorKind::ForeignTable(
                "the kernel is not linked at a multiple of 2 MiB".into(),
            )
            .into());
        }
        Ok(table)
    }

    /// As [`Table::new`], for lists from a prepared kernel.
    pub fn of_section(words: Buffer, lists: [Range<usize>; 3], image: &Image) -> Result<Self> {
        Self::new(words, lists, image)
            .map_err(|_| ErrorKind::BadSection("it lists places outside the kernel").into())
    }

    pub fn read(file: &InputFile, image: &Image, kernel: &(impl Source + ?Sized)) -> Result<Self> {
        file.check_size(MAX_TABLE_MIB)?;
        let mut words = Buffer::new(index(file.size()))?;
        file.read_at(&mut words, 0)?;
        Self::parse(words, image, kernel).map_err(|error| file.blame(error))
    }

    /// Reads the build's format: before each list a zero word, and link-time addresses in it.
    pub fn parse(
        mut buffer: Buffer,
        image: &Image,
        kernel: &(impl Source + ?Sized),
    ) -> Result<Self> {
        let lists = find_lists(&buffer, image)?;
        let (words, base) = (buffer.words_mut(), low_word(image.virtual_base()));
        words
            .iter_mut()
            .for_each(|site| *site = site.wrapping_sub(base));
        let lists = lists.map(|list| list.start..list.start + drop_notes(&mut words[list], image));
        let table = Self::new(buffer, lists, image)?;
        table.check_lists(image)?;
        table.check_end(image, kernel)?;
        Ok(table)
    }

    pub fn sites(&self) -> Sites<'_> {
        self.sites_with(None)
    }

    /// With those that `plan` lists.
    pub fn sites_with<'a>(&'a self, plan: Option<&'a Plan>) -> Sites<'a> {
        let [wide, inverse, narrow] = self.lists.clone().map(|list| &self.words.words()[list]);
        Sites {
            wide,
            inverse,
            narrow,
            shuffled: plan.map(Plan::sites).unwrap_or_default(),
        }
    }

    pub fn len(&self) -> usize {
        self.lists.iter().map(Range::len).sum()
    }

    fn check_lists(&self, image: &Image) -> Result<()> {
        let lists = self.sites();
        let lacking = match (lists.wide, lists.inverse, lists.narrow) {
            _ if self.len() < FEW_SITES => return Ok(()),
            ([], _, _) => "its list of 64-bit sites is empty",
            (_, [], _) if image.per_cpu.is_some() => "its list of per-CPU sites is empty",
            (_, _, []) => "its list of 32-bit sites is empty",
            _ => return Ok(()),
        };
        Err(ErrorKind::BadTable(lacking).into())
    }

    /// A table has no length field, so a cut in its last list shows only in the code that follows
    /// the last site: there, `mov $address, %register` would have been listed.
    fn check_end(&self, image: &Image, kernel: &(impl Source + ?Sized)) -> Result<()> {
        let covered = self
            .sites()
            .narrow
            .last()
            .map_or(0, |&site| site as usize + 4);
        for code in image.code().filter(|code| code.end > covered) {
            let start = code.start.max(covered);
            let mut bytes = vec![0; (code.end - start).min(CODE_SAMPLE)];
            copy_extents(kernel, &image.segments, &mut bytes, start)?;
            if bytes.array_windows().any(|it| loads_address(image, *it)) {
                return Err(ErrorKind::BadTable("it ends before the kernel's code does, so it is cut short or from another build").into());
            }
        }
        Ok(())
    }
}

impl Misfits {
    /// Looks at `sites` in `piece`, whose first byte is offset `start`, before they are patched.
    pub fn among(sites: Sites, image: &Image, piece: &[u8], start: usize) -> Self {
        // Page-table entries hold physical addresses, so the top bit says nothing.
        let limit = low_word(image.link_address.0 + image.size as u64 + REACH);
        let per_cpu_size = (image.per_cpu.as_ref()).map_or(0, |area| word(area.len()) + 4096);
        let base = low_word(image.virtual_base());
        let value = |site: u32| u32_at(piece, site as usize - start).unwrap_or_default();

        let is_odd = |&&site: &&u32| value(site) & !low_word(KERNEL_MAP) > limit;
        let is_odd_wide = |site: &&u32| is_odd(site) | (value(**site + 4).wrapping_add(1) > 1);
        // The distance counts from the end of the instruction, at most 8 bytes on.
        let misses_per_cpu =
            |&&site: &&u32| value(site).wrapping_add(base).wrapping_add(site + 8) >= per_cpu_size;
        Self {
            absolute: sites.wide.iter().filter(is_odd_wide).count()
                + sites.narrow.iter().filter(is_odd).count(),
            inverse: sites.inverse.iter().filter(misses_per_cpu).count(),
        }
    }

    /// The verdict on a table of `total` sites, once all of them have been applied.
    pub fn judge(self, total: usize) -> Result<()> {
        let count = self.absolute + self.inverse;
        if count <= TOLERATED_MISFITS {
            Ok(())
        } else if self.absolute <= TOLERATED_MISFITS && self.inverse > total / 4 {
            Err(ErrorKind::PatchedLinuxTable.into())
        } else {
            Err(ErrorKind::ForeignTable(format!(
                "{count} of its {total} sites do not hold an address"
            ))
            .into())
        }
    }
}

impl AddAssign for Misfits {
    fn add_assign(&mut self, other: Self) {
        self.absolute += other.absolute;
        self.inverse += other.inverse;
    }
}

/// Whether `code` is `mov $address, %register` for an address in the kernel.
pub(crate) fn loads_address(image: &Image, code: [u8; 7]) -> bool {
    let [0x48 | 0x49, 0xc7, 0xc0..=0xc7, operand @ ..] = code else {
        return false;
    };
    let offset = u32::from_le_bytes(operand).wrapping_sub(low_word(image.virtual_base()));
    (offset as usize) < image.size
}

fn find_lists(buffer: &Buffer, image: &Image) -> Result<[Range<usize>; 3]> {
    let words = buffer.words();
    let bad = |how| Err(ErrorKind::BadTable(how).into());
    if words.first() != Some(&0) {
        return bad(if buffer.is_empty() {
            "it is empty"
        } else {
            "it does not begin with a zero word"
        });
    }
    if !buffer.len().is_multiple_of(4) {
        return bad("it is cut short in the middle of a word");
    }
    let end = words.len();
    match zero_words(words).take(4).collect::<Vec<_>>()[..] {
        [_, second, third] => Ok([1..second, second + 1..third, third + 1..end]),
        // From 6.15 on, per-CPU data links like any other and the inverse list is gone.
        [_, second] if image.per_cpu.is_none() => Ok([1..second, second..second, second + 1..end]),
        [_] | [_, _] => bad("it is cut short before its last list"),
        _ => bad("it has more than three lists"),
    }
}

fn zero_words(words: &[u32]) -> impl Iterator<Item = usize> {
    // `contains` looks at a whole block at once.
    const BLOCK: usize = 256;
    let blocks = words
        .chunks(BLOCK)
        .enumerate()
        .filter(|(_, block)| block.contains(&0));
    blocks.flat_map(|(number, block)| {
        (0..block.len())
            .filter(|&at| block[at] == 0)
            .map(move |at| number * BLOCK + at)
    })
}

/// Older tables list sites in the notes, which any user of the guest can read in
/// /sys/kernel/notes. Returns how many sites are left.
fn drop_notes(sites: &mut [u32], image: &Image) -> usize {
    let mut length = sites.len();
    for notes in &image.notes {
        let first = sites[..length].partition_point(|&site| (site as usize) < notes.start);
        let count = sites[first..length]
            .iter()
            .take_while(|&&site| notes.contains(&(site as usize)))
            .count();
        if count > 0 {
            sites.copy_within(first + count..length, first);
            length -= count;
        }
    }
    length
}

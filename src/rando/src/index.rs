//! The index of a prepared kernel: its pieces, and where the sites of each are in the file.
//!
//! A piece's sites are read and summed just before they are used, into memory that is in the cache
//! already. Nothing in them is trusted: each is held against its piece as it is patched.

use std::ops::Range;

use safe_arch::{add_i32_m128i, load_unaligned_m128i, zeroed_m128i};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use crate::buffer::{Buffer, Scratch};
use crate::error::{ErrorKind, Result};
use crate::file::Source;
use crate::image::Image;
use crate::pieces::{MAX_NUDGE, MAX_RUNS, PIECE, Piece};
use crate::section::{Part, Section};
use crate::shuffle::Site;
use crate::sites::Sites;
use crate::table::Table;
use crate::traits::Traits;

/// The `fill` of a piece that is read from its segment.
pub(crate) const READ: u32 = 256;

/// A piece as it is stored.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Entry {
    pub length: u32,
    pub fill: u32,
    /// Its 64-bit, inverse, 32-bit and shuffled sites.
    pub counts: [u32; 4],
    /// Of the first three lists, and of all four.
    pub checksums: [u32; 2],
}

impl Entry {
    /// The bytes of its sites.
    pub fn size(&self, is_shuffled: bool) -> usize {
        let [wide, inverse, narrow, shuffled] = self.counts.map(|count| count as usize);
        4 * (wide + inverse + narrow) + usize::from(is_shuffled) * shuffled * size_of::<Site>()
    }
}

/// The sum of the words of some sites. A CRC of them would take half as long as patching them does.
pub(crate) fn checksum(sites: &[u8]) -> u32 {
    // Spelled out, since a program that is built for size vectorizes nothing by itself.
    let (lines, rest) = sites.as_chunks::<64>();
    let sums = lines.iter().fold(zeroed_m128i(), |sums, line| {
        let part = |number: usize| load_unaligned_m128i(&line.as_chunks().0[number]);
        let line = add_i32_m128i(
            add_i32_m128i(part(0), part(1)),
            add_i32_m128i(part(2), part(3)),
        );
        add_i32_m128i(sums, line)
    });
    let rest = rest.as_chunks().0.iter().copied().map(u32::from_le_bytes);
    rest.chain(<[u32; 4]>::from(sums))
        .fold(0, u32::wrapping_add)
}

#[derive(Debug)]
pub(crate) struct Index {
    /// For each piece, and the position of its sites in the file.
    entries: Vec<(Entry, u64)>,
    pub traits: Traits,
}

impl Index {
    pub fn read(
        source: &(impl Source + ?Sized),
        section: &Section,
        image: &Image,
    ) -> Result<(Self, Vec<Piece>)> {
        let (words, [traits, entries]) = section.read(source, Part::Bases)?;
        let entries = <[Entry]>::ref_from_bytes(words.words()[entries].as_bytes()).ok();
        let parsed = match (&words.words()[traits], entries) {
            (&[traits], Some(entries)) => Self::new(traits, entries, section.body(), image),
            _ => None,
        };
        parsed.ok_or_else(|| ErrorKind::BadSection("its index does not fit the kernel").into())
    }

    fn new(
        traits: u32,
        entries: &[Entry],
        body: Range<u64>,
        image: &Image,
    ) -> Option<(Self, Vec<Piece>)> {
        // The most that `pieces::cut` makes, with two cuts for each table.
        if entries.len() > image.size / PIECE + 2 * MAX_RUNS + image.segments.len() + 32 {
            return None;
        }
        let (mut placed, mut pieces) = (Vec::new(), Vec::new());
        let (mut entries, mut position) = (entries.iter(), body.start);
        for segment in &image.segments {
            let mut start = segment.offsets.start;
            while start < segment.offsets.end {
                let entry = *entries.next()?;
                let length = entry.length as usize;
                let longest = (PIECE + MAX_NUDGE).min(segment.offsets.end - start);
                let has_room = entry.counts.iter().all(|&count| count <= entry.length);
                if !(1..=longest).contains(&length) || entry.fill > READ || !has_room {
                    return None;
                }
                pieces.push(Piece {
                    offsets: start..start + length,
                    file_position: segment.file_position + (start - segment.offsets.start) as u64,
                    fill: entry.fill.try_into().ok(),
                });
                placed.push((entry, position));
                position = position.checked_add(entry.size(true) as u64)?;
                start += length;
            }
        }
        let index = Self {
            entries: placed,
            traits: Traits::from_word(traits),
        };
        let is_whole = entries.next().is_none() && position == body.end;
        (is_whole && image.can_slide()).then_some((index, pieces))
    }

    /// How many sites the lists with these numbers have in all.
    pub fn count(&self, lists: Range<usize>) -> usize {
        let counts = (self.entries.iter()).flat_map(|(entry, _)| &entry.counts[lists.clone()]);
        counts.map(|&count| count as usize).sum()
    }

    /// Reads the sites of piece `number`.
    pub fn sites<'a>(
        &self,
        source: &(impl Source + ?Sized),
        number: usize,
        is_shuffled: bool,
        scratch: &'a mut Scratch,
    ) -> Result<Sites<'a>> {
        let (entry, position) = &self.entries[number];
        let size = entry.size(is_shuffled);
        let buffer = scratch.of_at_least(size)?;
        source.fill(&mut buffer[..size], *position)?;
        if checksum(&buffer[..size]) != entry.checksums[usize::from(is_shuffled)] {
            return Err(ErrorKind::BadSection("it does not match its checksum").into());
        }
        let mut rest = &buffer.words()[..size / 4];
        let [wide, inverse, narrow] = [0, 1, 2].map(|list| {
            (rest.split_off(..entry.counts[list] as usize)).expect("the size counts it")
        });
        Ok(Sites {
            wide,
            inverse,
            narrow,
            shuffled: <[Site]>::ref_from_bytes(rest.as_bytes()).expect("the size counts them"),
        })
    }

    /// The whole kernel's lists, which no boot needs.
    pub fn join(
        &self,
        source: &(impl Source + ?Sized),
        image: &Image,
    ) -> Result<(Table, Vec<Site>)> {
        let (mut slid, mut shuffled) = (<[Vec<u32>; 3]>::default(), Vec::new());
        let mut scratch = Scratch::default();
        for number in 0..self.entries.len() {
            let sites = self.sites(source, number, true, &mut scratch)?;
            (slid.iter_mut().zip(sites.slid())).for_each(|(whole, part)| whole.extend(part));
            shuffled.extend(sites.shuffled);
        }
        let mut end = 0;
        let lists = slid.each_ref().map(|list| {
            end += list.len();
            end - list.len()..end
        });
        let table = Table::of_section(Buffer::holding(slid.concat().as_bytes())?, lists, image)?;
        Ok((table, shuffled))
    }
}

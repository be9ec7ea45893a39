//! The flat arrays that a shuffle runs on, and the checks that make them safe to run on.

use std::ops::Range;

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use super::{Rebuilt, Sorted};
use crate::buffer::Buffer;
use crate::bytes::{rises_by, word};
use crate::error::{ErrorKind, Result};
use crate::file::Source;
use crate::image::Image;
use crate::section::{Part, Section};

/// The places, the census, the units, the sites, and the bounds of the five kinds of [`Rows`].
pub(crate) const PLAN_ARRAYS: usize = 9;
/// This array is empty in a kernel that has an index.
pub(crate) const SITES_ARRAY: usize = 3;
pub(crate) const MAX_ALIGNMENT: u32 = 4096;
pub(crate) const SYMBOLS_PER_MARKER: usize = 256;
pub(crate) const SYMBOL_ORDER_ROW: usize = 3;

/// Offsets in the image. A table's offset is that of its first row that belongs to a unit.
#[derive(Debug, Default, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Places {
    pub text_start: u32,
    pub text_end: u32,
    pub exceptions: u32,
    pub orc_addresses: u32,
    pub orc_rules: u32,
    pub mcount: u32,
    pub symbol_addresses: u32,
    pub symbol_names: u32,
    /// A [`SymbolEncoding`].
    pub symbol_encoding: u32,
    /// The index of the first symbol that belongs to a unit.
    pub first_symbol: u32,
    pub symbol_count: u32,
    pub kallsyms_names: u32,
    pub kallsyms_markers: u32,
    /// 0 in a kernel that has no `kallsyms_seqs_of_names`.
    pub kallsyms_order: u32,
}

/// How a row of `kallsyms_offsets` gives its symbol's address.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum SymbolEncoding {
    /// As the distance from `kallsyms_relative_base`.
    UpFromBase = 0,
    /// As the complement of that distance. The other values are per-CPU symbols, which count from 0.
    DownFromBase = 1,
    /// As the distance from the row itself.
    FromRow = 2,
}

/// A piece of text that moves as a whole, by a multiple of its alignment.
#[derive(Debug, Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Unit {
    pub start: u32,
    pub size: u32,
    pub alignment: u32,
}

impl Unit {
    pub fn offsets(&self) -> Range<usize> {
        self.start as usize..self.start as usize + self.size as usize
    }
}

/// A word that gains the move of one unit and loses that of another: the target's, and for a
/// PC-relative word its own. Units count from 1 here; 0 stands for all that stays in place.
#[derive(Debug, Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C, align(4))]
pub(crate) struct Site([u8; 8]);

impl Site {
    pub const OFFSET_BITS: u32 = 28;
    pub const UNIT_BITS: u32 = 18;

    #[cfg(feature = "prepare")]
    pub fn new(offset: usize, gains: usize, loses: usize) -> Self {
        Self((offset | (gains | loses << Self::UNIT_BITS) << Self::OFFSET_BITS).to_le_bytes())
    }

    #[inline]
    pub fn offset(&self) -> u32 {
        word(usize::from_le_bytes(self.0)) & ((1 << Self::OFFSET_BITS) - 1)
    }

    /// The unit whose move it gains, and the one whose move it loses. `mask` has at most
    /// [`Self::UNIT_BITS`] bits, and cuts both down.
    #[inline]
    pub fn units(&self, mask: usize) -> [usize; 2] {
        let bits = usize::from_le_bytes(self.0) >> Self::OFFSET_BITS;
        [bits & mask, (bits >> Self::UNIT_BITS) & mask]
    }
}

/// The kinds of row that the kernel keeps in address order. The rows of a unit are consecutive.
#[derive(Clone, Copy)]
pub(crate) enum Rows {
    Exceptions,
    Orc,
    Mcount,
    Symbols,
    NameBytes,
}

#[derive(Debug)]
pub(crate) struct Plan {
    words: Buffer,
    arrays: [Range<usize>; PLAN_ARRAYS],
    pub places: Places,
    pub symbol_encoding: SymbolEncoding,
    /// Of all that an order depends on besides its seed, which is the same in every format.
    pub checksum: u32,
}

impl Plan {
    pub fn read(source: &(impl Source + ?Sized), section: &Section, image: &Image) -> Result<Self> {
        let (words, arrays) = section.read(source, Part::Functions)?;
        Self::new(words, arrays, image)
    }

    pub fn new(words: Buffer, arrays: [Range<usize>; PLAN_ARRAYS], image: &Image) -> Result<Self> {
        let bad = || ErrorKind::BadSection("its plan for shuffling does not fit the kernel");
        let places = Places::read_from_bytes(words.words()[arrays[0].clone()].as_bytes())
            .map_err(|_| bad())?;
        let symbol_encoding = match places.symbol_encoding {
            0 => SymbolEncoding::UpFromBase,
            1 => SymbolEncoding::DownFromBase,
            2 => SymbolEncoding::FromRow,
            _ => return Err(bad().into()),
        };
        let mut sum = crc32fast::Hasher::new();
        sum.update([places.text_start, places.text_end].as_bytes());
        sum.update(words.words()[arrays[2].clone()].as_bytes());
        let plan = Self {
            checksum: sum.finalize(),
            symbol_encoding,
            words,
            arrays,
            places,
        };
        if plan.units_are_sound() && plan.sites_are_sound(image) && plan.tables_are_sound(image) {
            Ok(plan)
        } else {
            Err(bad().into())
        }
    }

    pub fn array(&self, number: usize) -> &[u32] {
        &self.words.words()[self.arrays[number].clone()]
    }

    fn records<T: FromBytes + Immutable>(&self, number: usize) -> &[T] {
        <[T]>::ref_from_prefix(self.array(number).as_bytes())
            .expect("records are made of words")
            .0
    }

    /// In link order.
    pub fn units(&self) -> &[Unit] {
        self.records(2)
    }

    /// In ascending order.
    pub fn sites(&self) -> &[Site] {
        self.records(SITES_ARRAY)
    }

    /// The first row of each unit, and the end of the last unit's. Empty for a table without rows.
    pub fn bounds(&self, rows: Rows) -> &[u32] {
        self.array(4 + rows as usize)
    }

    /// How many rows belong to units.
    pub fn row_count(&self, rows: Rows) -> u32 {
        self.bounds(rows).last().copied().unwrap_or(0)
    }

    /// The parts of the image that are not copied in place, in ascending order.
    pub fn rebuilt_ranges(&self) -> Vec<(Range<usize>, Rebuilt)> {
        let places = &self.places;
        let mut ranges = vec![(
            places.text_start as usize..places.text_end as usize,
            Rebuilt::Text,
        )];
        for table in Sorted::ALL {
            let start = table.start(places) as usize;
            let rows = self.row_count(table.rows()) as usize;
            ranges.push((
                start..start + rows * table.row_size(),
                Rebuilt::Table(table),
            ));
        }
        if places.kallsyms_order != 0 && self.row_count(Rows::Symbols) > 0 {
            let start = places.kallsyms_order as usize;
            ranges.push((
                start..start + places.symbol_count as usize * SYMBOL_ORDER_ROW,
                Rebuilt::SymbolOrder,
            ));
        }
        ranges.retain(|(offsets, _)| !offsets.is_empty());
        ranges.sort_by_key(|(offsets, _)| offsets.start);
        ranges
    }

    fn units_are_sound(&self) -> bool {
        let mut end = self.places.text_start as usize;
        let each = self.units().iter().all(|unit| {
            let follows = std::mem::replace(&mut end, unit.offsets().end) <= unit.start as usize;
            follows && unit.alignment.is_power_of_two() && unit.alignment <= MAX_ALIGNMENT
        });
        each && end <= self.places.text_end as usize
            && (1..1 << Site::UNIT_BITS).contains(&self.units().len())
    }

    fn sites_are_sound(&self, image: &Image) -> bool {
        // Each difference is negative only for a bad site.
        let (sites, count) = (self.sites(), word(self.units().len()));
        let unknown = |site: &Site| {
            let [gains, loses] = site.units((1 << Site::UNIT_BITS) - 1).map(word);
            count.wrapping_sub(gains) | count.wrapping_sub(loses)
        };
        let pairs = sites.iter().zip(sites.get(1..).unwrap_or_default());
        let signs = pairs.fold(sites.first().map_or(0, unknown), |signs, (low, high)| {
            signs | unknown(high) | high.offset().wrapping_sub(low.offset() + 1)
        });
        signs.cast_signed() >= 0 && image.holds_all(sites, Site::offset, 4)
    }

    fn tables_are_sound(&self, image: &Image) -> bool {
        let bounds_are_sound = |rows| {
            let bounds = self.bounds(rows);
            let has_each = bounds.len() == self.units().len() + 1;
            bounds.is_empty() || (has_each && bounds[0] == 0 && rises_by(bounds, 0))
        };
        if ![
            Rows::Exceptions,
            Rows::Orc,
            Rows::Mcount,
            Rows::Symbols,
            Rows::NameBytes,
        ]
        .into_iter()
        .all(bounds_are_sound)
        {
            return false;
        }
        let is_loaded = |offsets: &Range<usize>| {
            image.segments.iter().any(|segment| {
                segment.offsets.start <= offsets.start && offsets.end <= segment.offsets.end
            })
        };
        let places = &self.places;
        let markers = places.kallsyms_markers as usize;
        let moved_symbols = self.row_count(Rows::Symbols);
        let ranges = self.rebuilt_ranges();
        ranges.iter().all(|(offsets, _)| is_loaded(offsets))
            && ranges
                .windows(2)
                .all(|pair| pair[0].0.end <= pair[1].0.start)
            && is_loaded(
                &(markers
                    ..markers + 4 * (places.symbol_count as usize).div_ceil(SYMBOLS_PER_MARKER)),
            )
            && u64::from(places.first_symbol) + u64::from(moved_symbols)
                <= places.symbol_count.into()
    }
}

//! The places that a layout changes, and changing them.

use std::ops::Range;

use crate::address::Slide;
use crate::bytes::word;
use crate::shuffle::Site;

/// The sites of a kernel or of a piece of it. Each list is ascending.
#[derive(Default, Clone, Copy)]
pub(crate) struct Sites<'a> {
    pub wide: &'a [u32],
    /// PC-relative references to per-CPU data: the site moves and its target does not.
    pub inverse: &'a [u32],
    pub narrow: &'a [u32],
    /// Those that a new order of functions changes. The slide changes the other three kinds.
    pub shuffled: &'a [Site],
}

impl<'a> Sites<'a> {
    pub fn slid(self) -> [&'a [u32]; 3] {
        [self.wide, self.inverse, self.narrow]
    }

    /// Those that begin at `offsets`.
    pub fn within(self, offsets: &Range<usize>) -> Self {
        let [wide, inverse, narrow] = self.slid().map(|list| within(list, |&it| it, offsets));
        Self {
            wide,
            inverse,
            narrow,
            shuffled: within(self.shuffled, Site::offset, offsets),
        }
    }

    /// Whether any has bytes both before `offset` and from it on.
    pub fn lie_across(self, offset: usize) -> bool {
        let near = |width: usize| self.within(&((offset + 1).saturating_sub(width)..offset));
        let short = near(4);
        near(8).wide.len() + short.inverse.len() + short.narrow.len() + short.shuffled.len() > 0
    }

    /// Patches `piece`, whose first byte is offset `start`. `moves` is that of an order, or empty.
    /// Gives `None` if a site is not in the piece.
    pub fn patch(self, piece: &mut [u8], start: usize, slide: Slide, moves: &[u32]) -> Option<()> {
        let start = word(start);
        for &site in self.wide {
            let field = field(piece, site.wrapping_sub(start))?;
            *field = (u64::from_le_bytes(*field).wrapping_add(slide.0.into())).to_le_bytes();
        }
        for (sites, change) in [
            (self.narrow, slide.0),
            (self.inverse, slide.0.wrapping_neg()),
        ] {
            for &site in sites {
                add(field(piece, site.wrapping_sub(start))?, change);
            }
        }
        let Some(mask) = moves.len().checked_sub(1) else {
            return Some(());
        };
        // The length is a power of two, so the mask changes no sound number and spares a check.
        let mut patch = |site: &Site| {
            let [gains, loses] = site.units(mask).map(|unit| moves[unit]);
            field(piece, site.offset().wrapping_sub(start))
                .map(|it| add(it, gains.wrapping_sub(loses)))
        };
        let (fours, rest) = self.shuffled.as_chunks::<4>();
        for four in fours {
            four.iter().try_for_each(&mut patch)?;
        }
        rest.iter().try_for_each(patch)
    }
}

#[inline(always)]
fn field<const WIDTH: usize>(piece: &mut [u8], at: u32) -> Option<&mut [u8; WIDTH]> {
    piece
        .get_mut(at as usize..at as usize + WIDTH)?
        .try_into()
        .ok()
}

#[inline(always)]
fn add(field: &mut [u8; 4], change: u32) {
    *field = u32::from_le_bytes(*field)
        .wrapping_add(change)
        .to_le_bytes();
}

/// The part of the ascending `sites` whose offsets lie in `range`.
fn within<'a, T>(sites: &'a [T], offset: impl Fn(&T) -> u32, range: &Range<usize>) -> &'a [T] {
    let rest = &sites[sites.partition_point(|site| (offset(site) as usize) < range.start)..];
    &rest[..rest.partition_point(|site| (offset(site) as usize) < range.end)]
}

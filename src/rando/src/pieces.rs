//! The pieces that a kernel is loaded in. Each stays in a core's own cache while it is patched.

use std::ops::Range;

use crate::image::Image;
use crate::shuffle::Plan;
use crate::sites::Sites;

/// Pieces end at multiples of this, less what keeps a site whole.
pub(crate) const PIECE: usize = 128 << 10;
/// No real sites overlap so far that an end has to move more.
pub(crate) const MAX_NUDGE: usize = 64;
/// No real kernel has nearly so many runs; the limit bounds the work of skipping them.
pub(crate) const MAX_RUNS: usize = 256;

/// Offsets that all hold one byte.
pub(crate) type Run = (Range<usize>, u8);

/// A stretch of one segment. It is wholly inside or outside each part that a shuffle rebuilds.
#[derive(Debug, Clone)]
pub(crate) struct Piece {
    pub offsets: Range<usize>,
    pub file_position: u64,
    /// The one byte that it is made of, if it need not be read.
    pub fill: Option<u8>,
}

/// Cuts the segments of `image` so that no site lies across a cut.
pub(crate) fn cut(image: &Image, runs: &[Run], plan: Option<&Plan>, sites: Sites) -> Vec<Piece> {
    let nudged = |end: usize| {
        let mut earlier = (end.saturating_sub(MAX_NUDGE)..=end).rev();
        earlier.find(|&at| !sites.lie_across(at)).unwrap_or(end)
    };
    let free = (runs.iter().flat_map(|(run, _)| [run.start, run.end]))
        .chain((0..image.size).step_by(PIECE))
        .map(nudged);
    let rebuilt = plan.into_iter().flat_map(Plan::rebuilt_ranges);
    let mut cuts: Vec<usize> = (rebuilt.flat_map(|(offsets, _)| [offsets.start, offsets.end]))
        .chain(free)
        .collect();
    cuts.sort_unstable();
    cuts.dedup();

    let mut pieces = Vec::new();
    for segment in image.segments.iter().filter(|it| !it.offsets.is_empty()) {
        let Range { mut start, end } = segment.offsets;
        let inside = cuts[cuts.partition_point(|&at| at <= start)..].iter();
        for end in inside.copied().take_while(|&at| at < end).chain([end]) {
            let holds = |(run, _): &&Run| run.start <= start && end <= run.end;
            pieces.push(Piece {
                offsets: start..end,
                file_position: segment.file_position + (start - segment.offsets.start) as u64,
                fill: runs.iter().find(holds).map(|&(_, byte)| byte),
            });
            start = end;
        }
    }
    pieces
}

/// The numbers of the pieces that make up exactly `offsets`, if any do.
pub(crate) fn making_up(pieces: &[Piece], offsets: &Range<usize>) -> Option<Range<usize>> {
    let before = |at| pieces.partition_point(|piece| piece.offsets.start < at);
    let numbers = before(offsets.start)..before(offsets.end);
    let follow = |at, piece: &Piece| (piece.offsets.start == at).then_some(piece.offsets.end);
    let end = pieces[numbers.clone()]
        .iter()
        .try_fold(offsets.start, follow);
    (end == Some(offsets.end)).then_some(numbers)
}

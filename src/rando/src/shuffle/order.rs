//! Drawing an order of units. The same seed must give the same order in every release.

use std::ops::Range;

use super::Plan;
use crate::bytes::word;
use crate::error::{ErrorKind, Result};
use crate::seed::{Draws, Seed, Stream};

/// `prepare` refuses a kernel unless nearly every order fits, so one draw is the rule.
const MAX_DRAWS: usize = 64;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Order {
    /// Unit indices, from the lowest new address up.
    pub sequence: Vec<u32>,
    /// How far each unit moves, wrapping. Entry 0 is 0, and unit `n` has entry `n + 1`. Zeros
    /// make the length up to a power of two.
    pub moves: Vec<u32>,
    /// The bytes between each unit and the one that now comes after it.
    pub padding: Vec<u16>,
    /// From the start of the first unit to the end of the last.
    pub offsets: Range<usize>,
    /// That of the plan that it was drawn for.
    pub checksum: u32,
}

impl Order {
    /// Uniform over the orders whose alignment padding fits in the text.
    pub fn draw(plan: &Plan, seed: &Seed) -> Result<Self> {
        Self::draw_at_most(plan, seed, MAX_DRAWS)
    }

    pub fn draw_at_most(plan: &Plan, seed: &Seed, attempts: usize) -> Result<Self> {
        let mut draws = seed.draws(Stream::FunctionOrder);
        let mut order = Self::unplaced(plan);
        for _ in 0..attempts {
            shuffle(&mut order.sequence, &mut draws);
            if order.place(plan) {
                return Ok(order);
            }
        }
        Err(no_room())
    }

    pub fn identity(plan: &Plan) -> Result<Self> {
        let mut order = Self::unplaced(plan);
        if order.place(plan) {
            Ok(order)
        } else {
            Err(no_room())
        }
    }

    fn unplaced(plan: &Plan) -> Self {
        let count = plan.units().len();
        Self {
            sequence: (0..word(count)).collect(),
            moves: vec![0; (count + 1).next_power_of_two()],
            padding: vec![0; count],
            offsets: 0..0,
            checksum: plan.checksum,
        }
    }

    /// Packs the units from the start of the text, and says whether they fit.
    fn place(&mut self, plan: &Plan) -> bool {
        let units = plan.units();
        // Slices of one known length spare the loop its checks.
        let (moves, paddings) = (
            &mut self.moves[1..][..units.len()],
            &mut self.padding[..units.len()],
        );
        // At most 2^18 units are padded by under 2^12 bytes each, in a text below 2^30: no overflow.
        let (mut cursor, mut before_first) = (plan.places.text_start, 0);
        let mut previous = None;
        for number in self.sequence.iter().map(|&number| number as usize) {
            let unit = units[number];
            let padding = unit.start.wrapping_sub(cursor) & (unit.alignment - 1);
            *previous.map_or(&mut before_first, |previous| &mut paddings[previous]) =
                padding.try_into().expect("no alignment is above 4096");
            cursor += padding;
            moves[number] = cursor.wrapping_sub(unit.start);
            cursor += unit.size;
            previous = Some(number);
        }
        paddings[previous.expect("a plan has a unit")] = 0;
        self.offsets = plan.places.text_start as usize + usize::from(before_first)..cursor as usize;
        cursor <= plan.places.text_end
    }
}

fn shuffle(sequence: &mut [u32], draws: &mut Draws) {
    for last in (1..sequence.len()).rev() {
        sequence.swap(last, draws.below(word(last + 1)) as usize);
    }
}

fn no_room() -> crate::Error {
    ErrorKind::NotShuffleable("its text has too little spare room to keep every alignment".into())
        .into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_the_order_that_the_format_promises() {
        // Worked out from docs/prepared-kernels.md with OpenSSL's ChaCha20.
        let mut sequence: Vec<u32> = (0..12).collect();
        shuffle(
            &mut sequence,
            &mut Seed::from([7; 32]).draws(Stream::FunctionOrder),
        );
        assert_eq!(sequence, [11, 8, 1, 4, 3, 7, 9, 6, 5, 2, 10, 0]);
    }
}

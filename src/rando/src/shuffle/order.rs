//! Drawing an order of units. The same seed must give the same order in every release.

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
    /// How far each unit moves, wrapping. Entry 0 is 0, and unit `n` has entry `n + 1`.
    pub moves: Vec<u32>,
    /// The bytes between each unit and the one that now comes before it.
    pub padding: Vec<u16>,
    /// The offset at which the last unit ends.
    pub end: u32,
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
            moves: vec![0; count + 1],
            padding: vec![0; count],
            end: 0,
        }
    }

    /// Packs the units from the start of the text, and says whether they fit.
    fn place(&mut self, plan: &Plan) -> bool {
        let units = plan.units();
        // At most 2^18 units are padded by under 2^12 bytes each, in a text below 2^30: no overflow.
        let mut cursor = plan.places.text_start;
        for &number in &self.sequence {
            let unit = units[number as usize];
            let padding = unit.start.wrapping_sub(cursor) & (unit.alignment - 1);
            self.padding[number as usize] = padding.try_into().expect("no alignment is above 4096");
            cursor += padding;
            self.moves[number as usize + 1] = cursor.wrapping_sub(unit.start);
            cursor += unit.size;
        }
        self.end = cursor;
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

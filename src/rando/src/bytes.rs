//! Little-endian fields at any alignment, and conversions that cannot lose anything here.

use safe_arch::{m128i, sub_i32_m128i, zeroed_m128i};
use zerocopy::FromZeros;

use crate::MIB;
use crate::error::{ErrorKind, Result};

const _: () = assert!(usize::BITS == 64 && cfg!(target_endian = "little"));

pub(crate) fn u16_at(bytes: &[u8], at: usize) -> Option<u16> {
    Some(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

pub(crate) fn u32_at(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// Whether each value is at least `step` above the one before, and below 2^31.
pub(crate) fn rises_by(values: &[u32], step: u32) -> bool {
    // Only a bad pair sets the sign bit. This takes four at a time.
    let (lows, highs) = (
        values.as_chunks::<4>().0,
        values.get(1..).unwrap_or_default().as_chunks::<4>().0,
    );
    let steps = m128i::from([step; 4]);
    let signs = lows
        .iter()
        .zip(highs)
        .fold(zeroed_m128i(), |signs, (&low, &high)| {
            let (low, high) = (m128i::from(low), m128i::from(high));
            signs | low | high | sub_i32_m128i(sub_i32_m128i(high, low), steps)
        });
    let rest = &values[4 * highs.len()..];
    let differences = rest
        .windows(2)
        .map(|pair| pair[1].wrapping_sub(pair[0]).wrapping_sub(step));
    let mut all = differences
        .chain(rest.iter().copied())
        .chain(<[u32; 4]>::from(signs));
    all.all(|value| value.cast_signed() >= 0)
}

#[expect(clippy::cast_possible_truncation, reason = "usize is 64 bits wide")]
pub(crate) const fn index(value: u64) -> usize {
    value as usize
}

#[expect(clippy::cast_possible_truncation, reason = "that is its job")]
pub(crate) const fn low_word(value: u64) -> u32 {
    value as u32
}

/// A position in a kernel image or a count of things in it. Images are smaller than 1 GiB.
pub(crate) const fn word(value: usize) -> u32 {
    low_word(value as u64)
}

/// For a length that a file dictates: a lack of memory is an error, not the end of the process.
pub(crate) fn zeroed(length: u64) -> Result<Vec<u8>> {
    u8::new_vec_zeroed(index(length)).map_err(|_| {
        let needs_mib = length.div_ceil(MIB);
        ErrorKind::OutOfMemory { needs_mib }.into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_is_found_wherever_it_is() {
        for length in 0..14 {
            let sound: Vec<u32> = (1..=length).collect();
            assert!(rises_by(&sound, 1));
            for at in 1..sound.len() {
                let with = |value| [&sound[..at], &[value], &sound[at + 1..]].concat();
                let level = with(sound[at - 1]);
                assert!(rises_by(&level, 0) && !rises_by(&level, 1));
                assert!(!rises_by(&with(sound[at - 1] - 1), 0) && !rises_by(&with(1 << 31), 0));
            }
        }
    }
}

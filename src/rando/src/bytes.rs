//! Little-endian fields at any alignment, and conversions that cannot lose anything here.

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

/// Adds `amount` to the word at `at`, wrapping, and returns what it held.
#[inline]
pub(crate) fn add_u32(bytes: &mut [u8], at: usize, amount: u32) -> u32 {
    let word: &mut [u8; 4] = (&mut bytes[at..at + 4]).try_into().expect("four bytes");
    let old = u32::from_le_bytes(*word);
    *word = old.wrapping_add(amount).to_le_bytes();
    old
}

/// As [`add_u32`], for eight bytes.
#[inline]
pub(crate) fn add_u64(bytes: &mut [u8], at: usize, amount: u64) -> u64 {
    let word: &mut [u8; 8] = (&mut bytes[at..at + 8]).try_into().expect("eight bytes");
    let old = u64::from_le_bytes(*word);
    *word = old.wrapping_add(amount).to_le_bytes();
    old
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

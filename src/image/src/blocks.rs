//! ext4's blocks, and the little-endian fields in them.

pub const BLOCK: usize = 4096;

/// The offset of a block in bytes.
pub fn position(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

/// Stores the low `WIDTH` bytes of `value`.
pub fn put<const WIDTH: usize>(bytes: &mut [u8], at: usize, value: impl Into<u64>) {
    bytes[at..at + WIDTH].copy_from_slice(&value.into().to_le_bytes()[..WIDTH]);
}

//! What `jumpjack doctor --self-test` and its guest say to each other.
//!
//! The guest connects to the host, and connects again whenever the connection ends, as it does in a
//! snapshot. Each request is a byte, and each answer a line: `ok` and some words, or `failed` and why.

/// How much goes each way through vsock, and through the drive.
pub const DATA_BYTES: usize = 8 << 20;

/// Answered with the number of processors that ran a thread.
pub const COUNT_PROCESSORS: u8 = b'p';
/// Answered with a hash of the order of the kernel's functions.
pub const HASH_LAYOUT: u8 = b'l';
/// Answered with the clock source, and the monotonic time and the time of day in nanoseconds.
pub const READ_CLOCKS: u8 = b'c';
/// Has each processor fill its vector registers, hold them and watch its TSC.
pub const HOLD_REGISTERS: u8 = b'h';
/// Ends that. Answered with the names of the registers, if they are unchanged and the TSCs are in step.
pub const CHECK_REGISTERS: u8 = b'r';
/// Copies the drive's first [`DATA_BYTES`] to just behind them.
pub const COPY_ON_DRIVE: u8 = b'd';
/// Followed by [`DATA_BYTES`], which come back before the answer.
pub const ECHO: u8 = b'e';

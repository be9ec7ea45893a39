//! Boot markers: single bytes that a guest writes to a port, for a trace to timestamp.

use std::io;

/// Init has started.
pub const INIT_STARTS: u8 = 0x12;
/// The root, the drives and the network are set up.
pub const ROOT_IS_READY: u8 = 0x13;
/// The command is about to be started.
pub const COMMAND_STARTS: u8 = 0x14;

const PORT: u16 = 0xf4;

/// Reads a marker as people write it: `64` or `0x40`.
pub fn parse(text: &str) -> Result<u8, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let byte = match text.strip_prefix("0x") {
        Some(digits) => u8::from_str_radix(digits, 16),
        None => text.parse(),
    };
    byte.map_err(|_| "a marker is a number from 0 to 255, such as 64 or 0x40")
}

/// Writes a marker. It takes root, and a kernel with `CONFIG_X86_IOPL_IOPERM`.
pub fn write(marker: u8) -> io::Result<()> {
    write_to_port(PORT, &[marker])
}

/// Writes `bytes` to an I/O port one by one, and gives the access up again.
pub fn write_to_port(port: u16, bytes: &[u8]) -> io::Result<()> {
    // SAFETY: it takes no pointers.
    let allow = |is_allowed: bool| match unsafe { libc::ioperm(port.into(), 1, is_allowed.into()) }
    {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    allow(true)?;
    for &byte in bytes {
        // SAFETY: this thread may use the port, and the instruction touches no memory.
        unsafe { std::arch::asm!("out dx, al", in("dx") port, in("al") byte) };
    }
    allow(false)
}

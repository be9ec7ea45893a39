//! Shows where some of the kernel's functions lie, in a guest that has no `/proc/kallsyms`.

use std::io::{self, Write};
use std::os::fd::{FromRawFd, OwnedFd};
use std::time::Duration;

use rustix::mm::{MapFlags, ProtFlags, mmap};

const PAGE: usize = 4096;
/// Values from here up mark the parts of a chain.
const FIRST_MARK: u64 = 0xffff_ffff_ffff_f000;

/// Has perf record the kernel's call chain each time that this thread leaves the processor.
fn watch_context_switches() -> io::Result<OwnedFd> {
    const SOFTWARE: u64 = 1;
    const CONTEXT_SWITCHES: u64 = 3;
    const SAMPLE_CALL_CHAIN: u64 = 1 << 5;
    const EXCLUDE_USER_CHAIN: u64 = 1 << 22;
    // The first version of `perf_event_attr`, whose size may be given as 0.
    let (period, read_format) = (1, 0);
    let attributes: [u64; 8] = [
        SOFTWARE,
        CONTEXT_SWITCHES,
        period,
        SAMPLE_CALL_CHAIN,
        read_format,
        EXCLUDE_USER_CHAIN,
        0,
        0,
    ];
    // SAFETY: the kernel reads the 64 bytes of `attributes`.
    let result = unsafe { libc::syscall(libc::SYS_perf_event_open, &attributes, 0, -1, -1, 0_u64) };
    match i32::try_from(result) {
        // SAFETY: the descriptor is new.
        Ok(descriptor @ 0..) => Ok(unsafe { OwnedFd::from_raw_fd(descriptor) }),
        _ => Err(io::Error::last_os_error()),
    }
}

pub fn print() -> io::Result<()> {
    let event = watch_context_switches()?;
    let (anywhere, access) = (std::ptr::null_mut(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping, which replaces nothing.
    let ring = unsafe { mmap(anywhere, 2 * PAGE, access, MapFlags::SHARED, &event, 0)? };
    for _ in 0..15 {
        std::thread::sleep(Duration::from_millis(20));
    }
    // SAFETY: the second page of the mapping holds the records, and stays mapped.
    let words = unsafe {
        ring.byte_add(PAGE)
            .cast::<[u64; PAGE / 8]>()
            .read_volatile()
    };

    // Each record is a header, a count, a mark, and the addresses.
    let is_address = |word: &u64| (0xffff_ffff_8000_0000..FIRST_MARK).contains(word);
    let chains = words.split(|word| !is_address(word));
    let chains: Vec<_> = chains.filter(|chain| !chain.is_empty()).collect();
    // The others are from being preempted.
    let commonest = (chains.iter())
        .max_by_key(|chain| chains.iter().filter(|other| other == chain).count())
        .ok_or(io::Error::other("perf recorded nothing"))?;
    (commonest.iter()).try_for_each(|address| writeln!(io::stdout(), "{address:x}"))
}

//! Threads that hold a pattern in every vector register. They never sleep, so a snapshot finds the
//! pattern in the vCPUs themselves, and not in memory where Linux has put it away.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _rdtsc};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// 32 registers of 64 bytes, or two tiles of 16 such rows.
const BYTES: usize = 2048;
const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
const TILE_DATA: libc::c_long = 18;

static MUST_STOP: AtomicBool = AtomicBool::new(false);
static HOLDING: AtomicUsize = AtomicUsize::new(0);

pub struct Holders(Vec<JoinHandle<io::Result<String>>>);

impl Holders {
    /// Returns once each processor holds its pattern.
    pub fn start() -> io::Result<Self> {
        MUST_STOP.store(false, Ordering::SeqCst);
        HOLDING.store(0, Ordering::SeqCst);
        let has_tiles = enable_tiles()?;
        let spawn = |processor| thread::spawn(move || hold_on(processor, has_tiles));
        let threads: Vec<_> = crate::processors()?.map(spawn).collect();
        while HOLDING.load(Ordering::SeqCst) < threads.len()
            && !threads.iter().any(JoinHandle::is_finished)
        {
            thread::sleep(Duration::from_millis(1));
        }
        Ok(Self(threads))
    }

    /// Returns the names of the registers.
    pub fn finish(self) -> io::Result<String> {
        MUST_STOP.store(true, Ordering::SeqCst);
        let mut names = String::new();
        for thread in self.0 {
            names = outcome(thread)?;
        }
        outcome(thread::spawn(compare_tscs))?;
        Ok(names)
    }
}

fn outcome<T>(thread: JoinHandle<io::Result<T>>) -> io::Result<T> {
    (thread.join()).map_err(|_| io::Error::other("a thread panicked"))?
}

/// A thread that goes round the processors must never see the TSC go back.
fn compare_tscs() -> io::Result<()> {
    let (processors, mut last) = (crate::processors()?, 0);
    for processor in processors.clone().chain(processors) {
        crate::pin_to(processor)?;
        // SAFETY: every x86-64 processor has this instruction.
        let count = unsafe { _rdtsc() };
        if count < last {
            return Err(io::Error::other(format!(
                "the TSC of processor {processor} is behind another's"
            )));
        }
        last = count;
    }
    Ok(())
}

/// Whether the processor has AMX. Linux lets a process use it only after asking.
fn enable_tiles() -> io::Result<bool> {
    if __cpuid_count(7, 0).edx & 1 << 24 == 0 {
        return Ok(false);
    }
    // SAFETY: this request takes no pointer.
    match unsafe { libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, TILE_DATA) } {
        0 => Ok(true),
        _ => Err(io::Error::other(
            "CPUID offers AMX, but Linux cannot use it",
        )),
    }
}

/// Loads 16 registers of one `$kind`, and any `$more`, from `$pattern`, spins until it must stop, and stores them in `$found`.
/// Gives whether the TSC went back meanwhile.
macro_rules! hold {
    ($move:literal, $kind:literal, $size:literal, $more:literal, $pattern:expr, $found:expr) => {{
        let went_back: u64;
        asm!(
            concat!(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", $more),
            concat!($move, " ", $kind, "\\n, [rdi + \\n * ", $size, "]"),
            ".endr",
            "lock inc qword ptr [r8]",
            "xor r10d, r10d",
            "xor r11d, r11d",
            "2:",
            "lfence",
            "rdtsc",
            "shl rdx, 32",
            "or rax, rdx",
            "cmp rax, r10",
            "adc r11, 0",
            "mov r10, rax",
            "cmp byte ptr [r9], 0",
            "je 2b",
            concat!(".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", $more),
            concat!($move, " [rsi + \\n * ", $size, "], ", $kind, "\\n"),
            ".endr",
            in("rdi") $pattern.as_ptr(),
            in("rsi") $found.as_mut_ptr(),
            in("r8") HOLDING.as_ptr(),
            in("r9") MUST_STOP.as_ptr(),
            lateout("r11") went_back,
            clobber_abi("C"),
        );
        went_back != 0
    }};
}

fn hold_on(processor: usize, has_tiles: bool) -> io::Result<String> {
    crate::pin_to(processor)?;
    // The thread that answers the host goes first.
    rustix::process::nice(19)?;
    let pattern: [u8; BYTES] =
        std::array::from_fn(|at| ((at + processor) % 251 + 1).to_le_bytes()[0]);
    let mut found = pattern;
    if has_tiles {
        load_tiles(&pattern);
    }
    // SAFETY: the processor has the registers, and both arrays have room for them all.
    let (name, went_back) = unsafe {
        if is_x86_feature_detected!("avx512f") {
            (
                "AVX-512",
                hold!(
                    "vmovdqu64",
                    "zmm",
                    64,
                    ",16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
                    pattern,
                    found
                ),
            )
        } else if is_x86_feature_detected!("avx") {
            ("AVX", hold!("vmovdqu", "ymm", 32, "", pattern, found))
        } else {
            ("SSE", hold!("movdqu", "xmm", 16, "", pattern, found))
        }
    };
    let fault = if found != pattern {
        format!("the {name} registers have changed")
    } else if has_tiles && stored_tiles() != pattern {
        "the AMX tiles have changed".into()
    } else if went_back {
        "the TSC went back".into()
    } else {
        return Ok(format!("{name}{}", if has_tiles { " and AMX" } else { "" }));
    };
    Err(io::Error::other(format!(
        "{fault} on processor {processor}"
    )))
}

/// No compiled code uses the tiles, so they keep `pattern` until [`stored_tiles`].
fn load_tiles(pattern: &[u8; BYTES]) {
    // Palette 1, in which the first two tiles have 16 rows of 64 bytes.
    let mut shapes = [0_u8; 64];
    shapes[0] = 1;
    shapes[16..20].copy_from_slice(&[64, 0, 64, 0]);
    shapes[48..50].copy_from_slice(&[16, 16]);
    // SAFETY: AMX is enabled, and the two tiles are as large as the array.
    unsafe {
        asm!(
            "ldtilecfg [{shapes}]",
            "tileloadd tmm0, [{rows} + {stride}]",
            "tileloadd tmm1, [{rows} + {stride} + 1024]",
            shapes = in(reg) shapes.as_ptr(),
            rows = in(reg) pattern.as_ptr(),
            stride = in(reg) 64_usize,
        );
    }
}

fn stored_tiles() -> [u8; BYTES] {
    let mut found = [0; BYTES];
    // SAFETY: as in `load_tiles`, which gave the tiles their shapes.
    unsafe {
        asm!(
            "tilestored [{rows} + {stride}], tmm0",
            "tilestored [{rows} + {stride} + 1024], tmm1",
            rows = in(reg) found.as_mut_ptr(),
            stride = in(reg) 64_usize,
        );
    }
    found
}

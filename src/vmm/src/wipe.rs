//! Leaving no copy of a seed or a layout behind.
//!
//! A seed passes through a socket's buffer, a parser and a cipher, and each makes copies of its own.
//! So no one value is wiped, but all memory as it is freed, and a thread's stack and registers.

use std::alloc::{GlobalAlloc, Layout, System};
use std::arch::asm;

const PAGE: usize = 4096;
/// Many times what a boot needs, and far less than any thread has.
const STACK: usize = 256 << 10;

/// The system's allocator, but for zeroing what is freed. Growing a block frees the old one.
pub struct WipingAllocator;

// SAFETY: every block comes from `System` and goes back to it, with its own layout.
unsafe impl GlobalAlloc for WipingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller owns a block of this size, which came from `System`.
        unsafe {
            libc::explicit_bzero(block.cast(), layout.size());
            System.dealloc(block, layout);
        }
    }
}

/// Wipes what the caller's earlier calls have left.
#[inline(never)]
pub fn stack_and_registers() {
    let here = 0_u8;
    let unused_end = ((&raw const here).addr() - PAGE) / PAGE * PAGE;
    // Writing zeros there would keep the pages resident. Part of the range may not be mapped yet.
    // SAFETY: the range is this thread's stack, a page and more below any frame that is in use.
    unsafe {
        libc::madvise(
            std::ptr::without_provenance_mut(unused_end - STACK),
            STACK,
            libc::MADV_DONTNEED,
        )
    };
    zeroize::zeroize_stack::<{ 3 * PAGE }>();
    registers();
}

/// Copies pass through the vector registers. A new thread inherits those, and a signal saves them.
pub fn registers() {
    /// Its header says that every part is in its initial state. The processor may still touch them all.
    #[repr(C, align(64))]
    struct Initial([u32; 672]);
    const MXCSR: usize = 6;
    /// SSE, AVX and the three parts of AVX-512. Any that the processor lacks are ignored.
    const VECTORS: u32 = 0b1110_0110;
    let mut state = Initial([0; 672]);
    (state.0[0], state.0[MXCSR]) = (0x37f, 0x1f80);
    let state = &raw const state;
    if is_x86_feature_detected!("xsave") {
        // SAFETY: the area is aligned and valid, the control word keeps its default, and the
        // compiler is told that the registers are lost.
        unsafe {
            asm!("xrstor [{}]", in(reg) state, in("eax") VECTORS, in("edx") 0, clobber_abi("C"))
        };
    } else {
        // SAFETY: likewise.
        unsafe { asm!("fxrstor [{}]", in(reg) state, clobber_abi("C")) };
    }
}

//! A heap for the one part that runs only where `malloc` is safe: in a raylet's own threads.
#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};

struct Malloc;

#[global_allocator]
static HEAP: Malloc = Malloc;

// SAFETY: `posix_memalign` gives memory of that size and alignment, which `free` takes back.
unsafe impl GlobalAlloc for Malloc {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let mut block = core::ptr::null_mut();
        let alignment = layout.align().max(size_of::<usize>());
        // SAFETY: that is a power of two and a multiple of a word. A failure leaves `block` null.
        unsafe { libc::posix_memalign(&raw mut block, alignment, layout.size()) };
        block.cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the caller had it from `alloc`.
        unsafe { libc::free(block.cast()) };
    }
}

//! The size of a page.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// Before Linux 6.4, rustix reads this from a file in `/proc`, and panics in a process that has
/// changed its user and may no longer open that.
#[inline]
pub fn page_bytes() -> u64 {
    static BYTES: AtomicU64 = AtomicU64::new(0);
    if BYTES.load(Relaxed) == 0 {
        // SAFETY: it takes no pointer, and cannot fail for this name.
        BYTES.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.unsigned_abs(), Relaxed);
    }
    BYTES.load(Relaxed)
}

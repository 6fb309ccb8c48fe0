//! Having the C library give this process's free heap back. Only glibc needs telling.
#![cfg_attr(target_env = "gnu", allow(unsafe_code))]

/// Has free memory at the end of each thread's heap go back at once. [`trim`] does not reach it,
/// and glibc would otherwise learn to keep up to 64 MiB there.
pub(crate) fn keep_small() {
    #[cfg(target_env = "gnu")]
    for (option, bytes) in
        [(libc::M_MXFAST, 0), (libc::M_TRIM_THRESHOLD, 1 << 20), (libc::M_MMAP_THRESHOLD, 1 << 20)]
    {
        // SAFETY: it takes no pointer, and these settings leave every allocation valid.
        unsafe { libc::mallopt(option, bytes) };
    }
}

/// Gives back the free pages that lie between allocations.
pub(crate) fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and locks each heap as `free` does.
    unsafe {
        libc::malloc_trim(0)
    };
}

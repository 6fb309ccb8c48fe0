//! Tuning a worker's heap. Only glibc has thresholds to fit.

#[cfg(target_env = "gnu")]
mod glibc;

use pyo3::prelude::*;

/// Called by a process for each batch that it sends. Only in one that `is_worker` is the number of
/// arenas ever capped, since that cannot be undone.
#[pyfunction]
#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
pub(crate) fn note_batch(batch_bytes: u64, is_worker: bool) {
    #[cfg(target_env = "gnu")]
    glibc::note_batch(batch_bytes, is_worker);
}

/// Called by a receiver that is about to copy `bytes` of a message to its heap.
#[pyfunction]
#[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
pub(crate) fn note_unpickling(bytes: usize) {
    #[cfg(target_env = "gnu")]
    glibc::note_unpickling(bytes as u64);
}

/// Called before a worker starts many threads that allocate samples. With an arena each, every
/// thread would keep as much as it ever needed at once.
#[pyfunction]
pub(crate) fn share_one_arena() {
    #[cfg(target_env = "gnu")]
    glibc::share_one_arena();
}

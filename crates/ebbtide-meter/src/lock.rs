//! Taking a lock that a forked child may have inherited from a thread that it does not have.

use std::sync::{Mutex, MutexGuard};

const MOST_TRIES: usize = 1000;

/// `None` if it stays taken: a figure is not worth a hang. Only free-threaded Python ever contends.
pub fn lock_briefly<T>(mutex: &Mutex<T>) -> Option<MutexGuard<'_, T>> {
    (0..MOST_TRIES).find_map(|_| mutex.try_lock().inspect_err(|_| std::thread::yield_now()).ok())
}

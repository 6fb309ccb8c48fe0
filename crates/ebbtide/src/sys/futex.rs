//! Sleeping on the low half of a shared word, and having the kernel mark one at our death.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{io, ptr, thread};

use super::SharedWords;
use crate::units::low_half;

/// What the kernel leaves in a word given to [`mark_at_death`].
pub(crate) const OWNER_DIED: u64 = 0x4000_0000;

/// Returns on a wake, a signal or the timeout, or at once if the word has changed.
pub(crate) fn wait(word: &AtomicU64, expected: u64, timeout: Duration) {
    let timeout = libc::timespec {
        tv_sec: timeout.as_secs().try_into().unwrap_or(i64::MAX),
        tv_nsec: timeout.subsec_nanos().into(),
    };
    // SAFETY: the kernel only reads the word and the timeout, which outlive the call.
    unsafe {
        libc::syscall(
            libc::SYS_futex,
            word.as_ptr(),
            libc::FUTEX_WAIT,
            low_half(expected),
            &timeout,
        )
    };
}

pub(crate) fn wake_all(word: &AtomicU64) {
    // SAFETY: the kernel uses the address as a key only.
    unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, i32::MAX) };
}

/// Has the kernel back the word's page, and returns `false` where a touch would be a bus error.
/// To find a shared futex, every kernel faults its page in, and this needs no descriptor.
#[cold]
pub(crate) fn back(word: &AtomicU64) -> bool {
    // SAFETY: the kernel uses the address as a key only.
    let woken = unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, 0) };
    woken >= 0
        || !matches!(io::Error::last_os_error().raw_os_error(), Some(libc::EFAULT | libc::ENOMEM))
}

#[repr(C)]
struct RobustList {
    first: *const *const RobustList,
    futex_offset: isize,
    pending: *const u8,
}

/// The word is marked when this is dropped, or when the process dies in any way.
pub(crate) struct DeathMark {
    shared: Arc<SharedWords>,
    index: usize,
    _keep_thread: mpsc::Sender<()>,
}

impl Drop for DeathMark {
    fn drop(&mut self) {
        self.shared.words()[self.index].store(OWNER_DIED, SeqCst);
    }
}

/// Makes word `index` a robust futex, so that others learn of our death without a system call.
///
/// The list lives in private memory, out of reach of clients, and on a thread of its own,
/// because a thread has one list and libc may be using it.
pub(crate) fn mark_at_death(shared: Arc<SharedWords>, index: usize) -> io::Result<DeathMark> {
    let (keep_thread, until_dropped) = mpsc::channel::<()>();
    let (registered, when_registered) = mpsc::channel::<()>();
    let mapped = shared.clone();
    thread::Builder::new().name("death-mark".into()).spawn(move || {
        let word = &mapped.words()[index];
        // Leaked, because the kernel reads them after this closure has returned.
        let entry = Box::leak(Box::new(ptr::null::<RobustList>()));
        let futex_offset = word.as_ptr() as isize - ptr::from_ref(entry) as isize;
        let list =
            Box::leak(Box::new(RobustList { first: entry, futex_offset, pending: ptr::null() }));
        *entry = list;
        word.store(rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs().into(), SeqCst);
        // SAFETY: the list is a well-formed ring of one entry that is never freed, and this
        // thread takes no robust mutex. If a sandbox refuses, clients find out from the socket.
        unsafe { libc::syscall(libc::SYS_set_robust_list, *entry, size_of::<RobustList>()) };
        drop(registered);
        let _ = until_dropped.recv();
    })?;
    let _ = when_registered.recv();
    Ok(DeathMark { shared, index, _keep_thread: keep_thread })
}

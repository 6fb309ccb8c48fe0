//! File locks that show who is alive.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_short};

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::{FlockOperation, flock};
use rustix::io::{Errno, Result};
use rustix::mm::{MapFlags, ProtFlags};
use rustix::thread::{Timespec, nanosleep};

/// Locks one byte of `file`, which may be a folder, until its description is closed.
pub fn lock_byte(file: BorrowedFd, byte: i64) -> bool {
    on_byte(file, libc::F_OFD_SETLK, libc::F_RDLCK, byte).is_some()
}

/// In doubt, it is.
pub fn is_byte_locked(file: BorrowedFd, byte: i64) -> bool {
    on_byte(file, libc::F_OFD_GETLK, libc::F_WRLCK, byte) != Some(libc::F_UNLCK)
}

fn on_byte(file: BorrowedFd, command: c_int, kind: c_int, byte: i64) -> Option<c_int> {
    let l_type = c_short::try_from(kind).ok()?;
    let mut lock = libc::flock { l_type, l_whence: 0, l_start: byte, l_len: 1, l_pid: 0 };
    // SAFETY: both commands take a pointer to such a record.
    let failure = unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut lock) };
    (failure == 0).then_some(lock.l_type.into())
}

/// Does `work` with `file` locked, or after a second without, since any program may lock it.
pub(crate) fn in_turn<T>(file: BorrowedFd, work: impl FnOnce() -> T) -> T {
    for _ in 0..1000 {
        if flock(file, FlockOperation::NonBlockingLockExclusive) != Err(Errno::WOULDBLOCK) {
            break;
        }
        let _ = nanosleep(&Timespec { tv_sec: 0, tv_nsec: 1_000_000 });
    }
    let outcome = work();
    let _ = flock(file, FlockOperation::Unlock);
    outcome
}

/// Keeps `file` and its locks until `exec` or exit, with no descriptor that the program could see.
pub(crate) fn keep_open_by_mapping(file: BorrowedFd) -> Result<()> {
    let (anywhere, unreadable) = (core::ptr::null_mut(), ProtFlags::empty());
    // SAFETY: the kernel picks a free address, and nothing uses it.
    unsafe { rustix::mm::mmap(anywhere, 1, unreadable, MapFlags::PRIVATE, file, 0) }.map(drop)
}

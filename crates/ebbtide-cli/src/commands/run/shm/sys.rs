//! The holder's few calls that have no safe wrapper.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use rustix::process::Pid;

/// As `fork`, but both processes share one table of descriptors, so either can die and close
/// none. The caller must have one thread, and from then on only one of the two may use the table.
pub(super) fn fork_twin() -> io::Result<Option<Pid>> {
    // SAFETY: without `CLONE_VM` the child has a copy of our memory, and with one thread no lock
    // in it is held. The other arguments are all zero, so their order does not matter.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES | libc::SIGCHLD, 0, 0, 0, 0) };
    match i32::try_from(pid) {
        Ok(pid @ 0..) => Ok(Pid::from_raw(pid)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Takes over all that a twin has left open. `owned` must be every descriptor that has an owner.
pub(super) fn inherit(owned: &[BorrowedFd]) -> io::Result<Vec<OwnedFd>> {
    let names = std::fs::read_dir("/proc/self/fd")?.collect::<io::Result<Vec<_>>>()?;
    let numbers = names.iter().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let numbers: Vec<RawFd> = numbers.collect();
    drop(names);
    let is_free = |number: &RawFd| *number > 2 && owned.iter().all(|fd| fd.as_raw_fd() != *number);
    // SAFETY: nothing else owns them, and `F_GETFD` leaves out the listing's own, now closed.
    let adopt = |number| unsafe {
        (libc::fcntl(number, libc::F_GETFD) >= 0).then(|| OwnedFd::from_raw_fd(number))
    };
    Ok(numbers.into_iter().filter(is_free).filter_map(adopt).collect())
}

/// A twin must be able to wait for its child, and a lease that breaks must not kill it.
pub(super) fn set_up_signals() {
    // SAFETY: neither installs a handler.
    unsafe {
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::signal(libc::SIGIO, libc::SIG_IGN);
    }
}

/// Succeeds only if nobody else has `file` open or mapped. Whoever then opens it waits for us.
pub(super) fn take_lease(file: BorrowedFd) -> bool {
    // SAFETY: the command takes a number.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) == 0 }
}

/// Whether nobody has tried to open `file` since [`take_lease`].
pub(super) fn has_lease(file: BorrowedFd) -> bool {
    // SAFETY: the command takes nothing.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == libc::F_WRLCK }
}

//! Telling whether a member is alive: exactly as long as its mappings exist.
//!
//! End-of-file on a socket comes too late when a child inherits it, and too early when a live
//! process closes all its descriptors. A pidfd misses `exec`. So a member locks its own byte of
//! the table file through a private open file description, which only a mapping keeps open.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::fs::{Mode, OFlags};

use super::Mapping;

#[derive(Debug)]
pub(crate) struct Presence(Mapping);

impl Presence {
    /// Locks the first of `bytes` that is unlocked and that `accept` then agrees to.
    pub(crate) fn claim<Byte: Copy + Into<u64>>(
        table: BorrowedFd<'_>,
        bytes: impl Iterator<Item = Byte>,
        mut accept: impl FnMut(Byte) -> bool,
    ) -> io::Result<Option<(Byte, Self)>> {
        let path = format!("/proc/thread-self/fd/{}", table.as_raw_fd());
        let own = rustix::fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
        let anchor = Mapping::anchor(own.as_fd())?;
        for byte in bytes {
            match lock(own.as_fd(), libc::F_OFD_SETLK, libc::F_WRLCK, byte) {
                Ok(_) if accept(byte) => return Ok(Some((byte, Self(anchor)))),
                Ok(_) => _ = lock(own.as_fd(), libc::F_OFD_SETLK, libc::F_UNLCK, byte)?,
                Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                }
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                    let why = "this kernel or sandbox has no open file description locks";
                    return Err(io::Error::new(io::ErrorKind::Unsupported, why));
                }
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    /// Whether a forked child keeps this member alive too. It does until told otherwise.
    pub(crate) fn set_inherited(&self, inherited: bool) -> io::Result<()> {
        self.0.set_inherited(inherited)
    }
}

/// When in doubt a member is present: the other mistake would free what it holds.
pub(crate) fn is_present(table: BorrowedFd<'_>, byte: u16) -> bool {
    !lock(table, libc::F_OFD_GETLK, libc::F_WRLCK, byte).is_ok_and(|kind| kind == libc::F_UNLCK)
}

fn lock(fd: BorrowedFd<'_>, command: i32, kind: i32, byte: impl Into<u64>) -> io::Result<i32> {
    let mut request = libc::flock {
        l_type: kind.try_into().map_err(io::Error::other)?,
        l_whence: libc::SEEK_SET.try_into().map_err(io::Error::other)?,
        l_start: byte.into().cast_signed(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a pointer to one `flock`, which outlives the call.
    match unsafe { libc::fcntl(fd.as_raw_fd(), command, &raw mut request) } {
        0 => Ok(request.l_type.into()),
        _ => Err(io::Error::last_os_error()),
    }
}

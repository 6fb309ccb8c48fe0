//! Who is at the other end of a socket.
#![allow(unsafe_code)]

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::io::{Errno, Result};

/// The pid is zero for a process in another PID namespace, which rustix cannot represent.
pub fn of(socket: BorrowedFd) -> Result<libc::ucred> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = libc::socklen_t::try_from(size_of_val(&peer)).unwrap_or(0);
    let (socket, out) = (socket.as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the kernel writes at most `len` bytes to `peer`.
    let failure =
        unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut len) };
    if failure == 0 { Ok(peer) } else { Err(Errno::NOTCONN) }
}

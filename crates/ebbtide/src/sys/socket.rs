//! Unix stream sockets that carry descriptors and never block or raise SIGPIPE.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const MAX_DESCRIPTORS: usize = 2;

pub(crate) fn new() -> Result<OwnedFd, Errno> {
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)
}

pub(crate) fn listen(address: &SocketAddrUnix) -> Result<OwnedFd, Errno> {
    let socket = new()?;
    net::bind(&socket, address)?;
    net::listen(&socket, 4096)?;
    Ok(socket)
}

pub(crate) fn connect(address: &SocketAddrUnix) -> Result<OwnedFd, Errno> {
    let socket = new()?;
    net::connect(&socket, address)?;
    Ok(socket)
}

/// Goes through `/proc`, since a socket address has room for only 107 bytes of path.
pub(crate) fn connect_path(path: &Path) -> Result<OwnedFd, Errno> {
    let handle = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    connect(&SocketAddrUnix::new(format!("/proc/thread-self/fd/{}", handle.as_raw_fd()))?)
}

pub(crate) fn peer_uid(socket: BorrowedFd<'_>) -> io::Result<u32> {
    // rustix's credentials cannot hold the pid 0 of a peer in another PID namespace.
    let mut credentials = libc::ucred { pid: 0, uid: u32::MAX, gid: u32::MAX };
    let mut bytes = size_of::<libc::ucred>().try_into().map_err(io::Error::other)?;
    #[allow(unsafe_code)]
    // SAFETY: the kernel writes at most `bytes` bytes to `credentials`, which has that size.
    let status = unsafe {
        let out = (&raw mut credentials).cast();
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_SOCKET, libc::SO_PEERCRED, out, &mut bytes)
    };
    if status == 0 { Ok(credentials.uid) } else { Err(io::Error::last_os_error()) }
}

/// Whether the peer has yet to read something that we sent, or to close its end.
pub(crate) fn has_unread(socket: BorrowedFd<'_>) -> bool {
    let mut bytes: libc::c_int = 0;
    #[allow(unsafe_code)]
    // SAFETY: for a socket this is SIOCOUTQ, which writes one int.
    let status = unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status == 0 && bytes > 0
}

/// Sends all of `bytes` or fails. Each side has one message in flight, which fits the buffer.
pub(crate) fn send(socket: BorrowedFd<'_>, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let sent = net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL)?;
    if sent == bytes.len() { Ok(()) } else { Err(io::ErrorKind::WriteZero.into()) }
}

/// Appends what has arrived, if anything. End-of-file is an error. Without `fds`, the kernel
/// discards any descriptors.
pub(crate) fn receive(
    socket: BorrowedFd<'_>,
    bytes: &mut Vec<u8>,
    fds: Option<&mut Vec<OwnedFd>>,
) -> io::Result<()> {
    let mut chunk = [0; 4096];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = match fds {
        Some(_) => RecvAncillaryBuffer::new(&mut space),
        None => RecvAncillaryBuffer::default(),
    };
    let buffers = &mut [IoSliceMut::new(&mut chunk)];
    match net::recvmsg(socket, buffers, &mut control, RecvFlags::CMSG_CLOEXEC) {
        Err(Errno::AGAIN | Errno::INTR | Errno::NOMEM) => return Ok(()),
        Err(error) => return Err(error.into()),
        Ok(message) if message.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        Ok(message) => bytes.extend_from_slice(&chunk[..message.bytes]),
    }
    if let (Some(fds), Some(RecvAncillaryMessage::ScmRights(rights))) =
        (fds, control.drain().next())
    {
        fds.extend(rights);
    }
    Ok(())
}

/// `Ok(false)` after the timeout, and `Err(INTR)` after a signal.
pub(crate) fn wait_readable(fd: BorrowedFd<'_>, timeout: Duration) -> Result<bool, Errno> {
    let timeout = Timespec::try_from(timeout).ok();
    Ok(rustix::event::poll(&mut [PollFd::new(&fd, PollFlags::IN)], timeout.as_ref())? > 0)
}

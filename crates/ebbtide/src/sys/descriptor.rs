//! Descriptors that a host program may close behind our back, and those of other processes.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, IntoRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

/// A device and an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileId(u64, u64);

/// A descriptor that is used and closed only while its number still names the same file.
///
/// Programs that daemonise close every descriptor, and the numbers are then reused.
#[derive(Debug)]
pub(crate) struct CheckedFd {
    fd: Option<OwnedFd>,
    identity: FileId,
}

impl CheckedFd {
    pub(crate) fn new(fd: OwnedFd) -> io::Result<Self> {
        // In a process without standard streams, output would otherwise land in our file.
        let fd = match std::os::fd::AsRawFd::as_raw_fd(&fd) {
            0..3 => rustix::io::fcntl_dupfd_cloexec(&fd, 3)?,
            _ => fd,
        };
        Ok(Self { identity: identity(fd.as_fd())?, fd: Some(fd) })
    }

    pub(crate) fn id(&self) -> FileId {
        self.identity
    }

    pub(crate) fn get(&self) -> io::Result<BorrowedFd<'_>> {
        let fd = self.fd.as_ref().map(AsFd::as_fd);
        fd.filter(|fd| identity(*fd).is_ok_and(|now| now == self.identity))
            .ok_or_else(|| Errno::BADF.into())
    }
}

impl Drop for CheckedFd {
    fn drop(&mut self) {
        if self.get().is_err() {
            let _someone_elses = self.fd.take().map(IntoRawFd::into_raw_fd);
        }
    }
}

fn identity(fd: BorrowedFd<'_>) -> io::Result<FileId> {
    let stat = fs::fstat(fd)?;
    Ok(FileId(stat.st_dev, stat.st_ino))
}

/// Opens a memory file that the process `pid` has open, with one descriptor at a time.
pub(crate) fn open_file_of(pid: u32, id: FileId) -> io::Result<OwnedFd> {
    let links = std::fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path());
    // By its name first, since looking at another kind of file may block.
    let is_in_memory = |link: &_| {
        std::fs::read_link(link).is_ok_and(|to| to.as_os_str().as_bytes().starts_with(b"/memfd:"))
    };
    let is_it = |link: &_| fs::stat(link).is_ok_and(|stat| FileId(stat.st_dev, stat.st_ino) == id);
    let link = links.filter(is_in_memory).find(is_it).ok_or(Errno::NOENT)?;
    let fd = fs::open(link, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty())?;
    // The number may have been reused meanwhile.
    if identity(fd.as_fd())? == id { Ok(fd) } else { Err(Errno::NOENT.into()) }
}

pub(crate) fn read_exact_at(fd: BorrowedFd<'_>, bytes: &mut [u8], offset: u64) -> io::Result<()> {
    let mut filled = 0;
    while filled < bytes.len() {
        let read = || rustix::io::pread(fd, &mut bytes[filled..], offset + filled as u64);
        match rustix::io::retry_on_intr(read)? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => filled += count,
        }
    }
    Ok(())
}

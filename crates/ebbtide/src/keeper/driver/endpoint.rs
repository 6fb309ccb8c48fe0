//! A listening socket at a path, which needs no clean-up after a kill.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use crate::error::Context;
use crate::excerpt::excerpt;
use crate::sys::{access, socket};
use crate::{Error, Result};

const LOCK_TRIES: u32 = 500;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// The path is removed on drop.
pub(super) struct Endpoint {
    pub listener: Arc<OwnedFd>,
    /// Of the socket's file, which it goes on naming whatever is put at the path.
    handle: OwnedFd,
    directory: OwnedFd,
    name: OsString,
    inode: u64,
}

impl Endpoint {
    /// Replaces a dead store's socket. Of several that start at once, exactly one succeeds.
    pub(super) fn bind(path: &Path, users: &[u32]) -> Result<Self> {
        let refuse = |why: &str| format!("cannot serve at {}: {why}", excerpt(path.display()));
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::PermissionDenied => Error::AccessDenied(refuse(&error.to_string())),
            io::ErrorKind::AddrInUse => {
                Error::AccessDenied(refuse("a store is already running there"))
            }
            io::ErrorKind::AlreadyExists => {
                Error::InvalidInput(refuse("something that is not a socket is there"))
            }
            _ => Error::InvalidInput(refuse(&error.to_string())),
        };
        let path = std::path::absolute(path).map_err(failed)?;
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Err(failed(io::ErrorKind::AlreadyExists.into()));
        };
        create_directories(parent).map_err(failed)?;
        Self::bind_in(parent, name.into(), users).map_err(|errno| failed(errno.into()))
    }

    fn bind_in(parent: &Path, name: OsString, users: &[u32]) -> Result<Self, Errno> {
        let directory = fs::open(parent, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        lock(&directory)?;
        match fs::statat(&directory, &name, AtFlags::SYMLINK_NOFOLLOW) {
            Ok(stat) if FileType::from_raw_mode(stat.st_mode) != FileType::Socket => {
                return Err(Errno::EXIST);
            }
            Ok(_)
                if socket::connect_path(&parent.join(&name)).err() != Some(Errno::CONNREFUSED) =>
            {
                return Err(Errno::ADDRINUSE);
            }
            _ => {}
        }
        // Made under a short name and then renamed, so that any length of path works and the
        // socket appears already listening. The next start clears what a kill leaves here.
        let staging = format!(".ebbtide-{}", &blake3::hash(name.as_bytes()).to_hex()[..16]);
        let _ = fs::unlinkat(&directory, &staging, AtFlags::empty());
        let address =
            SocketAddrUnix::new(format!("/proc/self/fd/{}/{staging}", directory.as_raw_fd()))?;
        let listener = socket::listen(&address)?;
        // Whoever can write the directory could swap in a link to any file, to have it opened up.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let handle = fs::openat(&directory, &staging, flags, Mode::empty())?;
        let stat = fs::fstat(&handle)?;
        if FileType::from_raw_mode(stat.st_mode) != FileType::Socket || stat.st_nlink != 1 {
            return Err(Errno::EXIST);
        }
        access::open_to(handle.as_fd(), users)?;
        fs::renameat(&directory, &staging, &directory, &name)
            .inspect_err(|_| _ = fs::unlinkat(&directory, &staging, AtFlags::empty()))?;
        fs::flock(&directory, FlockOperation::Unlock)?;
        Ok(Self { listener: listener.into(), handle, directory, name, inode: stat.st_ino })
    }

    pub(super) fn open_to(&self, users: &[u32]) -> Result<()> {
        access::open_to(self.handle.as_fd(), users).context("change who may open a socket")
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        // We are still listening, so no other start can be replacing the socket just now.
        let stat = fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        if stat.is_ok_and(|stat| stat.st_ino == self.inode) {
            let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
        }
    }
}

/// Whatever the umask, others can pass through a new directory. They cannot open it, and so
/// cannot hold its lock against the next start.
fn create_directories(path: &Path) -> io::Result<()> {
    let mode = Mode::from_raw_mode(0o711);
    let missing: Vec<_> = path.ancestors().take_while(|directory| !directory.exists()).collect();
    for directory in missing.into_iter().rev() {
        match fs::mkdir(directory, mode) {
            Ok(()) => {
                let flags = OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
                fs::fchmod(fs::open(directory, flags, Mode::empty())?, mode)?;
            }
            Err(Errno::EXIST) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

/// Locking the directory itself leaves no lock file behind.
fn lock(directory: &OwnedFd) -> Result<(), Errno> {
    for _ in 0..LOCK_TRIES {
        match fs::flock(directory, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::WOULDBLOCK) => std::thread::sleep(LOCK_PAUSE),
            result => return result,
        }
    }
    Err(Errno::WOULDBLOCK)
}

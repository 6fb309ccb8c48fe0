//! A store at a path, which outlives its jobs.

use std::ffi::OsString;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use rustix::fs::{self, AtFlags, FileType, FlockOperation, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::SocketAddrUnix;

use super::{Lifetime, keep};
use crate::keeper::Config;
use crate::sys::socket;
use crate::{Error, Result};

const LOCK_TRIES: u32 = 500;
const LOCK_PAUSE: Duration = Duration::from_millis(10);

/// A listening socket at a path, which is removed on drop.
pub struct Server {
    config: Config,
    listener: OwnedFd,
    directory: OwnedFd,
    name: OsString,
    inode: u64,
}

impl Server {
    /// Replaces a dead store's socket. Of several that start at once, exactly one succeeds.
    pub fn bind(path: &Path, config: Config) -> Result<Self> {
        config.check()?;
        let refuse = |why: &str| format!("cannot serve at {}: {why}", path.display());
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
        std::fs::create_dir_all(parent).map_err(failed)?;
        Self::bind_in(parent, name.into(), config).map_err(|errno| failed(errno.into()))
    }

    fn bind_in(parent: &Path, name: OsString, config: Config) -> Result<Self, Errno> {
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
        fs::chmodat(&directory, &staging, Mode::RUSR | Mode::WUSR, AtFlags::empty())?;
        let inode = fs::statat(&directory, &staging, AtFlags::SYMLINK_NOFOLLOW)?.st_ino;
        fs::renameat(&directory, &staging, &directory, &name)
            .inspect_err(|_| _ = fs::unlinkat(&directory, &staging, AtFlags::empty()))?;
        fs::flock(&directory, FlockOperation::Unlock)?;
        Ok(Self { config, listener, directory, name, inode })
    }

    /// Keeps the store until `stop` is readable.
    pub fn serve_until(self, stop: BorrowedFd<'_>) -> Result<()> {
        keep(self.listener.as_fd(), self.config, None, Lifetime::Until(stop))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // We are still listening, so no other start can be replacing the socket just now.
        let stat = fs::statat(&self.directory, &self.name, AtFlags::SYMLINK_NOFOLLOW);
        if stat.is_ok_and(|stat| stat.st_ino == self.inode) {
            let _ = fs::unlinkat(&self.directory, &self.name, AtFlags::empty());
        }
    }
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

//! `stat`: a marker and its memory file look like one regular file of `/dev/shm`.

use core::ffi::{c_int, c_uint};

use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;

use super::through::may_be_marker;
use crate::shm::files::{self, Found, Held};
use crate::shm::job::{self, Job};
use crate::shm::region;
use crate::sys::arguments::{At, Fd, Out, Outcome, Str};
use crate::sys::interpose::interpose;

/// Keeps a memory file's inode number apart from those of the real files on its new device.
pub(super) const INODE_MARK: u64 = 1 << 48;

type Stat = Out<libc::stat>;

interpose! {
    [stat stat64] (path: Str, out: Stat) -> c_int, |real| {
        by_path(Fd::CWD, path, 0, out, || real(path, out))
    }
    [lstat lstat64] (path: Str, out: Stat) -> c_int, |real| {
        by_path(Fd::CWD, path, libc::AT_SYMLINK_NOFOLLOW, out, || real(path, out))
    }
    [fstatat fstatat64] (folder: Fd, path: Str, out: Stat, flags: c_int) -> c_int, |real| {
        by_path(folder, path, flags, out, || real(folder, path, out, flags))
    }
    [fstat fstat64] (file: Fd, out: Stat) -> c_int, |real| {
        by_descriptor(file, out, real(file, out))
    }
    [statx] (folder: Fd, path: Str, flags: c_int, mask: c_uint, out: Out<Statx>) -> c_int, |real| {
        by_path(folder, path, flags, (out, mask), || real(folder, path, flags, mask, out))
    }

    // What programs call that were built before glibc 2.33.
    [__xstat __xstat64] (version: c_int, path: Str, out: Stat) -> c_int, |real| {
        by_path(Fd::CWD, path, 0, out, || real(version, path, out))
    }
    [__lxstat __lxstat64] (version: c_int, path: Str, out: Stat) -> c_int, |real| {
        by_path(Fd::CWD, path, libc::AT_SYMLINK_NOFOLLOW, out, || real(version, path, out))
    }
    [__fxstatat __fxstatat64] (version: c_int, folder: Fd, path: Str, out: Stat, flags: c_int) -> c_int, |real| {
        by_path(folder, path, flags, out, || real(version, folder, path, out, flags))
    }
    [__fxstat __fxstat64] (version: c_int, file: Fd, out: Stat) -> c_int, |real| {
        by_descriptor(file, out, real(version, file, out))
    }
}

type Statx = fs::Statx;

/// The two records that describe a file.
pub(super) trait Record: Copy {
    /// The type, the number of names, and the device.
    fn summary(self) -> Option<(u32, u64, u64)>;
    fn describe(self, file: BorrowedFd) -> c_int;
    fn disguise(self, names: u64, device: Option<u64>);
}

impl Record for Stat {
    #[inline]
    #[allow(clippy::useless_conversion, reason = "it is narrower on AArch64")]
    fn summary(self) -> Option<(u32, u64, u64)> {
        self.with(|out| (out.st_mode & libc::S_IFMT, out.st_nlink.into(), out.st_dev))
    }

    fn describe(self, file: BorrowedFd) -> c_int {
        self.fill_from(file)
    }

    #[allow(clippy::useless_conversion, reason = "it is narrower on AArch64")]
    fn disguise(self, names: u64, device: Option<u64>) {
        self.with(|out| {
            out.st_nlink = u32::try_from(names).unwrap_or(u32::MAX).into();
            out.st_dev = device.unwrap_or(out.st_dev);
            out.st_ino |= INODE_MARK;
        });
    }
}

impl Record for (Out<Statx>, c_uint) {
    #[inline]
    fn summary(self) -> Option<(u32, u64, u64)> {
        self.0.with(|out| {
            let device = fs::makedev(out.stx_dev_major, out.stx_dev_minor);
            (u32::from(out.stx_mode) & libc::S_IFMT, out.stx_nlink.into(), device)
        })
    }

    fn describe(self, file: BorrowedFd) -> c_int {
        let mask = fs::StatxFlags::from_bits_retain(self.1);
        match fs::statx(file, c"", fs::AtFlags::EMPTY_PATH, mask) {
            Ok(status) => {
                self.0.with(|out| *out = status).map_or_else(|| c_int::fail(Errno::FAULT), |()| 0)
            }
            Err(error) => c_int::fail(error),
        }
    }

    fn disguise(self, names: u64, device: Option<u64>) {
        self.0.with(|out| {
            out.stx_nlink = names.try_into().unwrap_or(u32::MAX);
            out.stx_ino |= INODE_MARK;
            if let Some(device) = device {
                (out.stx_dev_major, out.stx_dev_minor) = (fs::major(device), fs::minor(device));
            }
        });
    }
}

#[inline]
fn by_descriptor(file: Fd, out: impl Record, outcome: c_int) -> c_int {
    if outcome == 0
        && let Some((libc::S_IFREG, 0, _)) = out.summary()
        && let Some((job, file)) = job::current().zip(file.get())
    {
        disguise_if_ours(job, file, out);
    }
    outcome
}

#[inline(never)]
fn disguise_if_ours(job: &Job, file: BorrowedFd, out: impl Record) {
    if let Some(id) = files::identify(file) {
        let marker = files::fetch(id).and_then(|held| fs::fstat(held.marker));
        out.disguise(marker.map_or(0, |marker| names_of(&marker)), job.device);
    }
}

#[allow(clippy::useless_conversion, reason = "it is narrower on AArch64")]
fn names_of(marker: &fs::Stat) -> u64 {
    marker.st_nlink.into()
}

#[inline]
fn by_path(
    folder: Fd,
    path: Str,
    flags: c_int,
    out: impl Record,
    call: impl Fn() -> c_int,
) -> c_int {
    let outcome = call();
    let Some(job) = job::current() else { return outcome };
    let at = At::new(folder, path);
    let is_suspect = match outcome.error() {
        Some(error) => {
            at.is_some_and(|at| may_be_marker(error, || region::may_hold_plainly(job, at)))
        }
        None => match out.summary() {
            Some((libc::S_IFLNK, _, device)) => Some(device) == job.device,
            Some((kind, names, _)) => kind == libc::S_IFREG && names == 0,
            None => false,
        },
    };
    match at.filter(|at| is_suspect && !at.path().is_empty()) {
        Some(at) => look_again(job, at, flags & libc::AT_SYMLINK_NOFOLLOW == 0, out, &call),
        None if is_suspect => by_descriptor(folder, out, outcome),
        None => outcome,
    }
}

#[inline(never)]
fn look_again(
    job: &Job,
    at: At,
    follow: bool,
    out: impl Record,
    call: &dyn Fn() -> c_int,
) -> c_int {
    match files::find(job, at, follow) {
        Found::Ours(Ok(held)) => describe_held(job, &held, out),
        Found::Ours(Err(error)) => c_int::fail(error),
        Found::Missing => c_int::fail(Errno::NOENT),
        Found::Other => {
            let outcome = call();
            let handle = OFlags::PATH | OFlags::CLOEXEC;
            if outcome == 0
                && let Some((libc::S_IFREG, 0, _)) = out.summary()
                && let Ok(file) = fs::openat(at.folder(), at.path(), handle, Mode::empty())
            {
                disguise_if_ours(job, file.as_fd(), out);
            }
            outcome
        }
    }
}

pub(super) fn describe_held(job: &Job, held: &Held, out: impl Record) -> c_int {
    let outcome = out.describe(held.file.as_fd());
    // It had a name a moment ago.
    let names = fs::fstat(&held.marker).map_or(1, |marker| names_of(&marker).max(1));
    if outcome == 0 {
        out.disguise(names, job.device);
    }
    outcome
}

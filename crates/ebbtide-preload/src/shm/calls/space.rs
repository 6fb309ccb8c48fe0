//! `statfs` and `statvfs`: the room is what the nearest memory limit leaves.

use core::ffi::c_int;

use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{self, Mode, OFlags};

use super::through::following;
use crate::shm::job::{self, Job};
use crate::shm::names::DEV_SHM;
use crate::shm::wire::Request;
use crate::shm::{files, region};
use crate::sys::arguments::{At, Fd, Out, Str};
use crate::sys::interpose::interpose;

interpose! {
    [statfs statfs64] (path: Str, out: Out<libc::statfs64>) -> c_int, |real| {
        by_path(path, out, |path| real(path, out))
    }
    [statvfs statvfs64] (path: Str, out: Out<libc::statvfs64>) -> c_int, |real| {
        by_path(path, out, |path| real(path, out))
    }
    [fstatfs fstatfs64] (file: Fd, out: Out<libc::statfs64>) -> c_int, |real| {
        by_descriptor(file, out, real(file, out))
    }
    [fstatvfs fstatvfs64] (file: Fd, out: Out<libc::statvfs64>) -> c_int, |real| {
        by_descriptor(file, out, real(file, out))
    }
}

trait Space {
    /// As that of memory files is.
    fn is_unlimited(&self) -> bool;
    fn set(&mut self, capacity_bytes: u64, free_bytes: u64);
}

macro_rules! spaces {
    ($($record:ty),*) => {$(
        impl Space for $record {
            fn is_unlimited(&self) -> bool {
                self.f_blocks == 0
            }

            fn set(&mut self, capacity_bytes: u64, free_bytes: u64) {
                let block_bytes = u64::try_from(i128::from(self.f_bsize)).unwrap_or(1).max(1);
                self.f_blocks = capacity_bytes / block_bytes;
                self.f_bfree = free_bytes / block_bytes;
                self.f_bavail = self.f_bfree;
            }
        }
    )*};
}
spaces!(libc::statfs64, libc::statvfs64);

fn by_path(path: Str, out: Out<impl Space>, call: impl Fn(Str) -> c_int) -> c_int {
    let Some((job, at)) = job::current().zip(At::new(Fd::CWD, path)) else { return call(path) };
    let is_top = || {
        at.path()
            .to_bytes()
            .strip_prefix(DEV_SHM.as_bytes())
            .is_some_and(|rest| matches!(rest, b"" | b"/"))
    };
    if job.device.is_none() && is_top() {
        // No file can be made there. Python's shared values go elsewhere if it says that it is
        // full, but fail if it is missing.
        let outcome = call(c"/".into());
        out.with(|out| out.set(0, 0));
        return outcome;
    }
    let outcome = following(Fd::CWD, path, call);
    if outcome == 0
        && (region::may_hold(job, at) || out.with(|out| out.is_unlimited()) == Some(true))
        && let Ok(file) = fs::open(at.path(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
            .or_else(|error| match files::find(job, at, true) {
                files::Found::Ours(held) => held.map(|held| held.file),
                _ => Err(error),
            })
    {
        widen(job, file.as_fd(), out);
    }
    outcome
}

fn by_descriptor(file: Fd, out: Out<impl Space>, outcome: c_int) -> c_int {
    if outcome == 0
        && let Some((job, file)) = job::current().zip(file.get())
        && (region::may_have_folder_open() || out.with(|out| out.is_unlimited()) == Some(true))
    {
        widen(job, file, out);
    }
    outcome
}

fn widen(job: &Job, file: BorrowedFd, out: Out<impl Space>) {
    let is_inside = fs::fstat(file).is_ok_and(|status| {
        Some(status.st_dev) == job.device || status.st_nlink == 0 && files::identify(file).is_some()
    });
    if is_inside && let Ok(reply) = job.ask(Request::Room, &[]) {
        out.with(|out| out.set(reply.figures[0], reply.figures[1]));
    }
}

//! Whether a path can be in `/dev/shm`, judged with no system call.
//!
//! A wrong yes costs a system call. A wrong no makes a new file an ordinary one.

use core::sync::atomic::{AtomicBool, AtomicU8, Ordering::Relaxed};

use rustix::fd::AsRawFd;

use super::job::{self, Job};
use crate::sys::arguments::{At, Fd, Str};

const UNKNOWN: u8 = 0;
const OUTSIDE: u8 = 1;
/// For good, because a child of `vfork` shares this memory but not the working folder.
const HAS_BEEN_INSIDE: u8 = 2;

static WORKING_FOLDER: AtomicU8 = AtomicU8::new(UNKNOWN);
static MAY_HAVE_FOLDER_OPEN: AtomicBool = AtomicBool::new(false);

#[inline]
pub(super) fn may_hold(job: &Job, at: At) -> bool {
    if job.device.is_none() {
        return false;
    }
    at.path_contains(c"shm")
        || !at.is_absolute()
            && match at.folder().as_raw_fd() {
                libc::AT_FDCWD => may_hold_working_folder(job),
                _ => may_have_folder_open(),
            }
}

/// `None` unless there is a job, and it [`may_hold`] the path.
#[inline]
pub(super) fn inside<'a>(folder: Fd<'a>, path: Str<'a>) -> Option<(&'static Job, At<'a>)> {
    job::current().zip(At::new(folder, path)).filter(|(job, at)| may_hold(job, *at))
}

/// As [`may_hold`], but for the commonest calls: of absolute paths, it reads only those that start
/// as the usual ways to `/dev/shm` do. A marker that it misses is still followed by the kernel.
#[inline(always)]
pub(super) fn may_hold_plainly(job: &Job, at: At) -> bool {
    let head = at.path_head();
    (head[0] != b'/' || matches!(&head, b"/dev" | b"/run" | b"/var")) && may_hold(job, at)
}

/// If so, [`may_hold_plainly`] is false.
#[inline(always)]
pub(super) fn is_plainly_outside(path: Str) -> bool {
    path.top_initials().is_some_and(|initials| !matches!(&initials, b"de" | b"ru" | b"va"))
}

fn may_hold_working_folder(job: &Job) -> bool {
    if WORKING_FOLDER.load(Relaxed) == UNKNOWN {
        let is_inside = rustix::fs::stat(c".").is_ok_and(|here| Some(here.st_dev) == job.device);
        WORKING_FOLDER.fetch_max(if is_inside { HAS_BEEN_INSIDE } else { OUTSIDE }, Relaxed);
    }
    WORKING_FOLDER.load(Relaxed) == HAS_BEEN_INSIDE
}

pub(super) fn may_have_folder_open() -> bool {
    MAY_HAVE_FOLDER_OPEN.load(Relaxed)
}

/// For a path that [`may_hold`] accepts.
pub(super) fn note_opening() {
    MAY_HAVE_FOLDER_OPEN.store(true, Relaxed);
}

pub(super) fn note_new_working_folder() {
    let _ = WORKING_FOLDER.compare_exchange(OUTSIDE, UNKNOWN, Relaxed, Relaxed);
}

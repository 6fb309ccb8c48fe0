//! Calls that would show that a name is a link, or trip over it.

use core::ffi::c_int;

use rustix::fd::AsFd;
use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::through::{looking_first, may_be_marker};
use crate::shm::files::{self, Found, Held};
use crate::shm::job::{self, Job};
use crate::shm::region;
use crate::sys::arguments::{At, Fd, Opaque, Outcome, Str};
use crate::sys::interpose::interpose;
use crate::sys::text::PathText;

interpose! {
    [readlink] (path: Str, out: Opaque, bytes: usize) -> isize, |real| {
        looking_first((Fd::CWD, path), false, no_link, || real(path, out, bytes))
    }
    [__readlink_chk] (path: Str, out: Opaque, bytes: usize, room: usize) -> isize, |real| {
        looking_first((Fd::CWD, path), false, no_link, || real(path, out, bytes, room))
    }
    [readlinkat] (folder: Fd, path: Str, out: Opaque, bytes: usize) -> isize, |real| {
        looking_first((folder, path), false, no_link, || real(folder, path, out, bytes))
    }
    [__readlinkat_chk] (folder: Fd, path: Str, out: Opaque, bytes: usize, room: usize) -> isize, |real| {
        looking_first((folder, path), false, no_link, || real(folder, path, out, bytes, room))
    }

    [realpath] (path: Str, out: Opaque) -> Opaque, |real| {
        canonical(path, out, || real(path, out))
    }
    [__realpath_chk] (path: Str, out: Opaque, room: usize) -> Opaque, |real| {
        canonical(path, out, || real(path, out, room))
    }
    [canonicalize_file_name] (path: Str) -> Opaque, |real| {
        canonical(path, Opaque::FAILURE, || real(path))
    }

    // Without following, a hard link to the marker is just right.
    [linkat] (folder: Fd, path: Str, new_folder: Fd, new_path: Str, flags: c_int) -> c_int, |real| {
        let outcome = real(folder, path, new_folder, new_path, flags);
        if let Some(error) = outcome.error()
            && let Some((job, (from, to))) = job::current().zip(At::new(folder, path).zip(At::new(new_folder, new_path)))
            && flags & (libc::AT_SYMLINK_FOLLOW | libc::AT_EMPTY_PATH) != 0
            && (error == Errno::XDEV || may_be_marker(error, || region::may_hold(job, from)))
            && let Some(linked) = link(job, from, to)
        {
            return linked.map_or_else(Outcome::fail, |()| 0);
        }
        outcome
    }
}

fn no_link(_: &Held, _: Str) -> isize {
    isize::fail(Errno::INVAL)
}

#[inline]
fn canonical(path: Str, out: Opaque, call: impl Fn() -> Opaque) -> Opaque {
    let at = job::current().zip(At::new(Fd::CWD, path));
    let is_near = |(job, at): &(&Job, At)| region::may_hold(job, *at);
    // musl's would succeed, with the memory file's label.
    let ours = at.filter(is_near).and_then(|(job, at)| path_of_marker(job, at, out));
    ours.unwrap_or_else(call)
}

#[inline(never)]
fn path_of_marker(job: &Job, at: At, out: Opaque) -> Option<Opaque> {
    let mut path = PathText::of(&[at.path().to_bytes()]).ok()?;
    let Found::Ours(Ok(_)) = files::resolve(job, CWD, &mut path, true) else { return None };
    let handle = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let marker = fs::open(path.c_str(), handle, Mode::empty()).ok()?;
    let mut whole = [0; 4096];
    let len = fs::readlinkat_raw(CWD, files::path_to(&marker).c_str(), &mut whole).ok()?;
    Some(out.holding(&PathText::of(&[&whole[..len]]).ok()?))
}

/// Gives another name to the file that `from` leads to, or its first to one from `O_TMPFILE`.
#[inline(never)]
fn link(job: &Job, from: At, to: At) -> Option<Result<()>> {
    let held = match files::find(job, from, true) {
        Found::Ours(held) => held,
        Found::Missing | Found::Other => {
            let own = files::path_to(from.folder());
            let path = if from.path().is_empty() { own.c_str() } else { from.path() };
            let handle = OFlags::PATH | OFlags::CLOEXEC;
            let file = fs::openat(from.folder(), path, handle, Mode::empty()).ok()?;
            let id = files::identify(file.as_fd())?;
            match files::fetch(id) {
                Err(Errno::NOENT) if id.job == job.id => {
                    return Some(files::publish(job, id, file.as_fd(), to.folder(), to.path()));
                }
                held => held,
            }
        }
    };
    Some(held.and_then(|held| {
        let marker = files::path_to(&held.marker);
        fs::linkat(CWD, marker.c_str(), to.folder(), to.path(), AtFlags::SYMLINK_FOLLOW)
    }))
}

//! `shm_open` and `sem_open`. Where `/dev/shm` takes no names, theirs go to a stand-in folder.
//!
//! Otherwise semaphores are left alone: each takes one page of the real `/dev/shm`.

use core::ffi::{c_int, c_uint};

use rustix::fd::AsFd;
use rustix::fs::{self, CWD, Mode, OFlags, RenameFlags};
use rustix::io::{Errno, Result};

use super::open::{open, open_inside};
use crate::shm::files;
use crate::shm::job::{self, Job};
use crate::shm::names::{DEV_SHM, DRAFT_PREFIX};
use crate::sys::arguments::{At, Fd, Str};
use crate::sys::interpose::interpose;
use crate::sys::semaphore::Semaphore;
use crate::sys::text::{PathText, Text};

interpose! {
    [shm_open] (name: Str, flags: c_int, mode: c_uint) -> c_int, |real| {
        let otherwise = || real(name, flags, mode);
        let Some((job, path)) = path_of(b"", name) else { return otherwise() };
        let Some(at) = At::new(Fd::CWD, path.c_str().into()) else { return otherwise() };
        let flags = flags | libc::O_NOFOLLOW | libc::O_CLOEXEC;
        open_inside(job, at, flags, mode, &|path, flags| open(path, flags, 0), &otherwise)
    }
    [shm_unlink] (name: Str) -> c_int, |real| {
        stand_in_for(b"", name).map_or_else(|| real(name), |(_, path)| remove(&path))
    }
    [sem_open] (name: Str, flags: c_int, mode: c_uint, value: c_uint) -> Semaphore, |real| {
        let Some((job, path)) = stand_in_for(b"sem.", name) else {
            return real(name, flags, mode, value);
        };
        open_semaphore(job, &path, flags, mode, value).unwrap_or_else(Outcome::fail)
    }
    [sem_unlink] (name: Str) -> c_int, |real| {
        stand_in_for(b"sem.", name).map_or_else(|| real(name), |(_, path)| remove(&path))
    }
    [sem_close] (semaphore: Semaphore) -> c_int, |real| {
        let has_stand_in = job::current().is_some_and(|job| job.device.is_none());
        if has_stand_in && semaphore.close_if_ours() { 0 } else { real(semaphore) }
    }
}

/// `None` for a name that the C library will refuse, or that a read-only `/dev/shm` already has.
#[inline(never)]
fn path_of(prefix: &[u8], name: Str) -> Option<(&'static Job, PathText)> {
    let (job, name) = (job::current()?, name.get()?.to_bytes());
    let name = &name[name.iter().position(|byte| *byte != b'/')?..];
    let real = Text::<300>::of(&[DEV_SHM.as_bytes(), b"/", prefix, name]).ok()?;
    if name.contains(&b'/') || job.device.is_none() && fs::stat(real.c_str()).is_ok() {
        return None;
    }
    Some((job, job.path_of(&[prefix, name]).ok()?))
}

fn stand_in_for(prefix: &[u8], name: Str) -> Option<(&'static Job, PathText)> {
    job::current().filter(|job| job.device.is_none()).and_then(|_| path_of(prefix, name))
}

fn remove(path: &PathText) -> c_int {
    let as_posix_has_it = |error| if error == Errno::PERM { Errno::ACCESS } else { error };
    let removed = fs::unlink(path.c_str()).map_err(as_posix_has_it);
    removed.map_or_else(crate::sys::arguments::Outcome::fail, |()| 0)
}

fn open_semaphore(
    job: &Job,
    path: &PathText,
    flags: c_int,
    mode: c_uint,
    value: c_uint,
) -> Result<Semaphore> {
    let access = OFlags::RDWR | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let creates = flags & libc::O_CREAT != 0;
    let is_exclusive = creates && flags & libc::O_EXCL != 0;
    loop {
        match fs::open(path.c_str(), access, Mode::empty()) {
            Err(Errno::NOENT) if creates => {}
            Ok(_) | Err(Errno::ACCESS) if is_exclusive => return Err(Errno::EXIST),
            file => return Semaphore::map(file?.as_fd()),
        }
        let mut draft = job.path_of(&[DRAFT_PREFIX.as_bytes()])?;
        draft.append(format_args!("{:x}", u128::from_ne_bytes(files::random()?)))?;
        let new = access | OFlags::CREATE | OFlags::EXCL;
        let file = fs::open(draft.c_str(), new, Mode::from_raw_mode(mode))?;
        let named = Semaphore::create(file.as_fd(), value).and_then(|semaphore| {
            fs::renameat_with(CWD, draft.c_str(), CWD, path.c_str(), RenameFlags::NOREPLACE)
                .inspect_err(|_| _ = semaphore.close_if_ours())
                .map(|()| semaphore)
        });
        match named.inspect_err(|_| _ = fs::unlink(draft.c_str())) {
            Err(Errno::EXIST) => {}
            outcome => return outcome,
        }
    }
}

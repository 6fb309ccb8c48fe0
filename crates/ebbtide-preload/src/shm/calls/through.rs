//! Making a call on the file behind a marker.

use rustix::io::Errno;

use crate::shm::files::{self, Found, Held};
use crate::shm::job;
use crate::shm::region;
use crate::sys::arguments::{At, Fd, Outcome, Str};

/// Whether a call that failed so may have met a marker that it could not follow.
#[inline]
pub(super) fn may_be_marker(error: Errno, is_near: impl FnOnce() -> bool) -> bool {
    matches!(error, Errno::LOOP | Errno::ACCESS) || error == Errno::NOENT && is_near()
}

/// For a call that follows links. It is made again, with a path to the file, if it could not.
#[inline]
pub(super) fn following<R: Outcome>(folder: Fd, path: Str, call: impl Fn(Str) -> R) -> R {
    let outcome = call(path);
    if let Some(error) = outcome.error()
        && let Some((job, at)) = job::current().zip(At::new(folder, path))
        && may_be_marker(error, || region::may_hold_plainly(job, at))
    {
        let on_file = |held: &Held| call(files::path_to(&held.file).c_str().into());
        return on_found(files::find(job, at, true), &on_file, &|| call(path));
    }
    outcome
}

/// For a call that would act on the marker itself, and so needs a look beforehand.
#[inline]
pub(super) fn looking_first<R: Outcome>(
    (folder, path): (Fd, Str),
    follow: bool,
    on_file: impl Fn(&Held, Str) -> R,
    otherwise: impl Fn() -> R,
) -> R {
    match region::inside(folder, path) {
        Some((job, at)) => {
            let on_file = |held: &Held| on_file(held, files::path_to(&held.file).c_str().into());
            on_found(files::find(job, at, follow), &on_file, &otherwise)
        }
        None => otherwise(),
    }
}

/// For a call whose flags say whether it follows links.
#[inline]
pub(super) fn by_flags<R: Outcome>(
    folder: Fd,
    path: Str,
    flags: i32,
    call: impl Fn(Str, i32) -> R,
) -> R {
    if flags & libc::AT_SYMLINK_NOFOLLOW == 0 {
        return following(folder, path, |path| call(path, flags));
    }
    let on_file = |_: &Held, file: Str| call(file, flags & !libc::AT_SYMLINK_NOFOLLOW);
    looking_first((folder, path), false, on_file, || call(path, flags))
}

#[inline(never)]
fn on_found<R: Outcome>(
    found: Found,
    on_file: &dyn Fn(&Held) -> R,
    otherwise: &dyn Fn() -> R,
) -> R {
    match found {
        Found::Ours(held) => held.map_or_else(R::fail, |held| on_file(&held)),
        Found::Missing | Found::Other => otherwise(),
    }
}

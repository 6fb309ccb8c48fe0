//! A file's mode, owner, times and extended attributes.

use core::ffi::{c_int, c_uint};

use rustix::fs::{self, AtFlags, Uid};

use super::through::{by_flags, following, looking_first};
use crate::shm::files::{self, Held};
use crate::shm::job;
use crate::sys::arguments::{Fd, Opaque, Str};
use crate::sys::interpose::interpose;

interpose! {
    [access] (path: Str, wanted: c_int) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, wanted))
    }
    [euidaccess eaccess] (path: Str, wanted: c_int) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, wanted))
    }
    [faccessat] (folder: Fd, path: Str, wanted: c_int, flags: c_int) -> c_int, |real| {
        by_flags(folder, path, flags, |path, flags| real(folder, path, wanted, flags))
    }

    [chmod] (path: Str, mode: c_uint) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, mode))
    }
    [lchmod] (path: Str, mode: c_uint) -> c_int, |real| {
        looking_first((Fd::CWD, path), false, |_, file| chmod(file, mode), || real(path, mode))
    }
    [fchmodat] (folder: Fd, path: Str, mode: c_uint, flags: c_int) -> c_int, |real| {
        by_flags(folder, path, flags, |path, flags| real(folder, path, mode, flags))
    }

    [chown] (path: Str, user: c_uint, group: c_uint) -> c_int, |real| {
        let on_file = |held: &Held, file: Str| with_marker(held, user, real(file, user, group));
        looking_first((Fd::CWD, path), true, on_file, || real(path, user, group))
    }
    [lchown] (path: Str, user: c_uint, group: c_uint) -> c_int, |real| {
        let on_file = |held: &Held, file: Str| with_marker(held, user, chown(file, user, group));
        looking_first((Fd::CWD, path), false, on_file, || real(path, user, group))
    }
    [fchownat] (folder: Fd, path: Str, user: c_uint, group: c_uint, flags: c_int) -> c_int, |real| {
        let on_file = |held: &Held, file: Str| with_marker(held, user, real(folder, file, user, group, 0));
        let follow = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        looking_first((folder, path), follow, on_file, || real(folder, path, user, group, flags))
    }
    [fchown] (file: Fd, user: c_uint, group: c_uint) -> c_int, |real| {
        let is_nameless = |file: &_| fs::fstat(file).is_ok_and(|status| status.st_nlink == 0);
        let id = job::current().and(file.get()).filter(is_nameless).and_then(files::identify);
        match id.map(files::fetch) {
            Some(Ok(held)) => with_marker(&held, user, real(file, user, group)),
            _ => real(file, user, group),
        }
    }

    [utime] (path: Str, times: Opaque) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, times))
    }
    [utimes] (path: Str, times: Opaque) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, times))
    }
    [lutimes] (path: Str, times: Opaque) -> c_int, |real| {
        looking_first((Fd::CWD, path), false, |_, file| utimes(file, times), || real(path, times))
    }
    [utimensat] (folder: Fd, path: Str, times: Opaque, flags: c_int) -> c_int, |real| {
        by_flags(folder, path, flags, |path, flags| real(folder, path, times, flags))
    }

    [getxattr] (path: Str, name: Str, value: Opaque, bytes: usize) -> isize, |real| {
        following(Fd::CWD, path, |path| real(path, name, value, bytes))
    }
    [lgetxattr] (path: Str, name: Str, value: Opaque, bytes: usize) -> isize, |real| {
        let on_file = |_: &Held, file: Str| getxattr(file, name, value, bytes);
        looking_first((Fd::CWD, path), false, on_file, || real(path, name, value, bytes))
    }
    [setxattr] (path: Str, name: Str, value: Opaque, bytes: usize, flags: c_int) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, name, value, bytes, flags))
    }
    [lsetxattr] (path: Str, name: Str, value: Opaque, bytes: usize, flags: c_int) -> c_int, |real| {
        let on_file = |_: &Held, file: Str| setxattr(file, name, value, bytes, flags);
        looking_first((Fd::CWD, path), false, on_file, || real(path, name, value, bytes, flags))
    }
    [listxattr] (path: Str, list: Opaque, bytes: usize) -> isize, |real| {
        following(Fd::CWD, path, |path| real(path, list, bytes))
    }
    [llistxattr] (path: Str, list: Opaque, bytes: usize) -> isize, |real| {
        let on_file = |_: &Held, file: Str| listxattr(file, list, bytes);
        looking_first((Fd::CWD, path), false, on_file, || real(path, list, bytes))
    }
    [removexattr] (path: Str, name: Str) -> c_int, |real| {
        following(Fd::CWD, path, |path| real(path, name))
    }
    [lremovexattr] (path: Str, name: Str) -> c_int, |real| {
        looking_first((Fd::CWD, path), false, |_, file| removexattr(file, name), || real(path, name))
    }
}

/// In a sticky folder, it is the marker's owner who may remove the name.
fn with_marker(held: &Held, user: c_uint, outcome: c_int) -> c_int {
    if outcome == 0 && user != c_uint::MAX {
        let _ =
            fs::chownat(&held.marker, c"", Some(Uid::from_raw(user)), None, AtFlags::EMPTY_PATH);
    }
    outcome
}

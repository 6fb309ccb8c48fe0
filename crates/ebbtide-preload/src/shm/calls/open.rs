//! Opening and making files.

use core::ffi::{c_int, c_uint};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::through::may_be_marker;
use crate::shm::job::{self, Job};
use crate::shm::region::inside;
use crate::shm::{files, region, room};
use crate::sys::arguments::{At, Fd, Opaque, Outcome, Str, Stream, Template};
use crate::sys::interpose::interpose;
use crate::sys::text::{PathText, Text};

const CREAT_FLAGS: c_int = libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC;
const NEEDS_A_CLOSE_LOOK: c_int = libc::O_CREAT | libc::O_DIRECTORY | libc::O_PATH;

interpose! {
    [open open64 __open __open64] (path: Str, flags: c_int, mode: c_uint) -> c_int, |real| {
        opening(Fd::CWD, path, flags, mode, move |path, flags| real(path, flags, mode))
    }
    [openat openat64] (folder: Fd, path: Str, flags: c_int, mode: c_uint) -> c_int, |real| {
        opening(folder, path, flags, mode, move |path, flags| real(folder, path, flags, mode))
    }
    [__open_2 __open64_2] (path: Str, flags: c_int) -> c_int, |real| {
        opening(Fd::CWD, path, flags, 0, move |path, flags| real(path, flags))
    }
    [__openat_2 __openat64_2] (folder: Fd, path: Str, flags: c_int) -> c_int, |real| {
        opening(folder, path, flags, 0, move |path, flags| real(folder, path, flags))
    }
    [creat creat64] (path: Str, mode: c_uint) -> c_int, |real| {
        opening(Fd::CWD, path, CREAT_FLAGS, mode, move |path, _| real(path, mode))
    }
    [fopen fopen64] (path: Str, how: Str) -> Stream, |real| {
        streaming(path, how, |path, how| real(path, how))
    }
    [freopen freopen64] (path: Str, how: Str, stream: Stream) -> Stream, |real| {
        // A failure closes the stream, so there is only one try.
        let flags = stream_flags(how).unwrap_or(0);
        let call = |path: Str, flags| real(path, stream_how(how, flags).c_str().into(), stream);
        match inside(Fd::CWD, path).filter(|_| how.get().is_some()) {
            Some((job, at)) => open_inside(job, at, flags, 0o666, &call, &|| real(path, how, stream)),
            None => real(path, how, stream),
        }
    }
    [opendir] (path: Str) -> Opaque, |real| {
        if inside(Fd::CWD, path).is_some() {
            region::note_opening();
        }
        super::through::following(Fd::CWD, path, |path| real(path))
    }
    [mkstemp mkstemp64] (template: Template) -> c_int, |real| {
        temporary(template, 0, 0).unwrap_or_else(|| real(template))
    }
    [mkostemp mkostemp64] (template: Template, flags: c_int) -> c_int, |real| {
        temporary(template, 0, flags).unwrap_or_else(|| real(template, flags))
    }
    [mkstemps mkstemps64] (template: Template, suffix: c_int) -> c_int, |real| {
        temporary(template, suffix, 0).unwrap_or_else(|| real(template, suffix))
    }
    [mkostemps mkostemps64] (template: Template, suffix: c_int, flags: c_int) -> c_int, |real| {
        temporary(template, suffix, flags).unwrap_or_else(|| real(template, suffix, flags))
    }
}

#[inline(always)]
fn opening<R: Outcome>(
    folder: Fd,
    path: Str,
    flags: c_int,
    mode: c_uint,
    call: impl Fn(Str, c_int) -> R + Copy,
) -> R {
    // Most calls end here, so this part keeps to a few instructions.
    if flags & NEEDS_A_CLOSE_LOOK == 0 && region::is_plainly_outside(path) {
        let outcome = call(path, flags);
        if !outcome.error().is_some_and(|error| may_be_marker(error, || false)) {
            return outcome;
        }
    }
    opening_nearby(folder, path, flags, mode, call)
}

#[inline(never)]
fn opening_nearby<R: Outcome>(
    folder: Fd,
    path: Str,
    flags: c_int,
    mode: c_uint,
    call: impl Fn(Str, c_int) -> R,
) -> R {
    let Some((job, at)) = job::current().zip(At::new(folder, path)) else {
        return call(path, flags);
    };
    let has = |all: c_int| flags & all == all;
    let is_near = match flags & NEEDS_A_CLOSE_LOOK {
        0 => region::may_hold_plainly(job, at),
        _ => region::may_hold(job, at),
    };
    let creates = has(libc::O_CREAT) || has(libc::O_TMPFILE);
    if is_near && !creates {
        region::note_opening();
    }
    if !(is_near && (creates || has(libc::O_PATH | libc::O_NOFOLLOW))) {
        let outcome = call(path, flags);
        if !outcome.error().is_some_and(|error| may_be_marker(error, || is_near)) {
            return outcome;
        }
    }
    open_inside(job, at, flags, mode, &call, &|| call(path, flags))
}

#[inline(never)]
pub(super) fn open_inside<R: Outcome>(
    job: &Job,
    at: At,
    flags: c_int,
    mode: c_uint,
    reopen: &dyn Fn(Str, c_int) -> R,
    otherwise: &dyn Fn() -> R,
) -> R {
    let wanted = OFlags::from_bits_retain(flags.cast_unsigned());
    let reached = match files::reach(job, at, wanted, Mode::from_raw_mode(mode)) {
        Some(Ok(reached)) => reached,
        Some(Err(error)) => return R::fail(error),
        None => return otherwise(),
    };
    if reached.is_new {
        room::look_at_next_growth();
    }
    let of_new_file = if reached.is_new { libc::O_TRUNC | libc::O_TMPFILE } else { 0 };
    let done = libc::O_CREAT | libc::O_EXCL | libc::O_NOFOLLOW | of_new_file;
    let path = files::path_to(&reached.file);
    let outcome = reopen(path.c_str().into(), flags & !done);
    if let Some(mode) = reached.mode_to_set {
        let _ = rustix::fs::chmod(path.c_str(), mode);
    }
    outcome
}

#[inline]
fn streaming(path: Str, how: Str, call: impl Fn(Str, Str) -> Stream + Copy) -> Stream {
    let Some(wanted) = stream_flags(how) else { return call(path, how) };
    opening(Fd::CWD, path, wanted, 0o666, |path, flags| match flags == wanted {
        true => call(path, how),
        false => call(path, stream_how(how, flags).c_str().into()),
    })
}

/// Those that matter for finding the file. `None` for what the C library will refuse.
fn stream_flags(how: Str) -> Option<c_int> {
    let letters = how.get()?.to_bytes().split(|byte| *byte == b',').next()?;
    match letters.first()? {
        b'r' => Some(0),
        b'w' | b'a' if letters.contains(&b'x') => Some(libc::O_CREAT | libc::O_EXCL),
        b'w' | b'a' => Some(libc::O_CREAT),
        _ => None,
    }
}

/// `how`, without its `x` unless `flags` are exclusive.
fn stream_how(how: Str, flags: c_int) -> Text<128> {
    let how = how.get().unwrap_or_default().to_bytes();
    let exclusive = how.iter().take_while(|byte| **byte != b',').position(|byte| *byte == b'x');
    match exclusive.filter(|_| flags & libc::O_EXCL == 0) {
        Some(index) => Text::of(&[&how[..index], &how[index + 1..]]),
        None => Text::of(&[how]),
    }
    .unwrap_or_default()
}

/// The C library makes these with calls of its own, which nothing can stand in front of.
#[inline(never)]
fn temporary(template: Template, suffix_bytes: c_int, flags: c_int) -> Option<c_int> {
    const LETTERS: &[u8] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let whole = inside(Fd::CWD, template.text())?.1.path().to_bytes();
    let (head, suffix) =
        whole.split_at_checked(whole.len().checked_sub(suffix_bytes.try_into().ok()?)?)?;
    let prefix = head.strip_suffix(b"XXXXXX")?;
    let flags = flags & !libc::O_ACCMODE | libc::O_RDWR | libc::O_CREAT | libc::O_EXCL;
    for _ in 0..100 {
        let unique =
            files::random::<6>().ok()?.map(|byte| LETTERS[usize::from(byte) % LETTERS.len()]);
        let path = PathText::of(&[prefix, &unique, suffix]).ok()?;
        let descriptor = open(path.c_str().into(), flags, 0o600);
        if descriptor.error() != Some(Errno::EXIST) {
            template.overwrite(path.bytes());
            return Some(descriptor);
        }
    }
    None
}

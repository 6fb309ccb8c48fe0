//! Calls that make a file larger, and get `ENOSPC` if the memory is not there.

use core::ffi::{c_int, c_uint};

use rustix::fd::AsFd;
use rustix::io::Errno;

use super::through::looking_first;
use crate::shm::files::{self, Held};
use crate::shm::job;
use crate::shm::room::{self, Grant, Growth};
use crate::sys::arguments::{Buffers, Fd, Opaque, Outcome, Str, Stream};
use crate::sys::interpose::interpose;

/// Copying asks for far more than the source has, so it is admitted in steps of this.
const COPY_STEP_BYTES: usize = 8 << 20;
/// Smaller writes to a stream are too quick to be counted.
const COUNTED_FROM_BYTES: usize = 1024;

interpose! {
    [ftruncate ftruncate64] (file: Fd, length: i64) -> c_int, |real| {
        growing(file, Growth::to_length(unsigned(length)), || real(file, length))
    }
    [truncate truncate64] (path: Str, length: i64) -> c_int, |real| {
        let growth = Growth::to_length(unsigned(length));
        let on_file = |held: &Held, file: Str| growing(held.file.as_fd().into(), growth, || real(file, length));
        looking_first((Fd::CWD, path), true, on_file, || real(path, length))
    }
    [fallocate fallocate64] (file: Fd, mode: c_int, offset: i64, bytes: i64) -> c_int, |real| {
        let backed = if mode & !libc::FALLOC_FL_KEEP_SIZE == 0 { unsigned(bytes) } else { 0 };
        growing(file, Growth::at(offset, backed), || real(file, mode, offset, bytes))
    }
    [posix_fallocate posix_fallocate64] (file: Fd, offset: i64, bytes: i64) -> c_int, |real| {
        match file.get().map(|file| room::admit(file, Growth::at(offset, unsigned(bytes)))) {
            Some(Err(error)) => error.raw_os_error(),
            _grant => real(file, offset, bytes),
        }
    }

    [write] (file: Fd, data: Opaque, bytes: usize) -> isize, |real| {
        growing(file, Growth::by(bytes as u64), || real(file, data, bytes))
    }
    [pwrite pwrite64] (file: Fd, data: Opaque, bytes: usize, offset: i64) -> isize, |real| {
        growing(file, Growth::at(offset, bytes as u64), || real(file, data, bytes, offset))
    }
    [writev] (file: Fd, data: Buffers, count: c_int) -> isize, |real| {
        growing(file, Growth::by(data.total_bytes(count)), || real(file, data, count))
    }
    [pwritev pwritev64] (file: Fd, data: Buffers, count: c_int, offset: i64) -> isize, |real| {
        growing(file, Growth::at(offset, data.total_bytes(count)), || real(file, data, count, offset))
    }
    [pwritev2 pwritev64v2] (file: Fd, data: Buffers, count: c_int, offset: i64, flags: c_int) -> isize, |real| {
        growing(file, Growth::at(offset, data.total_bytes(count)), || real(file, data, count, offset, flags))
    }
    [fwrite fwrite_unlocked] (data: Opaque, size: usize, count: usize, stream: Stream) -> usize, |real| {
        match size.wrapping_mul(count) {
            ..COUNTED_FROM_BYTES => real(data, size, count, stream),
            bytes => streaming(stream, bytes, &|| real(data, size, count, stream)),
        }
    }

    [sendfile sendfile64] (file: Fd, source: Fd, offset: Opaque, bytes: usize) -> isize, |real| {
        copying(file, bytes, &|bytes| real(file, source, offset, bytes))
    }
    [copy_file_range] (source: Fd, from: Opaque, file: Fd, to: Opaque, bytes: usize, flags: c_uint) -> isize, |real| {
        copying(file, bytes, &|bytes| real(source, from, file, to, bytes, flags))
    }
    [splice] (source: Fd, from: Opaque, file: Fd, to: Opaque, bytes: usize, flags: c_uint) -> isize, |real| {
        // One end is a pipe, which bounds what a call can move.
        let growth = Growth::by(bytes.min(1 << 20) as u64);
        growing(file, growth, || real(source, from, file, to, bytes, flags))
    }
}

/// A negative figure is the kernel's to refuse.
fn unsigned(figure: i64) -> u64 {
    figure.try_into().unwrap_or(0)
}

/// The usual way ends in a jump to the real function: a return just after a system call is slow.
#[inline(always)]
fn growing<R: Outcome>(file: Fd, growth: Growth, call: impl Fn() -> R) -> R {
    match file.get() {
        Some(file) if !room::is_within_credit(file, growth) => match room::admit(file, growth) {
            Ok(grant) => (call(), release(grant)).0,
            Err(error) => R::fail(error),
        },
        _ => call(),
    }
}

/// Takes it by value, so that the caller needs no room on its stack.
#[inline(never)]
fn release(_: Grant) {}

#[inline(never)]
fn streaming(stream: Stream, bytes: usize, call: &dyn Fn() -> usize) -> usize {
    let file = stream.descriptor().get();
    match file.map(|file| room::admit(file, Growth::by(bytes as u64))) {
        Some(Err(error)) => {
            stream.mark_failed();
            usize::fail(error)
        }
        _grant => call(),
    }
}

fn copying(file: Fd, bytes: usize, call: &dyn Fn(usize) -> isize) -> isize {
    let step = |bytes: usize| growing(file, Growth::by(bytes as u64), || call(bytes));
    if bytes <= COPY_STEP_BYTES {
        return step(bytes);
    }
    let is_nameless = |file: &_| rustix::fs::fstat(file).is_ok_and(|status| status.st_nlink == 0);
    if job::current().and(file.get()).filter(is_nameless).and_then(files::identify).is_none() {
        return call(bytes);
    }
    let mut done = 0;
    while done < bytes {
        let wanted = (bytes - done).min(COPY_STEP_BYTES);
        match usize::try_from(step(wanted)) {
            Ok(moved) if moved == wanted => done += moved,
            Ok(moved) => return (done + moved).cast_signed(),
            Err(_) if done == 0 => return -1,
            Err(_) => break,
        }
    }
    done.try_into().unwrap_or_else(|_| isize::fail(Errno::OVERFLOW))
}

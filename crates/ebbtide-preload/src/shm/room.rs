//! Refusing growth that would end with the OOM killer.

use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::thread::Timespec;

use super::files;
use super::holder::Connection;
use super::job::{self, Job};
use super::wire::{CREDIT_BYTES, Request};

const PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 5_000_000 };
const MAX_PAUSES: u32 = 2000;

/// A cache line each, so that threads which write to different files share none.
#[repr(align(64))]
struct Spent(AtomicU64);

static SPENT: [Spent; 64] = [const { Spent(AtomicU64::new(0)) }; 64];

/// For when the process has a new file of ours, so that many small ones do not slip through.
pub(super) fn look_at_next_growth() {
    SPENT.iter().for_each(|spent| spent.0.store(CREDIT_BYTES, Relaxed));
}

/// How a call makes a file larger. Two plain numbers, so that it travels in registers.
#[derive(Clone, Copy)]
pub(super) struct Growth {
    offset: i64,
    bytes: u64,
}

impl Growth {
    const AT_POSITION: i64 = -1;
    const SPARSE: i64 = -2;

    /// To this length, with holes.
    pub(super) fn to_length(bytes: u64) -> Self {
        Self { offset: Self::SPARSE, bytes }
    }

    /// By backing bytes at the file's position.
    pub(super) fn by(bytes: u64) -> Self {
        Self { offset: Self::AT_POSITION, bytes }
    }

    /// By backing bytes at `offset`, or if that is negative at the file's position.
    pub(super) fn at(offset: i64, bytes: u64) -> Self {
        Self { offset: offset.max(Self::AT_POSITION), bytes }
    }
}

/// The holder counts the bytes as spent while this lasts.
pub(super) type Grant = Option<Connection>;

/// Books `growth`, if that is small enough to go without a look.
#[inline(always)]
pub(super) fn is_within_credit(file: BorrowedFd, growth: Growth) -> bool {
    let total = spent_on(file).load(Relaxed).saturating_add(growth.bytes);
    if total <= CREDIT_BYTES {
        spent_on(file).store(total, Relaxed);
    }
    total <= CREDIT_BYTES
}

#[inline(always)]
fn spent_on(file: BorrowedFd) -> &'static AtomicU64 {
    &SPENT[file.as_raw_fd().unsigned_abs() as usize % SPENT.len()].0
}

/// `ENOSPC` if `file` is ours and the memory is not there. Any doubt admits.
#[cold]
#[inline(never)]
pub(super) fn admit(file: BorrowedFd, growth: Growth) -> Result<Grant> {
    if is_within_credit(file, growth) {
        return Ok(None);
    }
    let grant = job::current().map_or(Ok(None), |job| ask(job, file, growth));
    spent_on(file).store(if grant.is_ok() { 0 } else { CREDIT_BYTES }, Relaxed);
    grant
}

#[inline(never)]
fn ask(job: &Job, file: BorrowedFd, growth: Growth) -> Result<Grant> {
    let Some((handle, bytes)) = new_bytes(file, growth) else { return Ok(None) };
    let request = Request::Admit { bytes, is_backing: growth.offset != Growth::SPARSE };
    for _ in 0..MAX_PAUSES {
        match job.ask(request, &[handle.as_fd()]) {
            // It depends on calls that others are in the middle of.
            Err(Errno::BUSY) => _ = rustix::thread::nanosleep(&PAUSE),
            Err(Errno::NOSPC) => break,
            reply => return Ok(reply.ok().map(|reply| reply.connection)),
        }
    }
    Err(Errno::NOSPC)
}

/// `None` if the file is not ours, takes nothing more, or the call will fail by itself.
fn new_bytes(file: BorrowedFd, growth: Growth) -> Option<(rustix::fd::OwnedFd, u64)> {
    let status = fs::fstat(file).ok().filter(|status| status.st_nlink == 0)?;
    files::identify(file)?;
    let flags = fs::fcntl_getfl(file).ok()?;
    let length = u64::try_from(status.st_size).ok()?;
    let backed = u64::try_from(status.st_blocks).ok()?.saturating_mul(512);
    let bytes = match growth.offset {
        _ if !flags.intersects(OFlags::WRONLY | OFlags::RDWR | OFlags::PATH) => 0,
        Growth::SPARSE if growth.bytes <= length => 0,
        Growth::SPARSE => growth.bytes.saturating_sub(backed),
        Growth::AT_POSITION if flags.contains(OFlags::APPEND) => growth.bytes,
        offset => {
            let start = u64::try_from(offset).or_else(|_| fs::tell(file)).ok()?;
            growth.bytes.min(start.saturating_add(growth.bytes).max(length).saturating_sub(backed))
        }
    };
    let path = Some(files::path_to(file)).filter(|_| bytes > 0)?;
    Some((fs::open(path.c_str(), OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?, bytes))
}

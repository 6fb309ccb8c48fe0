//! Sparse, sealed memory files.

use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::io::Errno;

/// Its size is sealed, so no holder can turn another's access into a bus error.
pub(crate) fn create_memfd(name: &str, bytes: u64) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // `vm.memfd_noexec` can demand the flag, which kernels before 6.3 refuse.
    let fd = fs::memfd_create(name, flags | MemfdFlags::NOEXEC_SEAL)
        .or_else(|_| fs::memfd_create(name, flags))?;
    fs::ftruncate(&fd, bytes)?;
    // Sealing the seals stops a client from adding a write seal, which would forbid punching.
    fs::fcntl_add_seals(&fd, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(fd)
}

pub(crate) fn backed_bytes(fd: impl AsFd) -> io::Result<u64> {
    Ok(fs::fstat(fd)?.st_blocks.cast_unsigned() * 512)
}

/// Whether anything in `range` has been touched. When in doubt it has not.
pub(crate) fn has_data(fd: impl AsFd, range: &Range<u64>) -> bool {
    fs::seek(fd, fs::SeekFrom::Data(range.start)).is_ok_and(|at| at < range.end)
}

/// Older kernels undo the whole call at any signal, so under a profiler's timer a long one would
/// never finish.
pub(super) fn allocate(fd: BorrowedFd<'_>, pages: &Range<u64>) -> io::Result<()> {
    let (mut start, mut step_bytes) = (pages.start, pages.end - pages.start);
    while start < pages.end {
        let bytes = step_bytes.min(pages.end - start);
        match fs::fallocate(fd, FallocateFlags::empty(), start, bytes) {
            Ok(()) => start += bytes,
            Err(Errno::INTR) => {
                step_bytes = bytes.div_ceil(2).next_multiple_of(super::page_bytes())
            }
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

pub(crate) fn punch(fd: impl AsFd, range: &Range<u64>) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(rustix::io::retry_on_intr(|| {
        fs::fallocate(&fd, flags, range.start, range.end - range.start)
    })?)
}

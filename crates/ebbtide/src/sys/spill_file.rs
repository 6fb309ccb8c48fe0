//! A private file with no name, whose writes are known to have reached the disk.
#![allow(unsafe_code)]

use std::fs::{DirBuilder, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::atomic::AtomicU64;

use rustix::fs::{self, Advice, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::units::GIB;

const MAX_FILE_BYTES: u64 = 8 * 1024 * GIB;

/// Buffers, offsets and lengths must be whole pages. Buffers are atomics, because other processes
/// may write the memory that is spilled.
#[derive(Debug)]
pub(crate) struct SpillFile {
    file: File,
    /// Whether it bypasses the page cache, which would hold in memory what was meant to leave it.
    is_direct: bool,
}

impl SpillFile {
    pub(crate) fn create(directory: &Path) -> io::Result<Self> {
        if directory.as_os_str().is_empty() {
            return Err(Errno::NOENT.into());
        }
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let (flags, mode) =
            (OFlags::RDWR | OFlags::EXCL | OFlags::CLOEXEC, Mode::RUSR | Mode::WUSR);
        let file = match fs::open(directory, flags | OFlags::TMPFILE, mode) {
            Err(Errno::OPNOTSUPP | Errno::ISDIR) => {
                let name = format!(".ebbtide-{:x}", u128::from_le_bytes(super::random()?));
                let file = fs::open(directory.join(&name), flags | OFlags::CREATE, mode)?;
                fs::unlink(directory.join(name))?;
                file
            }
            file => file?,
        };
        let is_direct = fs::fcntl_setfl(&file, OFlags::DIRECT).is_ok();
        Ok(Self { file: file.into(), is_direct })
    }

    /// A write past `ulimit -f` would raise a signal.
    pub(crate) fn max_bytes() -> u64 {
        getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX).min(MAX_FILE_BYTES)
    }

    /// Fails if writing `bytes` would leave the disk's other users less than 5%, or 1 GiB.
    pub(crate) fn check_room(&self, bytes: u64) -> io::Result<()> {
        let Ok(disk) = fs::fstatvfs(&self.file) else { return Ok(()) };
        let spare_bytes = (disk.f_blocks.saturating_mul(disk.f_frsize) / 20).min(GIB);
        let is_full = disk.f_bavail.saturating_mul(disk.f_frsize) < bytes + spare_bytes;
        if is_full && disk.f_blocks > 0 { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    /// To be followed by [`Self::settle`].
    pub(crate) fn write(&self, words: &[AtomicU64], offset: u64) -> io::Result<()> {
        move_all(words, offset, |start, len, at| {
            // SAFETY: the kernel reads `len` bytes of `words`, which are borrowed for the call.
            unsafe { libc::pwrite64(self.file.as_raw_fd(), start.cast(), len, at) }
        })
    }

    /// Waits for any failure of the writes to `range`, while their source still exists.
    pub(crate) fn settle(&self, range: &Range<u64>) -> io::Result<()> {
        if !self.is_direct {
            self.file.sync_data()?;
            self.uncache(range);
        }
        Ok(())
    }

    pub(crate) fn read(&self, words: &[AtomicU64], offset: u64) -> io::Result<()> {
        move_all(words, offset, |start, len, at| {
            // SAFETY: the kernel writes `len` bytes of `words`, which are borrowed for the call.
            // Atomics may change under a shared borrow, and any bits are valid.
            unsafe { libc::pread64(self.file.as_raw_fd(), start.cast(), len, at) }
        })?;
        if !self.is_direct {
            self.uncache(&(offset..offset + size_of_val(words) as u64));
        }
        Ok(())
    }

    /// Where holes are not supported, the space stays in the file and is used again.
    pub(crate) fn punch(&self, range: &Range<u64>) -> io::Result<()> {
        match super::punch(&self.file, range) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(()),
            punched => punched,
        }
    }

    fn uncache(&self, range: &Range<u64>) {
        let bytes = std::num::NonZero::new(range.end - range.start);
        let _ = fs::fadvise(&self.file, range.start, bytes, Advice::DontNeed);
    }
}

/// Calls `step` with what is left of `words` and its place in the file, until nothing is.
fn move_all(
    words: &[AtomicU64],
    offset: u64,
    step: impl Fn(*mut u8, usize, i64) -> isize,
) -> io::Result<()> {
    let (start, len, mut done) = (words.as_ptr().cast_mut().cast::<u8>(), size_of_val(words), 0);
    while done < len {
        let at = (offset + done as u64).cast_signed();
        match usize::try_from(step(start.wrapping_add(done), len - done, at)) {
            Ok(0) => return Err(io::ErrorKind::UnexpectedEof.into()),
            Ok(moved) => done += moved,
            Err(_) => match io::Error::last_os_error() {
                error if error.kind() == io::ErrorKind::Interrupted => {}
                error => return Err(error),
            },
        }
    }
    Ok(())
}

//! The system calls that a scan makes thousands of times.

use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, AtFlags, FileType, MemfdFlags, Mode, OFlags, StatxFlags};
use rustix::io::{Errno, Result};
use rustix::path::Arg;

pub(crate) type Device = fs::Dev;

const CHUNK_BYTES: usize = 16 * 1024;

/// Where the kernel keeps memfds, System V segments and anonymous shared mappings.
pub(crate) fn memfd_device() -> Option<Device> {
    Some(fs::fstat(fs::memfd_create("probe", MemfdFlags::CLOEXEC).ok()?).ok()?.st_dev)
}

pub(crate) fn open_directory(parent: impl AsFd, path: impl Arg) -> Result<OwnedFd> {
    fs::openat(parent, path, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// A buffer that is reused from file to file.
#[derive(Default)]
pub(crate) struct Reader(Vec<u8>);

impl Reader {
    pub(crate) fn read(&mut self, directory: impl AsFd, path: impl Arg) -> Result<&[u8]> {
        let file = fs::openat(directory, path, OFlags::CLOEXEC, Mode::empty())?;
        self.0.clear();
        loop {
            self.0.reserve(CHUNK_BYTES);
            match rustix::io::read(&file, rustix::buffer::spare_capacity(&mut self.0)) {
                Ok(0) => return Ok(&self.0),
                Ok(_) | Err(Errno::INTR) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}

/// The figure of a `Key: 12 kB` line, in bytes.
pub(crate) fn kib_field(text: &[u8], key: &str) -> Option<u64> {
    Some(number_field(text, key)?.saturating_mul(1024))
}

pub(crate) fn number_field(text: &[u8], key: &str) -> Option<u64> {
    let rest = lines(text).find_map(|line| line.strip_prefix(key.as_bytes()))?;
    str::from_utf8(rest).ok()?.split_ascii_whitespace().next()?.parse().ok()
}

pub(crate) fn lines(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    let ends = memchr::memchr_iter(b'\n', text).chain([text.len()]);
    ends.map(move |end| &text[std::mem::replace(&mut start, end + 1)..end])
}

#[derive(Clone, Copy)]
pub(crate) struct Status {
    pub device: Device,
    pub inode: u64,
    pub kind: FileType,
    pub backed_bytes: u64,
    pub has_name: bool,
    pub uid: u32,
}

/// Never asks a file server, since a dead one would hang the scan.
pub(crate) fn status(
    directory: impl AsFd,
    path: impl Arg + Copy,
    flags: AtFlags,
) -> Result<Status> {
    let flags = flags | AtFlags::NO_AUTOMOUNT;
    let wanted = StatxFlags::BASIC_STATS;
    match fs::statx(&directory, path, flags | AtFlags::STATX_DONT_SYNC, wanted) {
        Ok(stat) => Ok(Status {
            device: fs::makedev(stat.stx_dev_major, stat.stx_dev_minor),
            inode: stat.stx_ino,
            kind: FileType::from_raw_mode(stat.stx_mode.into()),
            backed_bytes: stat.stx_blocks.saturating_mul(512),
            has_name: stat.stx_nlink > 0,
            uid: stat.stx_uid,
        }),
        // Older container runtimes filter `statx` out.
        Err(Errno::NOSYS) => fs::statat(directory, path, flags).map(|stat| Status {
            device: stat.st_dev,
            inode: stat.st_ino,
            kind: FileType::from_raw_mode(stat.st_mode),
            backed_bytes: u64::try_from(stat.st_blocks).unwrap_or(0).saturating_mul(512),
            has_name: stat.st_nlink > 0,
            uid: stat.st_uid,
        }),
        Err(errno) => Err(errno),
    }
}

//! Asking the kernel for just a process's shared mappings, from Linux 6.11. Printing `maps`
//! costs as much as all the rest of a census, and most of it is libraries.
#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;

use rustix::fs::{self, Mode, OFlags};
use rustix::io::{Errno, Result};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

/// A range of a process's addresses, and the file that it shows.
pub struct FileMapping<'a> {
    /// Its addresses.
    pub range: Range<u64>,
    /// The file's device.
    pub device: fs::Dev,
    /// The file's inode.
    pub inode: u64,
    /// The file's name, as the kernel gives it.
    pub path: &'a [u8],
}

/// The kernel's `struct procmap_query`.
#[repr(C)]
#[derive(Default)]
struct Query {
    size: u64,
    flags: u64,
    address: u64,
    start: u64,
    end: u64,
    _flags_page_size_and_offset: [u64; 3],
    inode: u64,
    major: u32,
    minor: u32,
    name_bytes: u32,
    _build_id_bytes: u32,
    name_address: u64,
    _build_id_address: u64,
}

const PROCMAP_QUERY: Opcode = opcode::read_write::<Query>(b'f', 17);
const SHARED: u64 = 0x08;
const COVERING_OR_NEXT: u64 = 0x10;
const FILE_BACKED: u64 = 0x20;
const MAX_PATH_BYTES: u32 = 4096;

/// `home` is the process's directory in `/proc`. Fails on an older kernel, and may fail after some visits.
pub fn for_each_shared_mapping(
    home: BorrowedFd<'_>,
    mut visit: impl FnMut(FileMapping<'_>),
) -> Result<()> {
    let maps = fs::openat(home, "maps", OFlags::CLOEXEC, Mode::empty())?;
    let (mut address, mut name) = (0, [0u8; MAX_PATH_BYTES as usize]);
    loop {
        let mut query = Query {
            size: size_of::<Query>() as u64,
            flags: SHARED | COVERING_OR_NEXT | FILE_BACKED,
            address,
            name_bytes: MAX_PATH_BYTES,
            name_address: name.as_mut_ptr().expose_provenance() as u64,
            ..Query::default()
        };
        // SAFETY: `Query` has the layout that the opcode names. Beyond it, the kernel writes at
        // most `name_bytes` at `name_address`, and nothing else refers to `name` meanwhile.
        match unsafe { ioctl(&maps, Updater::<PROCMAP_QUERY, Query>::new(&mut query)) } {
            Err(Errno::NOENT) => return Ok(()),
            result => result?,
        }
        // A sandbox may claim success for what it does not know.
        if query.end <= address {
            return Err(Errno::NOTTY);
        }
        address = query.end;
        visit(FileMapping {
            range: query.start..query.end,
            device: fs::makedev(query.major, query.minor),
            inode: query.inode,
            path: name.split(|byte| *byte == 0).next().unwrap_or_default(),
        });
    }
}

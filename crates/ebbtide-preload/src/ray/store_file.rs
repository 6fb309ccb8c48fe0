//! The store's file: whether it is ours to touch, and its pages.

use rustix::fs::{self, FallocateFlags};
use rustix::io::{Errno, retry_on_intr};

use super::doubt::Doubt;
use super::pages::Extent;
use super::plasma::Mapping;

/// A signal undoes a whole `fallocate`, and the raylet gets one for each worker that exits.
const STEP_BYTES: u64 = 4 << 20;

/// Only for a new store. Gives its inode.
pub(super) fn check(store: &Mapping) -> Result<u64, Doubt> {
    let unreadable = |error| Doubt::Kernel("examine the store", error);
    match fs::fstatfs(store.file).map_err(unreadable)?.f_type {
        libc::TMPFS_MAGIC => {}
        libc::HUGETLBFS_MAGIC => return Err(Doubt::HugePages),
        _ => return Err(Doubt::OnDisk),
    }
    let status = fs::fstat(store.file).map_err(unreadable)?;
    if u64::try_from(status.st_size) != Ok(store.bytes) {
        return Err(Doubt::Allocation);
    }
    // dlmalloc's own records have touched three pages, which may be huge ones.
    if u64::try_from(status.st_blocks).is_ok_and(|blocks| 512 * blocks > store.bytes / 2) {
        return Err(Doubt::Preallocated);
    }
    Ok(status.st_ino)
}

pub(super) fn has_room(store: &Mapping, bytes: u64) -> bool {
    // A file system with no limit reports no blocks.
    fs::fstatvfs(store.file).is_ok_and(|room| {
        room.f_blocks == 0 || room.f_bavail.saturating_mul(room.f_frsize) >= bytes
    })
}

pub(super) fn punch(store: &Mapping, pages: &Extent) -> Result<(), Errno> {
    allocate(store, FallocateFlags::PUNCH_HOLE, pages)
}

/// Calls `note` for each part as it is backed.
pub(super) fn back(
    store: &Mapping,
    mut pages: Extent,
    mut note: impl FnMut(Extent),
) -> Result<(), Errno> {
    while !pages.is_empty() {
        let step = pages.start..pages.end.min(pages.start + STEP_BYTES);
        allocate(store, FallocateFlags::empty(), &step)?;
        pages.start = step.end;
        note(step);
    }
    Ok(())
}

fn allocate(store: &Mapping, mode: FallocateFlags, pages: &Extent) -> Result<(), Errno> {
    let mode = mode | FallocateFlags::KEEP_SIZE;
    retry_on_intr(|| fs::fallocate(store.file, mode, pages.start, pages.end - pages.start))
}

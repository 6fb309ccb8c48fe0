//! Mappings of a store's files, and backing their pages.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, MremapFlags, ProtFlags};

use super::file::allocate;
use super::huge_pages::{self, HUGE_PAGE_BYTES, huge_pages_may_work};
use super::pages::page_bytes;
use crate::units::to_usize;

const MADV_COLLAPSE: i32 = 25;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Part of a file, or a copy of one, that is unmapped on drop. Ranges are offsets in that file.
///
/// It hands out raw pointers only, so remapping changes nothing that safe code can refer to.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut u8,
    /// Whole pages.
    range: Range<u64>,
    is_writable: bool,
}

// SAFETY: a mapping belongs to the process, not to a thread, and forms no reference to its bytes.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

#[inline]
fn len(range: &Range<u64>) -> usize {
    to_usize(range.end - range.start)
}

fn protection(is_writable: bool) -> ProtFlags {
    if is_writable { READ_WRITE } else { ProtFlags::READ }
}

impl Mapping {
    /// Maps a file from its start.
    pub(crate) fn shared(fd: BorrowedFd<'_>, bytes: u64, is_writable: bool) -> io::Result<Self> {
        Self::window(fd, 0..bytes.next_multiple_of(page_bytes()), is_writable)
    }

    /// Maps whole pages, at an address that equals their offset modulo 2 MiB. Otherwise the kernel
    /// would map no huge pages.
    pub(crate) fn window(
        fd: BorrowedFd<'_>,
        pages: Range<u64>,
        is_writable: bool,
    ) -> io::Result<Self> {
        let mapping = Self::aligned(fd, pages, is_writable, MapFlags::SHARED)?;
        mapping.mark_shared(&mapping.range);
        Ok(mapping)
    }

    /// A copy-on-write mapping of the huge pages that `range` touches. Reading one of those takes
    /// one fault, and not dozens.
    pub(crate) fn private_window(fd: BorrowedFd<'_>, range: &Range<u64>) -> io::Result<Self> {
        let start = range.start - range.start % HUGE_PAGE_BYTES;
        let pages = start..range.end.next_multiple_of(HUGE_PAGE_BYTES);
        Self::aligned(fd, pages, true, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    fn aligned(
        fd: BorrowedFd<'_>,
        pages: Range<u64>,
        is_writable: bool,
        sharing: MapFlags,
    ) -> io::Result<Self> {
        let (bytes, slack) = (len(&pages), to_usize(HUGE_PAGE_BYTES));
        // SAFETY: the kernel picks a fresh range; every later call stays inside that range.
        let start = unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let room =
                mm::mmap_anonymous(ptr::null_mut(), bytes + slack, ProtFlags::empty(), flags)?;
            let before = to_usize(pages.start).wrapping_sub(room.addr()) % slack;
            let (start, flags) = (room.byte_add(before), sharing | MapFlags::FIXED);
            let _ = mm::munmap(room, before);
            let _ = mm::munmap(start.byte_add(bytes), slack - before);
            mm::mmap(start, bytes, protection(is_writable), flags, fd, pages.start)
                .inspect_err(|_| _ = mm::munmap(start, bytes))?
        };
        Ok(Self { start: start.cast(), range: pages, is_writable })
    }

    /// A copy-on-write mapping of whole pages.
    pub(crate) fn private(fd: BorrowedFd<'_>, pages: Range<u64>) -> io::Result<Self> {
        Self::anywhere(fd, pages, READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    /// Maps a shared mapping's file again, from the same start. That needs no descriptor.
    pub(super) fn again(&self, bytes: u64) -> io::Result<Self> {
        let range = self.range.start..self.range.start + bytes;
        // SAFETY: with an old size of zero nothing is unmapped, and the kernel picks a fresh range.
        let start = unsafe { mm::mremap(self.start.cast(), 0, len(&range), MremapFlags::MAYMOVE)? };
        Ok(Self { start: start.cast(), range, is_writable: self.is_writable })
    }

    /// A mapping whose only effect is to keep an open file description alive.
    pub(crate) fn anchor(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Self::anywhere(fd, 0..page_bytes(), ProtFlags::empty(), MapFlags::SHARED)
    }

    fn anywhere(
        fd: BorrowedFd<'_>,
        pages: Range<u64>,
        protection: ProtFlags,
        flags: MapFlags,
    ) -> io::Result<Self> {
        // SAFETY: the kernel picks a fresh range, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len(&pages), protection, flags, fd, pages.start)? };
        Ok(Self { start: start.cast(), range: pages, is_writable: protection == READ_WRITE })
    }

    /// A private copy of whole pages, which must be backed.
    pub(crate) fn snapshot(&self, pages: &Range<u64>) -> io::Result<Self> {
        // SAFETY: the kernel picks a fresh range of the source's length. The source is mapped,
        // since no failure here leaves a hole. What another thread writes meanwhile may or may not
        // be copied, as with the rest of a process that forks.
        let start = unsafe {
            let copy =
                mm::mmap_anonymous(ptr::null_mut(), len(pages), READ_WRITE, MapFlags::PRIVATE)?;
            copy.cast::<u8>().copy_from_nonoverlapping(self.address(pages), len(pages));
            copy
        };
        Ok(Self { start: start.cast(), range: pages.clone(), is_writable: true })
    }

    #[inline]
    pub(crate) fn range(&self) -> Range<u64> {
        self.range.clone()
    }

    #[inline]
    pub(crate) fn bytes(&self) -> u64 {
        self.range.end - self.range.start
    }

    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    #[inline]
    pub(crate) fn covers(&self, range: &Range<u64>) -> bool {
        self.range.start <= range.start && range.start <= range.end && range.end <= self.range.end
    }

    /// The address of `range`. Callers check untrusted ranges first.
    #[inline]
    pub(crate) fn address(&self, range: &Range<u64>) -> *mut u8 {
        assert!(self.covers(range), "range outside its mapping");
        self.start.wrapping_add(to_usize(range.start - self.range.start))
    }

    #[inline]
    pub(crate) fn slice(&self, range: &Range<u64>) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.address(range), len(range))
    }

    fn span(&self, range: &Range<u64>) -> (*mut c_void, usize) {
        (self.address(range).cast(), len(range))
    }

    /// Makes whole pages copy-on-write. `fd` is the mapped file.
    pub(crate) fn make_private(&self, fd: BorrowedFd<'_>, pages: &Range<u64>) -> io::Result<()> {
        self.replace(pages, Self::private(fd, pages.clone())?)
    }

    /// The reverse, which discards private writes.
    pub(crate) fn make_shared(&self, fd: BorrowedFd<'_>, pages: &Range<u64>) -> io::Result<()> {
        let shared = Self::anywhere(fd, pages.clone(), READ_WRITE, MapFlags::SHARED)?;
        // Matching its neighbours' flags lets the kernel merge the range back into them.
        shared.mark_shared(pages);
        self.replace(pages, shared)
    }

    /// Moves `other` into the place of the same pages here.
    ///
    /// Mapping over them could fail after they had been unmapped, as under strict overcommit. A
    /// mapping that exists has been accounted for, and the kernel checks the rest beforehand.
    pub(crate) fn replace(&self, pages: &Range<u64>, other: Self) -> io::Result<()> {
        assert!(other.range == *pages && other.is_writable == self.is_writable, "not a twin");
        let (start, bytes) = self.span(pages);
        // SAFETY: both ranges are ours and of one length, and ours stays mapped as it was.
        unsafe { mm::mremap_fixed(other.start.cast(), bytes, bytes, MremapFlags::MAYMOVE, start)? };
        std::mem::forget(other);
        Ok(())
    }

    fn mark_shared(&self, pages: &Range<u64>) {
        self.hint(pages, Advice::LinuxDontDump);
        if huge_pages::are_imposed() {
            self.hint(pages, Advice::LinuxNoHugepage);
        }
    }

    pub(crate) fn set_inherited(&self, inherited: bool) -> io::Result<()> {
        let advice = if inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork };
        Ok(self.advise(&self.range, advice)?)
    }

    /// Allocates `pages`, charged to this process: as huge pages where the kernel allows.
    pub(crate) fn back(&self, fd: BorrowedFd<'_>, pages: &Range<u64>) -> io::Result<()> {
        let first_huge = pages.start.next_multiple_of(HUGE_PAGE_BYTES);
        let huge = first_huge..pages.end - pages.end % HUGE_PAGE_BYTES;
        if huge.start < huge.end && huge_pages_may_work() {
            if huge_pages::are_imposed() {
                // Our mappings have opted out, and this goes through none.
                let _optional = allocate(fd, &huge);
            } else {
                self.collapse(&huge);
            }
        }
        match self.advise(pages, Advice::LinuxPopulateWrite) {
            // Before Linux 5.14, or refused by a sandbox.
            Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) if huge_pages::are_imposed() => {
                self.touch(pages);
                Ok(())
            }
            Err(Errno::INVAL | Errno::NOSYS | Errno::PERM) => allocate(fd, pages),
            result => Ok(result?),
        }
    }

    /// Backs just these pages, where `fallocate` would round up to huge ones.
    fn touch(&self, pages: &Range<u64>) {
        for start in pages.clone().step_by(to_usize(page_bytes())) {
            // SAFETY: the byte is mapped and readable, and nobody writes a page before it is backed.
            unsafe { self.address(&(start..start + 1)).read_volatile() };
        }
    }

    /// Collapsing works even with `shmem_enabled=never`. It needs one page in each 2 MiB, and
    /// is slow if there are more, because it copies them.
    fn collapse(&self, huge: &Range<u64>) {
        for start in huge.clone().step_by(to_usize(HUGE_PAGE_BYTES)) {
            self.hint(&(start..start + page_bytes()), Advice::LinuxPopulateWrite);
        }
        let (start, bytes) = self.span(huge);
        // SAFETY: the range is ours, and collapsing keeps its contents.
        let has_failed = unsafe { libc::madvise(start, bytes, MADV_COLLAPSE) } != 0;
        huge_pages::note_collapse(io::Error::last_os_error().raw_os_error().filter(|_| has_failed));
    }

    /// Maps warm pages in one call, which is several times faster than faulting on each write.
    pub(crate) fn prefault(&self, pages: &Range<u64>) {
        self.hint(pages, Advice::LinuxPopulateRead);
    }

    /// Drops this process's page tables for whole pages of a shared mapping. The pages stay.
    pub(crate) fn forget(&self, pages: &Range<u64>) {
        self.hint(pages, Advice::LinuxDontNeed);
    }

    fn hint(&self, pages: &Range<u64>, advice: Advice) {
        let _optional = self.advise(pages, advice);
    }

    fn advise(&self, pages: &Range<u64>, advice: Advice) -> Result<(), Errno> {
        let (start, bytes) = self.span(pages);
        // SAFETY: the range is ours, and none of the advice in this file changes its contents.
        rustix::io::retry_on_intr(|| unsafe { mm::madvise(start, bytes, advice) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and whoever took a pointer into it keeps `self` alive.
        let _ = unsafe { mm::munmap(self.start.cast(), len(&self.range)) };
    }
}

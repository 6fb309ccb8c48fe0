//! Mappings of a store's files, and backing their pages.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::file::allocate;
use super::huge_pages::{self, HUGE_PAGE_BYTES, huge_pages_may_work};

const MADV_COLLAPSE: i32 = 25;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Before Linux 6.4, rustix reads this from a file in `/proc`, and panics in a process that has
/// changed its user and may no longer open that.
#[inline]
pub(crate) fn page_bytes() -> u64 {
    static BYTES: AtomicU64 = AtomicU64::new(0);
    if BYTES.load(Relaxed) == 0 {
        // SAFETY: it takes no pointer, and cannot fail for this name.
        BYTES.store(unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64, Relaxed);
    }
    BYTES.load(Relaxed)
}

/// A range of address space that is unmapped on drop. It hands out raw pointers only.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: *mut u8,
    bytes: u64,
}

// SAFETY: a mapping belongs to the process, not to a thread, and no method reads its contents.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps a whole file at a 2 MiB boundary, without which the kernel maps no huge pages.
    pub(crate) fn shared(fd: BorrowedFd<'_>, bytes: u64, writable: bool) -> io::Result<Self> {
        let bytes = bytes.next_multiple_of(page_bytes());
        let room_bytes = (bytes + HUGE_PAGE_BYTES) as usize;
        let protection = if writable { READ_WRITE } else { ProtFlags::READ };
        // SAFETY: the kernel picks a fresh range; every later call stays inside that range.
        unsafe {
            let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
            let room = mm::mmap_anonymous(ptr::null_mut(), room_bytes, ProtFlags::empty(), flags)?;
            let before = room.addr().next_multiple_of(HUGE_PAGE_BYTES as usize) - room.addr();
            let start = room.byte_add(before);
            let _ = mm::munmap(room, before);
            let _ = mm::munmap(start.byte_add(bytes as usize), HUGE_PAGE_BYTES as usize - before);
            let mapping = Self { start: start.cast(), bytes };
            mm::mmap(start, bytes as usize, protection, MapFlags::SHARED | MapFlags::FIXED, fd, 0)?;
            mapping.mark_shared(&(0..bytes));
            Ok(mapping)
        }
    }

    /// A copy-on-write mapping of whole pages of a file.
    pub(crate) fn private(fd: BorrowedFd<'_>, pages: &Range<u64>) -> io::Result<Self> {
        Self::anywhere(fd, pages, READ_WRITE, MapFlags::PRIVATE | MapFlags::NORESERVE)
    }

    /// Maps the first `bytes` of a shared mapping's file again, which needs no descriptor.
    pub(super) fn again(&self, bytes: u64) -> io::Result<Self> {
        // SAFETY: with an old size of zero nothing is unmapped, and the kernel picks a fresh range.
        let start =
            unsafe { mm::mremap(self.start.cast(), 0, bytes as usize, mm::MremapFlags::MAYMOVE)? };
        Ok(Self { start: start.cast(), bytes })
    }

    /// A mapping whose only effect is to keep an open file description alive.
    pub(crate) fn anchor(fd: BorrowedFd<'_>) -> io::Result<Self> {
        Self::anywhere(fd, &(0..page_bytes()), ProtFlags::empty(), MapFlags::SHARED)
    }

    fn anywhere(
        fd: BorrowedFd<'_>,
        pages: &Range<u64>,
        protection: ProtFlags,
        flags: MapFlags,
    ) -> io::Result<Self> {
        let bytes = pages.end - pages.start;
        // SAFETY: the kernel picks a fresh range, so nothing is replaced.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), bytes as usize, protection, flags, fd, pages.start)?
        };
        Ok(Self { start: start.cast(), bytes })
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// The address of `range`. Callers check untrusted ranges first.
    #[inline]
    pub(crate) fn address(&self, range: &Range<u64>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.bytes, "range outside its mapping");
        self.start.wrapping_add(range.start as usize)
    }

    fn span(&self, range: &Range<u64>) -> (*mut c_void, usize) {
        (self.address(range).cast(), (range.end - range.start) as usize)
    }

    /// Switches whole pages of a writable whole-file mapping between shared and copy-on-write.
    ///
    /// # Safety
    /// `fd` is the mapped file. Going back to shared discards private writes, so nothing may
    /// refer to the pages then.
    pub(crate) unsafe fn remap(
        &self,
        fd: BorrowedFd<'_>,
        pages: &Range<u64>,
        private: bool,
    ) -> io::Result<()> {
        let (start, bytes) = self.span(pages);
        let sharing =
            if private { MapFlags::PRIVATE | MapFlags::NORESERVE } else { MapFlags::SHARED };
        // SAFETY: the range is ours, and shows the same file pages afterwards.
        unsafe { mm::mmap(start, bytes, READ_WRITE, sharing | MapFlags::FIXED, fd, pages.start)? };
        if !private {
            // Matching its neighbours' flags lets the kernel merge the range back into them.
            self.mark_shared(pages);
        }
        Ok(())
    }

    fn mark_shared(&self, pages: &Range<u64>) {
        self.hint(pages, Advice::LinuxDontDump);
        if huge_pages::are_imposed() {
            self.hint(pages, Advice::LinuxNoHugepage);
        }
    }

    /// Puts private zeros in place of whole pages, which needs no descriptor.
    ///
    /// # Safety
    /// Nothing may read the pages until the caller has filled them.
    pub(crate) unsafe fn remap_blank(&self, pages: &Range<u64>) -> io::Result<()> {
        let ((start, bytes), flags) = (self.span(pages), MapFlags::PRIVATE | MapFlags::FIXED);
        // SAFETY: the range is ours, and the caller answers for its contents.
        Ok(unsafe { mm::mmap_anonymous(start, bytes, READ_WRITE, flags) }.map(drop)?)
    }

    pub(crate) fn set_inherited(&self, inherited: bool) -> io::Result<()> {
        let advice = if inherited { Advice::LinuxDoFork } else { Advice::LinuxDontFork };
        Ok(self.advise(&(0..self.bytes), advice)?)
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
        for start in pages.clone().step_by(page_bytes() as usize) {
            // SAFETY: the byte is mapped and readable, and nobody writes a page before it is backed.
            unsafe { self.address(&(start..start + 1)).read_volatile() };
        }
    }

    /// Collapsing works even with `shmem_enabled=never`. It needs one page in each 2 MiB, and
    /// is slow if there are more, because it copies them.
    fn collapse(&self, huge: &Range<u64>) {
        for start in huge.clone().step_by(HUGE_PAGE_BYTES as usize) {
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
        let _ = unsafe { mm::munmap(self.start.cast(), self.bytes as usize) };
    }
}

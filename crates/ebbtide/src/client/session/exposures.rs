//! The pages of the arena that user code may write in place.
//!
//! At a `fork` they turn copy-on-write on both sides, as heap memory does. Where the kernel refuses
//! that, the child gets a copy, and where it refuses that too, the child ends.

use std::collections::BTreeMap;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::sys::Mapping;
use crate::table::ObjectId;
use crate::units::MIB;

/// Each may cost two of the 65,530 mappings that a process can have. Beyond this, callers copy.
const MAX_WRITABLE_VIEWS: usize = 8192;
static WRITABLE_VIEWS: AtomicUsize = AtomicUsize::new(0);
/// A remapping needs this much spare address space.
const REMAP_STEP_BYTES: u64 = 64 * MIB;

/// One of this process's [`MAX_WRITABLE_VIEWS`].
#[derive(Debug)]
pub(crate) struct ViewCount(());

impl ViewCount {
    pub(crate) fn take() -> Option<Self> {
        let count = Self(());
        (WRITABLE_VIEWS.fetch_add(1, Relaxed) < MAX_WRITABLE_VIEWS).then_some(count)
    }
}

impl Drop for ViewCount {
    fn drop(&mut self) {
        WRITABLE_VIEWS.fetch_sub(1, Relaxed);
    }
}

/// Whole pages of a writable mapping. Their block is held for as long as this lasts.
#[derive(Debug)]
pub(crate) struct ExposedPages {
    mapping: Arc<Mapping>,
    pages: Range<u64>,
    /// The pages before this are copy-on-write.
    private_until: u64,
    /// Of the rest, for the child, during a fork.
    snapshot: Option<Mapping>,
}

impl ExposedPages {
    pub(crate) fn new(mapping: Arc<Mapping>, pages: Range<u64>) -> Self {
        Self { mapping, private_until: pages.start, pages, snapshot: None }
    }

    pub(crate) fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    /// Whether every write so far has reached the store.
    pub(crate) fn is_shared(&self) -> bool {
        self.private_until == self.pages.start
    }

    fn shared_pages(&self) -> Option<Range<u64>> {
        Some(self.private_until..self.pages.end).filter(|pages| !pages.is_empty())
    }

    /// Returns whether all writes stay in this process from now on.
    pub(crate) fn make_private(&mut self, arena: Option<BorrowedFd<'_>>) -> bool {
        while let Some(rest) = self.shared_pages() {
            let step = rest.start..rest.end.min(rest.start + REMAP_STEP_BYTES);
            if arena.is_none_or(|arena| self.mapping.make_private(arena, &step).is_err()) {
                return false;
            }
            self.private_until = step.end;
        }
        true
    }

    /// Discards private writes. Returns whether the mapping is fit for the block's next use.
    pub(crate) fn make_shared(&self, arena: Option<BorrowedFd<'_>>) -> bool {
        let private = self.pages.start..self.private_until;
        private.is_empty()
            || arena.is_some_and(|arena| self.mapping.make_shared(arena, &private).is_ok())
    }

    /// Before a fork, for pages that the parent goes on writing in place.
    pub(super) fn take_snapshot(&mut self) {
        self.snapshot = self.shared_pages().and_then(|pages| self.mapping.snapshot(&pages).ok());
    }

    /// After a fork, in the parent.
    pub(super) fn drop_snapshot(&mut self) {
        self.snapshot = None;
    }

    /// After a fork, in the child.
    pub(super) fn detach_from_parent(&mut self) {
        let Some(pages) = self.shared_pages() else { return };
        if self.snapshot.take().is_none_or(|copy| self.mapping.replace(&pages, copy).is_err()) {
            let why = b"ebbtide: this forked process ends, because it has no memory or mappings \
                left to keep its writes from its parent's arrays. Is vm.max_map_count too low?\n";
            let _ = rustix::io::write(std::io::stderr(), why);
            std::process::abort();
        }
        self.private_until = self.pages.end;
    }
}

/// A block that serves as a program's heap. Its entry has a count of a view hold.
#[derive(Debug)]
pub(crate) struct Allocation {
    pub id: ObjectId,
    pub extent: Range<u64>,
    pub was_sent: bool,
    pub _count: ViewCount,
}

#[derive(Debug, Default)]
pub(crate) struct Exposures {
    /// By their start in the arena.
    pub pages: BTreeMap<u64, ExposedPages>,
    /// By the address that the program has. Each is among `pages` too.
    pub allocations: BTreeMap<usize, Allocation>,
}

impl Exposures {
    pub(crate) fn is_shared(&self, start: u64) -> bool {
        self.pages.get(&start).is_some_and(ExposedPages::is_shared)
    }

    pub(super) fn before_fork(&mut self, arena: Option<BorrowedFd<'_>>) {
        for pages in self.pages.values_mut() {
            if !pages.make_private(arena) {
                pages.take_snapshot();
            }
        }
    }

    pub(super) fn after_fork_in_parent(&mut self) {
        self.pages.values_mut().for_each(ExposedPages::drop_snapshot);
    }

    pub(super) fn after_fork_in_child(&mut self) {
        self.pages.values_mut().for_each(ExposedPages::detach_from_parent);
    }
}

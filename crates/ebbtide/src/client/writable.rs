//! Store memory that user code may write, and keeping those writes where they belong.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::link::Files;
use super::loan::Loan;
use super::session::{Held, Local};
use super::severance::{sever, snapshot};
use super::{Object, Session};
use crate::format::PAGED_FROM_BYTES;
use crate::sys::{self, Mapping};
use crate::table::Hold;

/// Each may cost two of the 65,530 mappings that a process can have. Beyond this, callers copy.
const MAX_WRITABLE_VIEWS: usize = 8192;
static WRITABLE_VIEWS: AtomicUsize = AtomicUsize::new(0);

/// One of this process's [`MAX_WRITABLE_VIEWS`].
#[derive(Debug)]
pub(super) struct WritableCount(());

impl WritableCount {
    pub(super) fn take() -> Option<Self> {
        let count = Self(());
        (WRITABLE_VIEWS.fetch_add(1, Relaxed) < MAX_WRITABLE_VIEWS).then_some(count)
    }
}

impl Drop for WritableCount {
    fn drop(&mut self) {
        WRITABLE_VIEWS.fetch_sub(1, Relaxed);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    /// Stays shared in its writer, and turns private in a forked child.
    Draft,
    /// Turns private on both sides of a fork, as heap memory does.
    Owned,
}

#[derive(Debug)]
struct Exposed {
    end: u64,
    role: Role,
    is_private: bool,
    /// For the child, during a fork.
    snapshot: Option<Vec<u8>>,
}

impl Exposed {
    fn make_private(&mut self, session: &Session, files: &Files, start: u64) -> bool {
        // SAFETY: this is the mapped file, and turning private keeps the contents.
        let remap = |arena| unsafe { session.writable.remap(arena, &(start..self.end), true) };
        self.is_private = self.is_private || files.arena.get().and_then(remap).is_ok();
        self.is_private
    }
}

/// The ranges of the writable mapping that user code has pointers into.
#[derive(Debug, Default)]
pub(super) struct Exposures {
    by_start: BTreeMap<u64, Exposed>,
    /// By the address that their borrower has. Never drop one with the session's lock held.
    pub loans: BTreeMap<usize, Loan>,
}

impl Exposures {
    /// Whether writes to the range at `start` have all reached the store.
    pub(super) fn is_shared(&self, start: u64) -> bool {
        self.by_start.get(&start).is_some_and(|exposed| !exposed.is_private)
    }
}

impl Local {
    /// Before a fork. A range that cannot turn private stays the parent's, and is copied.
    pub(super) fn make_owned_private(&mut self, session: &Session) {
        for (start, exposed) in &mut self.exposures.by_start {
            if exposed.role == Role::Owned && !exposed.make_private(session, &self.files, *start) {
                exposed.snapshot = snapshot(&session.writable, &(*start..exposed.end));
            }
        }
    }

    /// After a fork, in the parent.
    pub(super) fn drop_snapshots(&mut self) {
        self.exposures.by_start.values_mut().for_each(|exposed| exposed.snapshot = None);
    }

    /// After a fork, in the child.
    pub(super) fn make_all_private(&mut self, session: &Session) {
        for (start, exposed) in &mut self.exposures.by_start {
            if !std::mem::replace(&mut exposed.is_private, true) {
                let pages = *start..exposed.end;
                sever(&session.writable, &self.files, &pages, exposed.snapshot.take());
            }
        }
    }

    pub(super) fn make_one_private(&mut self, session: &Session, start: u64) -> bool {
        let exposed = self.exposures.by_start.get_mut(&start);
        exposed.is_some_and(|exposed| exposed.make_private(session, &self.files, start))
    }
}

/// An entry in [`Exposures`]. Its owner holds the block until after this is dropped.
#[derive(Debug)]
pub(super) struct Exposure {
    session: Arc<Session>,
    start: u64,
    slot: u32,
    lineage: u32,
}

impl Exposure {
    /// `None` unless the object starts a page and is not exposed already.
    pub(super) fn new(held: &Held, extent: &Range<u64>, role: Role) -> Option<Self> {
        let (start, end) = (extent.start, extent.end.next_multiple_of(sys::page_bytes()));
        let mut local = held.session.lock();
        if !start.is_multiple_of(sys::page_bytes()) || local.exposures.by_start.contains_key(&start)
        {
            return None;
        }
        local
            .exposures
            .by_start
            .insert(start, Exposed { end, role, is_private: false, snapshot: None });
        Some(Self {
            session: held.session.clone(),
            start,
            slot: held.id.slot(),
            lineage: local.lineage,
        })
    }

    pub(super) fn is_inherited(&self, local: &Local) -> bool {
        self.lineage != local.lineage
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        let mut local = self.session.lock();
        if local.exposures.by_start.get(&self.start).is_some_and(|exposed| exposed.is_private) {
            drop(local);
            let _refreshed = self.session.files();
            local = self.session.lock();
        }
        // Under the lock, so that no fork finds the range private and yet unlisted.
        let Some(Exposed { end, is_private: true, .. }) =
            local.exposures.by_start.remove(&self.start)
        else {
            return;
        };
        // SAFETY: this is the mapped file, and the owner that gave out pointers is going.
        let restore =
            |arena| unsafe { self.session.writable.remap(arena, &(self.start..end), false) };
        if local.files.arena.get().and_then(restore).is_err() {
            // Our writes to these pages would reach nobody, so they must never be granted again.
            local.holdings.entry(self.slot).add(Hold::View);
        }
    }
}

#[derive(Debug)]
enum Backing {
    Private { _mapping: Mapping },
    Owned { _exposure: Exposure },
}

/// A whole object that may be written, without anyone else seeing the writes.
#[derive(Debug)]
pub struct Writable {
    backing: Backing,
    /// A private mapping is no snapshot: its untouched pages would show the block's next use.
    object: Object,
    start: usize,
    _count: WritableCount,
}

impl Writable {
    /// Maps the object copy-on-write. `None` where the caller should copy it instead.
    pub fn private(object: &Object) -> Option<Self> {
        let count = Self::count_if_worthwhile(object)?;
        let skipped = object.extent.start % sys::page_bytes();
        let pages =
            object.extent.start - skipped..object.extent.end.next_multiple_of(sys::page_bytes());
        let mapping =
            Mapping::private(object.session().files().ok()?.arena.get().ok()?, &pages).ok()?;
        let start = mapping.address(&(skipped..skipped));
        Some(Self::new(Backing::Private { _mapping: mapping }, object, start, count))
    }

    /// Writes in place, for the one receiver of a message. `None` as above.
    pub fn owned(object: &Object) -> Option<Self> {
        let count = Self::count_if_worthwhile(object)?;
        let exposure = Exposure::new(&object.held, &object.extent, Role::Owned)?;
        let start = object.session().writable.address(&object.extent);
        Some(Self::new(Backing::Owned { _exposure: exposure }, object, start, count))
    }

    fn count_if_worthwhile(object: &Object) -> Option<WritableCount> {
        let is_in_arena = object.copy.is_none();
        (is_in_arena && object.bytes().len() as u64 > PAGED_FROM_BYTES).then(WritableCount::take)?
    }

    fn new(backing: Backing, object: &Object, start: *mut u8, count: WritableCount) -> Self {
        let start = start.expose_provenance();
        Self { backing, object: object.clone(), start, _count: count }
    }

    /// The object, if this is its only receiver and every write so far has reached its pages.
    pub fn in_place(&self) -> Option<&Object> {
        let is_owned = matches!(self.backing, Backing::Owned { .. });
        let is_shared =
            || self.object.session().lock().exposures.is_shared(self.object.extent.start);
        (is_owned && is_shared()).then_some(&self.object)
    }

    /// Valid for as long as `self` lives.
    pub fn as_ptr(&self) -> *mut [u8] {
        let start = std::ptr::with_exposed_provenance_mut(self.start);
        std::ptr::slice_from_raw_parts_mut(start, self.object.bytes().len())
    }
}

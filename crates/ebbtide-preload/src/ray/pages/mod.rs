//! The books of a store: which pages its objects need, which are warm, and which are returned.
//!
//! dlmalloc keeps its records inside the store, at both ends of each free chunk. Free neighbours
//! always merge, so those ends lie within [`MARGIN_BYTES`] of an object or of the store's own ends.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;
use core::cmp::Reverse;
use core::ops::Range;

use ebbtide_retention::{Millis, Retention};
use rangemap::{RangeMap, RangeSet};

pub(super) const PAGE_BYTES: u64 = 4096;
/// Alignment, padding and a chunk's header come to under 256 bytes.
const MARGIN_BYTES: u64 = if cfg!(feature = "without-ray-margin") { 0 } else { 512 };
/// The longest punch, and so the longest that an allocation can wait for one.
const SLICE_BYTES: u64 = 2 << 20;
/// Pages that are freed within this time count as equally old, so that their ranges merge.
const AGE_STEP_MS: Millis = 100;

pub(super) type Extent = Range<u64>;

pub(super) struct Pages {
    capacity_bytes: u64,
    /// Each object's end, by its start.
    objects: BTreeMap<u64, u64>,
    live_bytes: u64,
    /// With when they were last used.
    warm: RangeMap<u64, Millis>,
    punching: Option<Extent>,
    returned: RangeSet<u64>,
    returned_bytes: u64,
    /// No object has needed a page from here on.
    untouched_from: u64,
    has_returned: bool,
    retention: Retention,
}

impl Pages {
    pub(super) fn new(capacity_bytes: u64, retention: Retention) -> Self {
        Self {
            capacity_bytes,
            objects: BTreeMap::new(),
            live_bytes: 0,
            warm: RangeMap::new(),
            punching: None,
            returned: RangeSet::new(),
            returned_bytes: 0,
            untouched_from: 0,
            has_returned: false,
            retention,
        }
    }

    pub(super) fn live_bytes(&self) -> u64 {
        self.live_bytes
    }

    pub(super) fn returned_bytes(&self) -> u64 {
        self.returned_bytes
    }

    pub(super) fn has_returned(&self) -> bool {
        self.has_returned
    }

    pub(super) fn is_punching(&self) -> bool {
        self.punching.is_some()
    }

    /// Notes a new object, and gives the pages to back for it. `None` if it overlaps another.
    ///
    /// `has_room` says whether the store's file system could take so many more bytes.
    pub(super) fn add(
        &mut self,
        object: &Extent,
        now: Millis,
        has_room: impl FnOnce(u64) -> bool,
    ) -> Option<Vec<Extent>> {
        let gap = self.gap_at(object.start);
        if object.start < gap.start || gap.end < object.end || gap.end == object.start {
            return None;
        }
        self.objects.insert(object.start, object.end);
        self.live_bytes += size(object);
        let pages = self.needed_by(object);
        for (piece, used_at) in self.warm.overlapping(&pages) {
            self.retention.note_reused(now, size(&overlap(piece, &pages)), *used_at);
        }
        self.warm.remove(pages.clone());
        // New pages are left to their writers, who back them in parallel, as in a stock Ray.
        // Unless the room for them is short, perhaps since others have taken what we gave back.
        if self.has_returned
            && self.untouched_from < pages.end
            && !has_room(self.returned_bytes + size(&(self.untouched_from..self.capacity_bytes)))
        {
            self.note_returned(self.untouched_from..pages.end);
        }
        self.untouched_from = self.untouched_from.max(pages.end);
        let holes = self.returned.overlapping(&pages).map(|hole| overlap(hole, &pages));
        Some(holes.collect())
    }

    /// `pages` is part of what `add` or `holes` gave.
    pub(super) fn note_backed(&mut self, pages: Extent, now: Millis) {
        self.retention.note_cold(now, size(&pages));
        self.returned_bytes -= size(&pages);
        self.returned.remove(pages);
    }

    /// Says whether there was such an object.
    pub(super) fn remove(&mut self, object: &Extent, now: Millis) -> bool {
        if self.objects.remove(&object.start) != Some(object.end) {
            return false;
        }
        self.live_bytes -= size(object);
        let gap = self.gap_at(object.start);
        let spare =
            page_above(gap.start + MARGIN_BYTES)..page_below(gap.end.saturating_sub(MARGIN_BYTES));
        let freed = overlap(&self.needed_by(object), &spare);
        if !freed.is_empty() {
            for piece in self.returned.gaps(&freed) {
                self.warm.insert(piece, now - now % AGE_STEP_MS);
            }
        }
        true
    }

    /// Whether an object of that size may land on the punch in progress. dlmalloc would write its
    /// records there before saying so. It cuts each object from the start of a free chunk.
    pub(super) fn may_meet_punch(&self, bytes: u64) -> bool {
        self.punching.as_ref().is_some_and(|punch| {
            let gap = self.gap_at(punch.start);
            bytes <= size(&gap) && punch.start < gap.start + bytes + 2 * MARGIN_BYTES
        })
    }

    /// The warm pages whose time is up, oldest first. In a shortage, all but the very newest.
    pub(super) fn expired(&self, now: Millis, is_short: bool) -> Vec<(Extent, Millis)> {
        let base_ms = if is_short { 2 * AGE_STEP_MS } else { self.retention.base_ms() };
        let is_old = |(_, used_at): &(&Extent, &Millis)| now - **used_at >= base_ms;
        let old = self.warm.iter().filter(is_old).map(|(piece, at)| (piece.clone(), *at));
        let mut old: Vec<_> = old.collect();
        // From the top down, since objects come back from the bottom up.
        old.sort_unstable_by_key(|(piece, used_at)| (*used_at, Reverse(piece.start)));
        let mut old_bytes: u64 = old.iter().map(|(piece, _)| size(piece)).sum();
        let due = old.into_iter().map_while(|(piece, used_at)| {
            let kept_bytes =
                if is_short { 0 } else { self.retention.allowance_bytes(now, now - used_at) };
            let bytes = page_below(old_bytes.saturating_sub(kept_bytes)).min(size(&piece));
            old_bytes -= bytes;
            (bytes > 0).then(|| (piece.end - bytes..piece.end, used_at))
        });
        due.collect()
    }

    /// Sets aside the last slice of `due` that has stayed unused, and leaves the rest in `due`.
    pub(super) fn begin_punch(&mut self, due: &mut Extent, used_at: Millis) -> Option<Extent> {
        if due.is_empty() {
            return None;
        }
        let (piece, _) = self.warm.overlapping(due.clone()).rfind(|(_, at)| **at == used_at)?;
        let piece = overlap(piece, due);
        // Aligned, so that a store in transparent huge pages gives up whole ones.
        let slice = piece.start.max((piece.end - 1) / SLICE_BYTES * SLICE_BYTES)..piece.end;
        due.end = slice.start;
        self.warm.remove(slice.clone());
        self.retention.note_expired(size(&slice), used_at);
        self.has_returned = true;
        self.punching = Some(slice.clone());
        Some(slice)
    }

    pub(super) fn end_punch(&mut self) {
        if let Some(slice) = self.punching.take() {
            self.note_returned(slice);
        }
    }

    pub(super) fn holes(&self) -> impl Iterator<Item = Extent> {
        self.returned.iter().cloned()
    }

    fn note_returned(&mut self, pages: Extent) {
        self.returned_bytes += size(&pages);
        self.returned.insert(pages);
    }

    /// From the end of the last object that starts before `offset` to the start of the next.
    fn gap_at(&self, offset: u64) -> Extent {
        let start = self.objects.range(..offset).next_back().map_or(0, |(_, end)| *end);
        start..self.objects.range(offset..).next().map_or(self.capacity_bytes, |(start, _)| *start)
    }

    fn needed_by(&self, object: &Extent) -> Extent {
        let end = (object.end + MARGIN_BYTES).min(self.capacity_bytes);
        page_below(object.start.saturating_sub(MARGIN_BYTES))..page_above(end)
    }
}

fn size(extent: &Extent) -> u64 {
    extent.end.saturating_sub(extent.start)
}

fn overlap(one: &Extent, other: &Extent) -> Extent {
    one.start.max(other.start)..one.end.min(other.end)
}

fn page_below(offset: u64) -> u64 {
    offset - offset % PAGE_BYTES
}

fn page_above(offset: u64) -> u64 {
    offset.next_multiple_of(PAGE_BYTES)
}

#[cfg(test)]
mod tests;

//! The arena's extent map: which bytes are free, and which of those are still backed.
//!
//! Every byte is granted, warm, cold, or on its way to being punched. Cold memory is whole pages.

mod ages;
mod warm;

use std::ops::Range;

use ages::Ages;
use ebbtide_retention::Retention;
use warm::Warm;

use super::host::Millis;
use super::runs::{Runs, inner, merged, outer, overlap, size};
use crate::Retain;
use crate::protocol::Payer;

/// How many of the newest warm pieces to try before settling for any that fits.
const NEWEST_TRIED: usize = 32;

#[derive(Debug)]
pub(super) struct Space {
    arena_bytes: u64,
    page_bytes: u64,
    /// Warm or cold.
    free: Runs,
    warm: Warm,
    cold: Runs,
    /// Covers `warm`, but for expired scraps of pages that something else is using.
    ages: Ages,
    /// Pages that count as backed, but whose writer gave up. Whoever gets a part must back them.
    doubtful: Runs,
    /// Cold pages that are being punched again. They are not free meanwhile, but cost nothing.
    repeated: Runs,
    retention: Retention,
    /// Set aside, and not yet handed to the host.
    to_punch: Vec<Range<u64>>,
    returning_bytes: u64,
    /// Nothing beyond this offset has ever been taken.
    reach: u64,
    /// Where nothing can be punched, what has been warm stays warm.
    keeps_all: bool,
}

impl Space {
    pub(super) fn new(arena_bytes: u64, page_bytes: u64, retain: Retain) -> Self {
        let (mut free, mut cold) = (Runs::default(), Runs::default());
        free.insert(0..arena_bytes);
        cold.insert(0..arena_bytes);
        Self {
            arena_bytes,
            page_bytes,
            free,
            warm: Warm::default(),
            cold,
            ages: Ages::default(),
            doubtful: Runs::default(),
            repeated: Runs::default(),
            retention: Retention::new(retain.fixed_ms()),
            to_punch: Vec::new(),
            returning_bytes: 0,
            reach: 0,
            keeps_all: false,
        }
    }

    pub(super) fn keep_all(&mut self) {
        self.keeps_all = true;
    }

    /// Free memory that one block could have, be it by way of a punch.
    pub(super) fn reusable_bytes(&self) -> u64 {
        match self.keeps_all {
            true => self.warm.all().largest().as_ref().map_or(0, size),
            false => self.aging_bytes() + self.returning_bytes(),
        }
    }

    pub(super) fn arena_bytes(&self) -> u64 {
        self.arena_bytes
    }

    pub(super) fn page_bytes(&self) -> u64 {
        self.page_bytes
    }

    #[cfg(any(test, fuzzing))]
    pub(super) fn free(&self) -> &Runs {
        &self.free
    }

    pub(super) fn piece_count(&self) -> usize {
        self.free.len() + self.ages.len()
    }

    pub(super) fn base_retention_ms(&self) -> Millis {
        self.retention.base_ms()
    }

    /// What is backed, or promised to a writer that will back it.
    pub(super) fn committed_bytes(&self) -> u64 {
        self.arena_bytes - self.cold.bytes() - self.repeated.bytes()
    }

    pub(super) fn returning_bytes(&self) -> u64 {
        self.returning_bytes - self.repeated.bytes()
    }

    /// Warm memory that has yet to expire.
    pub(super) fn aging_bytes(&self) -> u64 {
        self.ages.bytes_unused_since(Millis::MAX - 1)
    }

    pub(super) fn retains_long(&self) -> bool {
        self.retention.is_set_long()
    }

    pub(super) fn warm_page_bytes(&self) -> u64 {
        self.warm.all().iter().map(|run| size(&inner(&run, self.page_bytes))).sum()
    }

    /// A start for `bytes` that is all warm, and as recently used as can be found.
    pub(super) fn find_warm(&self, bytes: u64, alignment: u64, payer: Payer) -> Option<u64> {
        let own = self.warm.of(payer)?;
        let mut newest = self.ages.starts_newest_first().take(NEWEST_TRIED);
        newest
            .find_map(|start| place_near(start, &own.containing(start)?, bytes, alignment))
            .or_else(|| own.best_fit(bytes, alignment))
    }

    /// A start for `bytes`, on top of the largest warm run if there is room around it.
    pub(super) fn find_free(&self, bytes: u64, alignment: u64, payer: Payer) -> Option<u64> {
        let over_warm = self.warm.of(payer).and_then(Runs::largest).and_then(|warm| {
            place_near(warm.start, &self.free.containing(warm.start)?, bytes, alignment)
        });
        // A start inside a cold page would leave the rest of that page unaccounted for.
        let is_sound = |start: &u64| {
            start.is_multiple_of(self.page_bytes) || self.warm.all().containing(*start).is_some()
        };
        let is_own = |start: &u64| !self.warm.is_foreign(&(*start..start + bytes), payer);
        (over_warm.filter(is_sound).filter(is_own))
            .or_else(|| self.free.best_fit(bytes, alignment).filter(is_own))
            .or_else(|| self.cold.best_fit(bytes, alignment))
    }

    /// Where a free `range` would end if it were stretched over free memory to a whole `unit`.
    pub(super) fn stretched_end(&self, range: &Range<u64>, unit: u64, payer: Payer) -> u64 {
        let end = range.end.next_multiple_of(unit);
        let is_free = self.free.containing(range.start).is_some_and(|run| end <= run.end);
        if is_free && !self.warm.is_foreign(&(range.end..end), payer) { end } else { range.end }
    }

    /// The pages that taking a free `range` would commit.
    pub(super) fn cold_pages(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        self.warm.all().gaps(range).iter().map(|gap| outer(gap, self.page_bytes)).collect()
    }

    /// Takes a free `range` that splits no cold page, and returns the pages to back, in order.
    pub(super) fn take(&mut self, now: Millis, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut cold = self.cold_pages(range);
        self.reach = self.reach.max(range.end.next_multiple_of(self.page_bytes));
        self.free.remove(range);
        self.cold.remove(range);
        self.warm.remove(range);
        for (bytes, used_at) in self.ages.remove(range) {
            self.retention.note_reused(now, bytes, used_at);
        }
        self.retention.note_cold(now, cold.iter().map(size).sum());
        cold.extend(self.doubtful.parts(&outer(range, self.page_bytes)));
        cold.sort_unstable_by_key(|pages| pages.start);
        cold
    }

    pub(super) fn give_back(&mut self, range: Range<u64>, used_at: Millis, payer: Payer) {
        self.free.insert(range.clone());
        self.warm.insert(range.clone(), payer);
        self.ages.insert(range, used_at);
    }

    /// Frees a `range` that its writer may or may not have backed.
    pub(super) fn abandon(&mut self, range: Range<u64>, payer: Payer) {
        if range.is_empty() {
            return;
        }
        // The pages at its ends may be shared with other blocks, and so cannot be punched.
        let pages = outer(&range, self.page_bytes);
        self.doubtful.remove(&pages);
        self.doubtful.insert(pages);
        self.free.insert(range.clone());
        self.warm.insert(range.clone(), payer);
        match self.keeps_all {
            true => self.ages.insert(range, 0),
            false => _ = self.discard(&range),
        }
    }

    /// Sets aside, for punching, the warm memory whose time is up.
    pub(super) fn expire(&mut self, now: Millis) {
        let Some(cutoff) = now.checked_sub(self.retention.base_ms()).filter(|_| !self.keeps_all)
        else {
            return;
        };
        let mut overdue_bytes = self.ages.bytes_unused_since(cutoff);
        while let Some((piece, used_at)) = self.ages.oldest()
            && used_at <= cutoff
        {
            let allowance = self.retention.allowance_bytes(now, now - used_at);
            let bytes = overdue_bytes.saturating_sub(allowance).min(size(&piece));
            if bytes == 0 {
                break;
            }
            overdue_bytes -= bytes;
            let punched_bytes = self.discard(&(piece.end - bytes..piece.end));
            self.retention.note_expired(punched_bytes, used_at);
        }
    }

    /// Sets aside at least `bytes` of warm memory if there is that much, oldest first.
    pub(super) fn evict(&mut self, mut bytes: u64) {
        while bytes > 0
            && !self.keeps_all
            && let Some((piece, _)) = self.ages.oldest()
        {
            let part = piece.end - bytes.min(size(&piece))..piece.end;
            bytes = bytes.saturating_sub(self.discard(&part));
        }
    }

    pub(super) fn set_retain(&mut self, retain: Retain) {
        self.retention.set(retain.fixed_ms());
    }

    pub(super) fn forget_demand(&mut self) {
        self.retention.forget();
    }

    /// Sets aside every wholly warm page that the warm `range` touches, and returns their size.
    fn discard(&mut self, range: &Range<u64>) -> u64 {
        self.ages.remove(range);
        let Some(run) = self.warm.all().containing(range.start) else { return 0 };
        let pages = overlap(&outer(range, self.page_bytes), &inner(&run, self.page_bytes));
        if pages.is_empty() {
            return 0;
        }
        self.ages.remove(&pages);
        self.warm.remove(&pages);
        self.fence(pages)
    }

    /// Sets aside the cold memory below `end`, to punch again what the kernel did not let go of.
    pub(super) fn fence_cold(&mut self, end: u64) {
        if self.keeps_all {
            return;
        }
        for pages in self.cold.parts(&(0..end)).collect::<Vec<_>>() {
            self.cold.remove(&pages);
            self.repeated.insert(pages.clone());
            self.fence(pages);
        }
    }

    fn fence(&mut self, pages: Range<u64>) -> u64 {
        let bytes = size(&pages);
        self.free.remove(&pages);
        self.doubtful.remove(&pages);
        self.returning_bytes += bytes;
        self.to_punch.push(pages);
        bytes
    }

    pub(super) fn reach(&self) -> u64 {
        self.reach
    }

    pub(super) fn to_punch(&self) -> &[Range<u64>] {
        &self.to_punch
    }

    /// With neighbours merged: one large hole is far cheaper, and splits no huge page.
    pub(super) fn take_punches(&mut self) -> Vec<Range<u64>> {
        merged(std::mem::take(&mut self.to_punch))
    }

    pub(super) fn punched(&mut self, pages: Range<u64>) {
        self.returning_bytes -= size(&pages);
        self.repeated.remove(&pages);
        self.cold.insert(pages.clone());
        self.free.insert(pages);
    }
}

/// An aligned start for `bytes` inside `run`, at `near` or as little before it as will fit.
fn place_near(near: u64, run: &Range<u64>, bytes: u64, alignment: u64) -> Option<u64> {
    let latest = run.end.checked_sub(bytes)?;
    let start = near.next_multiple_of(alignment).min(latest - latest % alignment);
    (start >= run.start).then_some(start)
}

//! Giving memory back to the kernel.

use std::ops::Range;

use super::runs::merged;
use super::{Host, Keeper, Millis};
use crate::guards::Guard;
use crate::sys::HUGE_PAGE_BYTES;
use crate::units::MIB;

/// Table pages stay this long after their last slot, in case the work goes on.
const TABLE_RETENTION_MS: Millis = 1_000;
/// How much the kernel may hold beyond our books before we punch again.
const TOLERANCE_BYTES: u64 = MIB;
const STUCK_PUNCH_MS: Millis = 20;
const RECHECK_MS: Range<Millis> = 500..30_000;

/// Holes for the host to punch. Nothing in them is granted until it reports back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Punch {
    pub arena: Vec<Range<u64>>,
    pub table: Vec<Range<u64>>,
    /// Set by the host.
    pub has_failed: bool,
    slots: Vec<Range<u32>>,
}

/// When next to compare our books with the kernel's.
#[derive(Debug, Default)]
pub(super) struct Audit {
    due: Millis,
    interval_ms: Millis,
    table_bytes: u64,
    /// Whether a punch has failed since the last audit.
    has_failed: bool,
    next_stuck_punch: Millis,
}

impl<H: Host> Keeper<'_, H> {
    pub(super) fn return_expired(&mut self) {
        if Guard::Returning.is_on() {
            self.space.expire(self.now, &mut self.to_punch);
        }
        self.spills.iter_mut().for_each(|spills| spills.disk.expire(self.now));
        if self.ledger.has_pages_to_return() {
            self.return_table_pages(TABLE_RETENTION_MS);
        }
    }

    /// Keeps no more warm than is still free, so that it shrinks ahead of a growing heap.
    pub(super) fn yield_to_pressure(&mut self) {
        if self.space.aging_bytes() == 0 && self.idle.is_empty() && self.pins.is_empty() {
            return;
        }
        let free_bytes = self.host.headroom_bytes().saturating_add(self.space.returning_bytes());
        if free_bytes < self.space.committed_bytes() {
            self.take_idle(if free_bytes == 0 { 0 } else { super::reclaim::YIELD_IDLE_MS });
            // Each byte given back also adds one to what is free.
            let excess = self.space.aging_bytes().saturating_sub(free_bytes);
            self.space.evict(if free_bytes == 0 { excess } else { excess / 2 }, &mut self.to_punch);
        }
    }

    pub(super) fn trim(&mut self) {
        self.probe();
        self.gather();
        self.space.evict(u64::MAX, &mut self.to_punch);
        self.space.forget_demand();
        self.spills.iter_mut().for_each(|spills| spills.disk.trim());
        self.ledger.suspect_all_empty();
        self.return_table_pages(0);
    }

    pub(super) fn return_table_pages(&mut self, empty_ms: Millis) {
        let time = self.now.checked_sub(empty_ms).filter(|_| self.abilities.punches_holes);
        let Some(time) = time else { return };
        let slots = self.ledger.fence_emptied(time);
        if !slots.is_empty() {
            slots.iter().for_each(|slots| self.table.note_punching(slots.clone()));
            let table =
                slots.iter().flat_map(|slots| self.table.byte_ranges(slots.clone())).collect();
            self.start_punch(Punch { table, slots, ..Punch::default() });
        }
    }

    /// What the kernel has backed of the arena beyond our books.
    pub(super) fn excess_bytes(&self) -> u64 {
        self.arena_backed_bytes().saturating_sub(self.space.committed_bytes())
    }

    /// The disk pins the huge pages that it works on, so in a store that spills a punch often
    /// frees nothing. What is left counts against every limit until it has gone.
    pub(super) fn stuck_bytes(&self) -> u64 {
        if self.spills.is_some() { self.excess_bytes() } else { 0 }
    }

    pub(super) fn punch_stuck(&mut self) {
        if self.audit.next_stuck_punch <= self.now && self.stuck_bytes() > 0 {
            self.audit.next_stuck_punch = self.now + STUCK_PUNCH_MS;
            self.punch_again();
        }
    }

    pub(super) fn punch_again(&mut self) {
        let reach = self.arena_reach.next_multiple_of(HUGE_PAGE_BYTES);
        self.space.fence_cold(reach, &mut self.to_punch);
    }

    /// A punch can fail, or free nothing of a huge page that is in use elsewhere just then, and a
    /// stale id can back a page of the table again. So check, ever more rarely while that is vain.
    pub(super) fn audit(&mut self) {
        if self.now < self.audit.due || self.punches_running > 0 || !self.to_punch.is_empty() {
            return;
        }
        let has_failed = std::mem::take(&mut self.audit.has_failed);
        let interval_ms = if has_failed || self.excess_bytes() > TOLERANCE_BYTES {
            self.punch_again();
            2 * self.audit.interval_ms
        } else {
            0
        };
        self.audit.interval_ms = interval_ms.clamp(RECHECK_MS.start, RECHECK_MS.end);
        self.audit.due = self.now + self.audit.interval_ms;
        let table_bytes = self.table_backed_bytes();
        if has_failed || table_bytes > self.audit.table_bytes + TOLERANCE_BYTES {
            self.ledger.suspect_all_empty();
            self.audit.table_bytes = table_bytes;
        }
        self.audit.table_bytes = self.audit.table_bytes.min(table_bytes);
    }

    /// Merges neighbours first: one large hole is far cheaper, and splits no huge page.
    pub(super) fn flush_punches(&mut self) {
        self.flush_disk_punches();
        let arena = merged(std::mem::take(&mut self.to_punch));
        if !arena.is_empty() {
            self.start_punch(Punch { arena, ..Punch::default() });
        }
    }

    fn start_punch(&mut self, punch: Punch) {
        self.punches_running += 1;
        self.punches_started += 1;
        self.host.start_punch(punch);
    }

    /// Punches end in the order that they were started.
    pub(crate) fn punched(&mut self, now: Millis, punch: Punch) {
        self.now = now;
        self.punches_running -= 1;
        self.audit.has_failed |= punch.has_failed;
        for pages in punch.arena {
            if !punch.has_failed {
                self.note_punched(&pages);
            }
            self.space.punched(pages);
        }
        punch.slots.into_iter().for_each(|slots| self.ledger.punched(slots));
        self.serve_waiters();
    }
}

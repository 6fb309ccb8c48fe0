//! When memory goes back to the kernel, and checking that it has.

use std::ops::Range;

use super::caches::Among;
use super::host::{Host, Millis};
use super::memory::Memory;
use super::objects::{Objects, YIELD_IDLE_MS};
use crate::guards::Guard;
use crate::units::MIB;

/// Table pages stay this long after their last slot, in case the work goes on.
const TABLE_RETENTION_MS: Millis = 1_000;
/// How much the kernel may hold beyond our books before we punch again.
const TOLERANCE_BYTES: u64 = MIB;
const RECHECK_MS: Range<Millis> = 500..30_000;
const TRIM_REPEATS: u8 = 2;

pub(super) fn return_expired(memory: &mut Memory<'_, impl Host>, objects: &mut Objects) {
    if Guard::Returning.is_on() {
        memory.space.expire(memory.now);
    }
    objects.spills.expire(memory.now);
    if memory.ledger.has_pages_to_return() {
        memory.return_table_pages(TABLE_RETENTION_MS);
    }
}

/// Keeps no more warm than is still free, so that it shrinks ahead of a growing heap.
pub(super) fn yield_to_pressure(memory: &mut Memory<'_, impl Host>, objects: &mut Objects) {
    if memory.space.aging_bytes() == 0 && !objects.has_idle() && objects.pins.is_empty() {
        return;
    }
    let free_bytes = memory.host.headroom_bytes().saturating_add(memory.space.returning_bytes());
    if free_bytes < memory.space.committed_bytes() {
        objects.take_idle(memory, if free_bytes == 0 { 0 } else { YIELD_IDLE_MS });
        // Each byte given back also adds one to what is free.
        let excess = memory.space.aging_bytes().saturating_sub(free_bytes);
        memory.space.evict(if free_bytes == 0 { excess } else { excess / 2 });
    }
}

/// The return of all that is free, and of the caches that no process has open, until the kernel has done it.
#[derive(Debug)]
pub(super) struct Trim {
    /// It ends with this many punches since the store's start, and `repeats` more if they help.
    punches: u64,
    repeats: u8,
}

impl Trim {
    pub(super) fn start(memory: &mut Memory<'_, impl Host>, objects: &mut Objects) -> Self {
        objects.probe(memory);
        objects.shed(memory, Among::Unused, u64::MAX);
        objects.collect_all(memory);
        memory.space.evict(u64::MAX);
        memory.space.forget_demand();
        objects.spills.trim();
        memory.ledger.suspect_all_empty();
        memory.return_table_pages(0);
        memory.flush_punches();
        Self { punches: memory.punches_started, repeats: TRIM_REPEATS }
    }

    pub(super) fn has_ended(&mut self, memory: &mut Memory<'_, impl Host>) -> bool {
        let finished = memory.punches_started - memory.punches_running;
        if finished >= self.punches && self.repeats > 0 && memory.excess_bytes() > 0 {
            memory.punch_again();
            memory.flush_punches();
            *self = Self { punches: memory.punches_started, repeats: self.repeats - 1 };
        }
        finished >= self.punches
    }
}

/// Compares our books with the kernel's.
#[derive(Debug, Default)]
pub(super) struct Audit {
    /// Whether a punch has failed since the last audit.
    pub has_failed: bool,
    due: Millis,
    interval_ms: Millis,
    table_bytes: u64,
}

impl Audit {
    /// A punch can fail, or free nothing of a huge page that is in use elsewhere just then, and a
    /// stale id can back a page of the table again. So check, ever more rarely while that is vain.
    pub(super) fn run_if_due(&mut self, memory: &mut Memory<'_, impl Host>) {
        if memory.now < self.due || memory.is_punching() {
            return;
        }
        let has_failed = std::mem::take(&mut self.has_failed);
        let interval_ms = if has_failed || memory.excess_bytes() > TOLERANCE_BYTES {
            memory.punch_again();
            2 * self.interval_ms
        } else {
            0
        };
        self.interval_ms = interval_ms.clamp(RECHECK_MS.start, RECHECK_MS.end);
        self.due = memory.now + self.interval_ms;
        let table_bytes = memory.table_backed_bytes();
        if has_failed || table_bytes > self.table_bytes + TOLERANCE_BYTES {
            memory.ledger.suspect_all_empty();
            self.table_bytes = table_bytes;
        }
        self.table_bytes = self.table_bytes.min(table_bytes);
    }
}

//! Looking for pages that a tenant's members took without asking.

use std::ops::Range;

use super::host::{Host, Millis};
use super::memory::Memory;
use super::runs::{Runs, inner, outer};
use crate::table::Table;
use crate::units::MIB;

const INSPECTION_MS: Millis = 400;
/// The kernel may be slow to let go of pages, so being over the limit counts only if it lasts.
const STRIKES: u32 = 3;
const OVERDRAFT_BYTES: u64 = 16 * MIB;

#[derive(Debug)]
pub(super) struct Inspection {
    /// The most that the kernel backs for one touch: what a page of page table entries maps.
    huge_page_bytes: u64,
    /// The huge pages that a grant has reached since they were last punched whole. Nothing but a
    /// trespass can have backed any other.
    reached: Runs,
    inspected_at: Millis,
    strikes: u32,
}

impl Inspection {
    pub(super) fn new(page_bytes: u64) -> Self {
        let huge_page_bytes = page_bytes * (page_bytes / 8);
        Self { huge_page_bytes, reached: Runs::default(), inspected_at: 0, strikes: 0 }
    }

    pub(super) fn note_granted(&mut self, range: &Range<u64>) {
        let gaps = self.reached.gaps(&outer(range, self.huge_page_bytes));
        gaps.into_iter().for_each(|gap| self.reached.insert(gap));
    }

    pub(super) fn note_punched(&mut self, range: &Range<u64>) {
        self.reached.remove(&inner(range, self.huge_page_bytes));
    }

    /// How many bytes the store's files hold that no grant accounts for, once that is certain.
    pub(super) fn find_trespass(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        limit_bytes: u64,
    ) -> Option<u64> {
        if memory.now < self.inspected_at + INSPECTION_MS {
            return None;
        }
        let excess_bytes = memory.excess_bytes();
        let has_strays = excess_bytes > 0 && {
            let unreached = self.reached.gaps(&(0..memory.space.arena_bytes()));
            unreached.iter().any(|range| memory.host.has_pages_in(range))
        };
        let overdraft_bytes = overdraft_bytes(memory, limit_bytes);
        self.inspected_at = memory.now;
        self.strikes = if overdraft_bytes > 0 { self.strikes + 1 } else { 0 };
        if has_strays || self.strikes == STRIKES {
            return Some(excess_bytes.max(overdraft_bytes));
        }
        if self.strikes > 0 {
            memory.punch_again();
        }
        None
    }
}

/// How far the kernel's figure is beyond both the limit and the books, if that is far.
fn overdraft_bytes(memory: &Memory<'_, impl Host>, limit_bytes: u64) -> u64 {
    let table_bytes = memory.table_backed_bytes();
    let fullest_table_bytes = Table::word_count(memory.ledger.reach()) as u64 * 8;
    let booked_bytes = memory.space.committed_bytes() + table_bytes.min(fullest_table_bytes);
    let allowed_bytes = limit_bytes.max(booked_bytes);
    let bytes = (memory.arena_backed_bytes() + table_bytes).saturating_sub(allowed_bytes);
    if bytes > OVERDRAFT_BYTES.max(allowed_bytes / 8) { bytes } else { 0 }
}

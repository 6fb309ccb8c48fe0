//! The store's two files, and the keeper's books of them. Every other part works on this one.

use std::collections::BTreeMap;
use std::ops::Range;

use super::host::{Host, Millis, Punch};
use super::ledger::{Block, Ledger};
use super::space::Space;
use crate::sys::{Abilities, HUGE_PAGE_BYTES};
use crate::table::{ObjectId, Slot, Table};

/// The table's header, member records, dirty bits and group words, while they are few.
const HEADER_PAGES: u64 = 3;

pub(super) struct Memory<'t, H> {
    pub host: H,
    pub abilities: Abilities,
    pub now: Millis,
    pub table: Table<'t>,
    pub ledger: Ledger,
    pub space: Space,
    /// Pages that a block's writer is backing beyond the block, by slot.
    pub margins: BTreeMap<u32, Range<u64>>,
    pub punches_started: u64,
    pub punches_running: u64,
}

impl<'t, H: Host> Memory<'t, H> {
    pub(super) fn new(host: H, table: Table<'t>, space: Space) -> Self {
        Self {
            host,
            abilities: Abilities::ALL,
            now: 0,
            table,
            ledger: Ledger::new(table.slot_count()),
            space,
            margins: BTreeMap::new(),
            punches_started: 0,
            punches_running: 0,
        }
    }

    /// Only granted slots are ever read, because reading a punched one would back its page.
    pub(super) fn granted_slot(&self, index: u32) -> Option<Slot<'t>> {
        self.ledger.get(index).and(self.table.slot(index))
    }

    pub(super) fn granted_slots(&self) -> impl Iterator<Item = (u32, Slot<'t>)> {
        self.ledger.iter().filter_map(|(index, _)| Some((index, self.table.slot(index)?)))
    }

    /// The scope that a slot has now, if it is a scope's slot.
    pub(super) fn scope_in(&self, slot: u32) -> Option<ObjectId> {
        self.ledger.get(slot).filter(|block| block.is_scope)?;
        Some(ObjectId::new(slot, self.table.slot(slot)?.state().generation()))
    }

    /// The length that a member wrote, as far as it can be true.
    pub(super) fn live_bytes_in(&self, index: u32) -> u64 {
        let both = self.ledger.get(index).zip(self.table.slot(index));
        both.map_or(0, |(block, slot)| slot.len().min(block.bytes))
    }

    /// The kernel's figure, or where it has none the books'.
    pub(super) fn arena_backed_bytes(&self) -> u64 {
        match self.abilities.counts_pages {
            true => self.host.arena_backed_bytes(),
            false => self.space.committed_bytes(),
        }
    }

    pub(super) fn table_backed_bytes(&self) -> u64 {
        match self.abilities.counts_pages {
            true => self.host.table_backed_bytes(),
            false => (HEADER_PAGES + self.ledger.group_count() as u64) * self.space.page_bytes(),
        }
    }

    /// What counts against a limit.
    pub(super) fn used_bytes(&self) -> u64 {
        self.space.committed_bytes() + self.table_backed_bytes()
    }

    /// What the kernel has backed of the arena beyond the books.
    pub(super) fn excess_bytes(&self) -> u64 {
        self.arena_backed_bytes().saturating_sub(self.space.committed_bytes())
    }

    pub(super) fn back_next_slot(&self) -> bool {
        let back = |index| self.table.back_group(index, |word| self.host.back(word));
        self.ledger.next_opening().is_none_or(back)
    }

    pub(super) fn grant_slot(&mut self, block: Block, unbacked: bool) -> Option<ObjectId> {
        self.back_next_slot().then_some(())?;
        let id =
            self.ledger.grant(Block { producer_pid: self.table.pid(block.producer), ..block })?;
        self.table.slot(id.slot())?.grant(id.generation(), block.offset, unbacked);
        self.table.mark_dirty(id.slot());
        Some(id)
    }

    /// Frees for others the pages that writers have backed beyond their own blocks.
    pub(super) fn release_margins(&mut self) {
        self.margins.retain(|index, margin| {
            let is_pending = self.table.slot(*index).is_some_and(|slot| slot.state().is_unbacked());
            if !is_pending && let Some(block) = self.ledger.get(*index) {
                self.space.give_back(margin.clone(), self.now, block.payer);
            }
            is_pending
        });
    }

    /// Punches the table's pages whose slots have all been vacant for `empty_ms`.
    pub(super) fn return_table_pages(&mut self, empty_ms: Millis) {
        let time = self.now.checked_sub(empty_ms).filter(|_| self.abilities.punches_holes);
        let slots = time.map(|time| self.ledger.fence_emptied(time)).unwrap_or_default();
        if !slots.is_empty() {
            slots.iter().for_each(|slots| self.table.note_punching(slots.clone()));
            let table =
                slots.iter().flat_map(|slots| self.table.byte_ranges(slots.clone())).collect();
            self.start_punch(Punch { table, slots, ..Punch::default() });
        }
    }

    /// Sets aside all cold memory that the kernel may not have let go of.
    pub(super) fn punch_again(&mut self) {
        self.space.fence_cold(self.space.reach().next_multiple_of(HUGE_PAGE_BYTES));
    }

    pub(super) fn is_punching(&self) -> bool {
        self.punches_running > 0 || !self.space.to_punch().is_empty()
    }

    pub(super) fn flush_punches(&mut self) {
        let arena = self.space.take_punches();
        if !arena.is_empty() {
            self.start_punch(Punch { arena, ..Punch::default() });
        }
    }

    fn start_punch(&mut self, punch: Punch) {
        self.punches_running += 1;
        self.punches_started += 1;
        self.host.start_punch(punch);
    }

    pub(super) fn punched(&mut self, punch: Punch) {
        self.punches_running -= 1;
        punch.arena.into_iter().for_each(|pages| self.space.punched(pages));
        punch.slots.into_iter().for_each(|slots| self.ledger.punched(slots));
    }
}

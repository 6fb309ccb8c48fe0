//! Blocks whose pages a member has registered with a device.
//!
//! A device goes on reading a page that has been punched, so a pinned block keeps its extent: it
//! is not taken back, cut or spilled. Its producer still recycles it. The keeper *recalls* it by
//! adopting it, which the member that pinned it sees in the table.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::host::{Host, Millis};
use super::memory::Memory;
use crate::protocol::Pinner;
use crate::table::{MemberId, ObjectId};

const MAX_PINNED_BLOCKS: usize = 4096;
const MAX_PINNERS_PER_BLOCK: usize = 64;
/// How long a recall is worth waiting for. Its member may be stopped.
const RECALL_MS: Millis = 500;

#[derive(Debug, Default)]
struct Pinned {
    by: BTreeSet<Pinner>,
    recalled_at: Option<Millis>,
}

#[derive(Debug, Default)]
pub(super) struct Pins {
    by_slot: BTreeMap<u32, Pinned>,
}

impl Pins {
    pub(super) fn is_empty(&self) -> bool {
        self.by_slot.is_empty()
    }

    /// Returns the whole block of an object that the sender views, unless it cannot be pinned.
    pub(super) fn pin(
        &mut self,
        memory: &Memory<'_, impl Host>,
        object: ObjectId,
        pinner: Pinner,
    ) -> Option<Range<u64>> {
        let index = object.slot();
        // Only a death ends a pin that is never given up, so its member must be able to die.
        memory.table.incarnation(MemberId::new(pinner.member)?)?;
        let (state, block) = (memory.granted_slot(index)?.state(), memory.ledger.get(index)?);
        let is_paged = (block.offset | block.bytes).is_multiple_of(memory.space.page_bytes());
        let is_in_memory = block.bytes > 0 && !state.is_spilled();
        let has_room = match self.by_slot.get(&index) {
            Some(pinned) => pinned.by.len() < MAX_PINNERS_PER_BLOCK,
            None => self.by_slot.len() < MAX_PINNED_BLOCKS,
        };
        (state.is_sealed(object.generation()) && is_paged && is_in_memory && has_room).then(|| {
            self.by_slot.entry(index).or_default().by.insert(pinner);
            block.range()
        })
    }

    pub(super) fn unpin(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        index: u32,
        pinner: Pinner,
    ) -> bool {
        let was_pinned =
            self.by_slot.get_mut(&index).is_some_and(|pinned| pinned.by.remove(&pinner));
        self.settle(memory, index);
        was_pinned
    }

    /// The driver lets go of a process's pages when that process ends.
    pub(super) fn discard(&mut self, memory: &mut Memory<'_, impl Host>, dead: &[MemberId]) {
        for pinned in self.by_slot.values_mut() {
            pinned.by.retain(|pinner| dead.iter().all(|member| member.index() != pinner.member));
        }
        for index in self.by_slot.keys().copied().collect::<Vec<_>>() {
            self.settle(memory, index);
        }
    }

    /// Once its last pin has gone, a block is due for whatever it was spared.
    fn settle(&mut self, memory: &mut Memory<'_, impl Host>, index: u32) {
        if self.by_slot.get(&index).is_some_and(|pinned| pinned.by.is_empty()) {
            self.by_slot.remove(&index);
            memory.granted_slot(index).map(|slot| slot.adopt_if(|_| true));
            memory.ledger.get_mut(index).into_iter().for_each(|block| block.oversized = 0);
            memory.table.mark_dirty(index);
        }
    }

    pub(super) fn contains(&self, index: u32) -> bool {
        self.by_slot.contains_key(&index)
    }

    pub(super) fn bytes(&self, memory: &Memory<'_, impl Host>) -> u64 {
        self.by_slot
            .keys()
            .filter_map(|index| memory.ledger.get(*index))
            .map(|block| block.bytes)
            .sum()
    }

    pub(super) fn recall(&mut self, memory: &Memory<'_, impl Host>, index: u32) {
        if let (Some(slot), Some(pinned)) =
            (memory.granted_slot(index), self.by_slot.get_mut(&index))
        {
            slot.adopt_if(|_| true);
            pinned.recalled_at.get_or_insert(memory.now);
        }
    }

    pub(super) fn recall_idle(&mut self, memory: &Memory<'_, impl Host>) {
        let is_idle = |index: &u32| memory.granted_slot(*index).is_some_and(|slot| !slot.is_held());
        for index in self.by_slot.keys().copied().filter(is_idle).collect::<Vec<_>>() {
            self.recall(memory, index);
        }
    }

    /// Whether memory that has been recalled can be expected soon.
    pub(super) fn is_recalling(&self, now: Millis) -> bool {
        let mut recalls = self.by_slot.values().filter_map(|pinned| pinned.recalled_at);
        recalls.any(|at| now < at + RECALL_MS)
    }
}

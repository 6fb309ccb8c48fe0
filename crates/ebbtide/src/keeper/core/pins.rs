//! Blocks whose pages a member has registered with a device.
//!
//! A device goes on reading a page that has been punched, so a pinned block keeps its extent: it
//! is not taken back, cut or spilled. Its producer still recycles it. The keeper *recalls* it by
//! adopting it, which the member that pinned it sees in the table.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::{Host, Keeper, Millis};
use crate::protocol::Pinner;
use crate::table::{MemberId, ObjectId};

const MAX_PINNED_BLOCKS: usize = 4096;
const MAX_PINNERS_PER_BLOCK: usize = 64;
/// How long a recall is worth waiting for. Its member may be stopped.
const RECALL_MS: Millis = 500;

#[derive(Debug, Default)]
pub(super) struct Pinned {
    by: BTreeSet<Pinner>,
    recalled_at: Option<Millis>,
}

/// By slot.
pub(super) type Pins = BTreeMap<u32, Pinned>;

impl<H: Host> Keeper<'_, H> {
    /// Returns the whole block of an object that the sender views, unless it cannot be pinned.
    pub(super) fn pin(&mut self, object: ObjectId, pinner: Pinner) -> Option<Range<u64>> {
        let index = object.slot();
        // Only a death ends a pin that is never given up, so its member must be able to die.
        self.table.incarnation(MemberId::new(pinner.member)?)?;
        let (state, block) = (self.granted_slot(index)?.state(), self.ledger.get(index)?);
        let is_paged = (block.offset | block.bytes).is_multiple_of(self.space.page_bytes());
        let is_in_memory = block.bytes > 0 && !state.is_spilled();
        let has_room = match self.pins.get(&index) {
            Some(pinned) => pinned.by.len() < MAX_PINNERS_PER_BLOCK,
            None => self.pins.len() < MAX_PINNED_BLOCKS,
        };
        (state.is_sealed(object.generation()) && is_paged && is_in_memory && has_room).then(|| {
            self.pins.entry(index).or_default().by.insert(pinner);
            block.range()
        })
    }

    pub(super) fn unpin(&mut self, index: u32, pinner: Pinner) -> bool {
        let was_pinned = self.pins.get_mut(&index).is_some_and(|pinned| pinned.by.remove(&pinner));
        self.settle_pin(index);
        was_pinned
    }

    /// The driver lets go of a process's pages when that process ends.
    pub(super) fn discard_pins(&mut self, dead: &[MemberId]) {
        for pinned in self.pins.values_mut() {
            pinned.by.retain(|pinner| dead.iter().all(|member| member.index() != pinner.member));
        }
        for index in self.pins.keys().copied().collect::<Vec<_>>() {
            self.settle_pin(index);
        }
    }

    /// Once its last pin has gone, a block is due for whatever it was spared.
    fn settle_pin(&mut self, index: u32) {
        if self.pins.get(&index).is_some_and(|pinned| pinned.by.is_empty()) {
            self.pins.remove(&index);
            self.granted_slot(index).map(|slot| slot.adopt_if(|_| true));
            self.ledger.get_mut(index).into_iter().for_each(|block| block.oversized = 0);
            self.table.mark_dirty(index);
        }
    }

    pub(super) fn is_pinned(&self, index: u32) -> bool {
        self.pins.contains_key(&index)
    }

    pub(super) fn pinned_bytes(&self) -> u64 {
        self.pins.keys().filter_map(|index| self.ledger.get(*index)).map(|block| block.bytes).sum()
    }

    pub(super) fn recall(&mut self, index: u32) {
        if let (Some(slot), Some(pinned)) = (self.granted_slot(index), self.pins.get_mut(&index)) {
            slot.adopt_if(|_| true);
            pinned.recalled_at.get_or_insert(self.now);
        }
    }

    pub(super) fn recall_idle_pins(&mut self) {
        let is_idle = |index: &u32| self.granted_slot(*index).is_some_and(|slot| !slot.is_held());
        for index in self.pins.keys().copied().filter(is_idle).collect::<Vec<_>>() {
            self.recall(index);
        }
    }

    /// Whether memory that has been recalled can be expected soon.
    pub(super) fn is_recalling(&self) -> bool {
        let mut recalls = self.pins.values().filter_map(|pinned| pinned.recalled_at);
        recalls.any(|at| self.now < at + RECALL_MS)
    }
}

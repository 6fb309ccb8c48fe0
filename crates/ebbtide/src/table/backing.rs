//! Backing the table's pages before they are touched.
//!
//! Where overcommit is strict, a touch of a page that the kernel will not back is a bus error. So
//! whoever is first to need a page calls `back` on a word of it, which can fail instead. The keeper
//! does so for slots, and each member for its bank's hold words. A word for each group of slots
//! spares them the call from then on, and keeps stale ids away from pages that have been punched.

use std::ops::Range;

use super::{BANKS, GROUP_SLOTS, MemberId, SEGMENT_SLOTS, Shared, Slot, Table, Word};

/// In a group's word. Each other bit says that the bank of that number has its hold words backed.
const PUNCHED: u64 = 1;

impl<'a> Table<'a> {
    /// For an id that may be stale. `None` if its page has been punched.
    #[inline]
    pub(crate) fn backed_slot(self, index: u32) -> Option<Slot<'a>> {
        self.slot(index).filter(|slot| slot.group_word().get() & PUNCHED == 0)
    }

    /// For the keeper, before it grants the first slot of an empty group.
    pub(crate) fn back_group(self, index: u32, back: impl Fn(&Word) -> bool) -> bool {
        let Some(slot) = self.slot(index) else { return false };
        let words = [slot.state_word(), self.dirty_word(index), slot.group_word()];
        let is_backed = words.into_iter().all(back);
        if is_backed {
            slot.group_word().replace(0);
        }
        is_backed
    }

    /// For the keeper, before it punches whole groups.
    pub(crate) fn note_punching(self, slots: Range<u32>) {
        for slot in slots.step_by(GROUP_SLOTS as usize).filter_map(|index| self.slot(index)) {
            slot.group_word().replace(PUNCHED);
        }
    }
}

impl<'a> Slot<'a> {
    #[inline]
    fn group_word(self) -> &'a Word {
        let within = self.index % SEGMENT_SLOTS;
        let position = self.table.plane_position(BANKS, self.index - within + within / GROUP_SLOTS);
        &self.table.words[position]
    }

    /// Comes before any new hold of the member's.
    #[inline]
    pub(crate) fn back_holds(self, member: MemberId, back: impl Fn(&Word) -> bool) -> bool {
        let (bank, word) = (member.bank(), self.group_word());
        if bank == 0 || word.get() & 1 << bank != 0 {
            return true;
        }
        let is_backed = back(self.bank_word(bank));
        if is_backed {
            word.set_bits(1 << bank);
        }
        is_backed
    }
}

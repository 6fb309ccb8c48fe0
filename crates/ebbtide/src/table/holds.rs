//! Taking and releasing holds.
//!
//! **Publish, then confirm.** A hold is written first. Its taker then checks the generation and
//! swaps away any mark, which fails the commit of whoever is scanning. This goes for every new
//! hold, even on an object that the taker already holds, because the scan may have passed the
//! new hold's place and not yet reached the old one's.
//!
//! **Take before you drop.** An old hold is released only after the new one is confirmed.

use super::{BANK_MEMBERS, BANKS, MemberId, Phase, Shared, Slot, Word, set_bits};
use crate::guards::Guard;

/// A member has four bits for each slot. The two spare ones are for further kinds of hold.
const BITS_PER_MEMBER: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)] // See `Held`.
pub(crate) enum Hold {
    /// Keeps the object alive.
    Ref = 0,
    /// Also keeps its bytes where they are.
    View = 1,
}

impl MemberId {
    #[inline]
    pub(super) fn bank(self) -> usize {
        usize::from(self.0) / BANK_MEMBERS
    }

    #[inline]
    fn shifted(self, bits: u64) -> u64 {
        bits << (usize::from(self.0) % BANK_MEMBERS * BITS_PER_MEMBER)
    }

    #[inline]
    fn bit(self, hold: Hold) -> u64 {
        self.shifted(1 << hold as u32)
    }

    fn all_bits(self) -> u64 {
        self.shifted((1 << BITS_PER_MEMBER) - 1)
    }
}

impl<'a> Slot<'a> {
    #[inline]
    pub(super) fn bank_word(self, bank: usize) -> &'a Word {
        match bank {
            0 => self.first_bank(),
            _ => &self.table.words[self.table.plane_position(bank, self.index)],
        }
    }

    #[inline]
    fn banks_in_use(self) -> impl Iterator<Item = usize> {
        set_bits(self.other_banks().get() | 1).filter(|bank| *bank < BANKS)
    }

    /// Takes a hold on a sealed object. The member must not have this kind of hold on the slot.
    #[inline]
    pub(crate) fn take(self, member: MemberId, hold: Hold, generation: u64) -> bool {
        if !self.state().is_sealed(generation) {
            return false;
        }
        self.publish(member, hold);
        let confirmed = Guard::ConfirmHold.is_off()
            || self.update(|state| state.is_sealed(generation).then(|| state.unmarked()));
        if !confirmed {
            self.release(member, hold);
        }
        confirmed
    }

    /// Gives `member` a hold on whatever the caller holds here, be it a draft.
    #[inline]
    pub(crate) fn share(self, member: MemberId, hold: Hold) {
        self.publish(member, hold);
        self.confirm_held();
    }

    #[inline]
    pub(super) fn confirm_held(self) {
        self.update(|state| Some(state.unmarked()));
    }

    #[inline]
    pub(super) fn publish(self, member: MemberId, hold: Hold) {
        self.table.note_reaching_for(member, self.index);
        if member.bank() != 0 {
            self.other_banks().raise(1 << member.bank());
        }
        self.bank_word(member.bank()).set_bits(member.bit(hold));
    }

    #[inline]
    pub(crate) fn release(self, member: MemberId, hold: Hold) {
        self.bank_word(member.bank()).clear_bits(member.bit(hold));
        self.table.mark_dirty(self.index);
    }

    /// Turns the caller's draft into an object, to which it then also has a ref.
    #[inline]
    pub(crate) fn seal(self, member: MemberId) {
        self.publish(member, Hold::Ref);
        self.update(|state| Some(state.becoming(state.generation(), Phase::Sealed)));
        // The keeper can now cut the block's slack, and the writer may keep its view for long.
        self.table.mark_dirty(self.index);
    }

    /// The scan. Alone it is a hint; between a mark and a commit it is the truth.
    #[inline]
    pub(crate) fn is_held(self) -> bool {
        self.banks_in_use().any(|bank| self.bank_word(bank).get() != 0)
            || Guard::TicketsHold.is_on() && self.has_ticket()
    }

    /// The scan for views alone.
    pub(crate) fn is_viewed(self) -> bool {
        let every_member = u64::MAX / ((1 << BITS_PER_MEMBER) - 1);
        let views = every_member << Hold::View as u32;
        Guard::SpillSparesViews.is_on()
            && self.banks_in_use().any(|bank| self.bank_word(bank).get() & views != 0)
            || self.has_viewing_ticket()
    }

    pub(crate) fn holders(self) -> impl Iterator<Item = MemberId> {
        self.banks_in_use().flat_map(move |bank| {
            let word = self.bank_word(bank).get();
            let members = (0..BANK_MEMBERS)
                .filter_map(move |i| (bank * BANK_MEMBERS + i).try_into().ok().map(MemberId));
            members.filter(move |member| word & member.all_bits() != 0)
        })
    }

    /// Drops the holds of a dead member, reading only banks that the slot lists.
    pub(crate) fn discard_holds(self, member: MemberId) {
        if member.bank() == 0 || self.other_banks().get() & 1 << member.bank() != 0 {
            self.discard_unlisted_holds(member);
        }
    }

    pub(super) fn discard_unlisted_holds(self, member: MemberId) {
        let word = self.bank_word(member.bank());
        if word.get() & member.all_bits() != 0 {
            word.clear_bits(member.all_bits());
        }
    }
}

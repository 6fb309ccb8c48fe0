//! Granting, recycling and freeing blocks.
//!
//! **Mark, scan, commit.** Whoever wants a block swaps its own id into the state word's mark,
//! scans for holds, and commits by a swap that expects that mark. A hold that appears behind the
//! scan has cleared the mark, so the commit fails. Anyone may overwrite anyone's mark, since
//! that only fails a commit; a member makes one attempt at a time.

use super::{Hold, MAX_GENERATION, MemberId, Phase, Shared, Slot, State};
use crate::guards::Guard;

impl Slot<'_> {
    /// For the keeper, on a vacant slot.
    pub(crate) fn grant(self, generation: u64, offset: u64, unbacked: bool) {
        self.offset_word().write(offset);
        self.len_word().write(0);
        self.ticket_word().write(0);
        let flags = if unbacked { State::UNBACKED } else { 0 };
        self.state_word().replace(State::new(generation, Phase::Granted).0 | flags);
    }

    /// Makes an unheld block into the member's draft, of the next generation and with a view hold.
    #[inline]
    pub(crate) fn claim(self, member: MemberId, generation: u64) -> bool {
        let state = self.state();
        if !state.is_claimable(generation) {
            return false;
        }
        let Some(marked) = self.mark_and_scan(member, state) else { return false };
        // Before the commit, or the keeper could find a draft that nobody holds.
        if Guard::HoldDraft.is_on() {
            self.publish(member, Hold::View);
        }
        if !self.commit(marked, state.becoming(generation + 1, Phase::Draft)) {
            self.release(member, Hold::View);
            return false;
        }
        if Guard::HoldDraft.is_off() {
            self.publish(member, Hold::View);
        }
        // Nobody else can hold the new generation yet, so their banks need no more scanning.
        self.other_banks().write((1 << member.bank()) & !1);
        true
    }

    pub(crate) fn note_backed(self) {
        self.state_word().clear_bits(State::UNBACKED);
    }

    /// Ends an object that nobody holds, leaving its block to its producer. This keeps a stale
    /// id from bringing an object back just because its block has not been reused yet.
    pub(crate) fn retire(self, member: MemberId, generation: u64) {
        let state = self.state();
        if state.is_sealed(generation)
            && let Some(marked) = self.mark_and_scan(member, state)
        {
            self.commit(marked, state.becoming(generation, Phase::Draft));
        }
    }

    /// For the keeper: empties the slot if it is still as `seen` and nobody holds it.
    pub(crate) fn vacate(self, seen: State) -> bool {
        self.mark_and_scan(MemberId::KEEPER, seen)
            .is_some_and(|marked| self.commit(marked, State::new(seen.generation(), Phase::Vacant)))
    }

    /// For the keeper of a store that is ending: empties the slot unless it has a view or a ticket.
    /// Refs stay behind, and can no longer become either.
    pub(crate) fn revoke(self) -> bool {
        let seen = self.state();
        let marked = seen.marked_by(MemberId::KEEPER);
        let revoked = State(State::new(seen.generation(), Phase::Vacant).0 | State::ADOPTED);
        self.commit(seen, marked)
            && !self.is_viewed()
            && !self.has_ticket()
            && self.commit(marked, revoked)
    }

    /// For the keeper: stops the producer from recycling this generation's block.
    pub(crate) fn adopt_if(self, is_expected: impl Fn(State) -> bool) -> bool {
        self.update(|state| is_expected(state).then(|| State(state.unmarked().0 | State::ADOPTED)))
    }

    #[inline]
    fn mark_and_scan(self, member: MemberId, seen: State) -> Option<State> {
        if Guard::MarkBeforeScan.is_off() {
            return (!self.is_held()).then_some(seen);
        }
        let marked = seen.marked_by(member);
        // Looking first spares the holders of a busy object a mark to clear.
        (!self.is_held() && self.commit(seen, marked) && !self.is_held()).then_some(marked)
    }

    #[inline]
    pub(super) fn commit(self, expected: State, next: State) -> bool {
        self.state_word().swap_if(expected.0, next.0)
    }
}

impl State {
    /// Whether the block is still the one that its producer knew at `generation`.
    #[inline]
    pub(crate) fn is_claimable(self, generation: u64) -> bool {
        self.generation() == generation
            && generation < MAX_GENERATION
            && self.phase() != Phase::Vacant
            && !self.is_adopted()
    }
}

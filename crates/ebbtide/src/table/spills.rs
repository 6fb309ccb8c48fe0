//! Objects whose bytes have left memory.
//!
//! The keeper spills by mark, scan and commit, but scans for views only. So whoever has a
//! confirmed view and then finds the flag clear has the bytes, for as long as the view lasts.
//! Whoever finds it set keeps the view while it asks for them, and cannot lose them again.

use super::{MemberId, Phase, Shared, Slot, State};

impl Slot<'_> {
    /// For the keeper. The producer's note of the extent is void from here on.
    pub(crate) fn spill(self, generation: u64) -> bool {
        let seen = self.state();
        let marked = seen.marked_by(MemberId::KEEPER);
        let spilled = State(seen.unmarked().0 | State::SPILLED | State::ADOPTED);
        seen.is_sealed(generation)
            && self.commit(seen, marked)
            && !self.is_viewed()
            && self.commit(marked, spilled)
    }

    /// For the keeper, once the bytes are at `offset`.
    pub(crate) fn restore(self, offset: u64) {
        self.offset_word().write(offset);
        self.state_word().clear_bits(State::SPILLED);
    }

    /// For the keeper: whether any hold has been taken since it last asked. It leaves its mark,
    /// which every taker swaps away.
    pub(crate) fn was_used(self) -> bool {
        let state = self.state();
        let marked = state.marked_by(MemberId::KEEPER);
        if state != marked && state.phase() == Phase::Sealed {
            self.commit(state, marked);
        }
        state != marked
    }
}

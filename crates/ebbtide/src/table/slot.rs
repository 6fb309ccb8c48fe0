//! One object's record in the table, and the state word at its head.

use serde::{Deserialize, Serialize};

use super::{
    MemberId, RECORD_WORDS, Shared, Table, WORDS_PER_SLOT, Word, record_start, segment_start,
};

const GENERATION_BITS: u32 = 40;
pub(crate) const MAX_GENERATION: u64 = (1 << GENERATION_BITS) - 1;

/// A slot and a generation. Generations start at 1 and never repeat, so neither does an id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId(pub u64);

impl ObjectId {
    #[inline]
    pub(crate) fn new(slot: u32, generation: u64) -> Self {
        Self(u64::from(slot) << GENERATION_BITS | generation)
    }

    #[inline]
    pub(crate) fn slot(self) -> u32 {
        (self.0 >> GENERATION_BITS) as u32
    }

    #[inline]
    pub(crate) fn generation(self) -> u64 {
        self.0 & MAX_GENERATION
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// No block. A punched record reads as this.
    Vacant,
    /// Granted by the keeper, and not yet claimed.
    Granted,
    /// Being written if it is held; a spare block if it is not.
    Draft,
    Sealed,
}

/// From the low bits up: generation (40), phase (3), flags (5), mark (16).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct State(pub(super) u64);

impl State {
    const PHASE_SHIFT: u32 = GENERATION_BITS;
    const MARK_SHIFT: u32 = 48;
    /// The block has pages that its writer has yet to back.
    pub(super) const UNBACKED: u64 = 1 << 43;
    /// Only the keeper may free the block: its producer's note of the extent is void.
    pub(super) const ADOPTED: u64 = 1 << 44;
    /// The object's bytes are not at its offset, or will soon not be.
    pub(super) const SPILLED: u64 = 1 << 45;
    /// The block is a chunk of a cache, which the keeper keeps though nobody holds it.
    pub(super) const CACHED: u64 = 1 << 46;

    #[inline]
    pub(super) fn new(generation: u64, phase: Phase) -> Self {
        Self(generation | (phase as u64) << Self::PHASE_SHIFT)
    }

    #[inline]
    pub(crate) fn generation(self) -> u64 {
        self.0 & MAX_GENERATION
    }

    #[inline]
    pub(crate) fn phase(self) -> Phase {
        match self.0 >> Self::PHASE_SHIFT & 7 {
            1 => Phase::Granted,
            2 => Phase::Draft,
            3 => Phase::Sealed,
            _ => Phase::Vacant,
        }
    }

    #[inline]
    pub(crate) fn is_sealed(self, generation: u64) -> bool {
        self.generation() == generation && self.phase() == Phase::Sealed
    }

    pub(crate) fn is_unbacked(self) -> bool {
        self.0 & Self::UNBACKED != 0
    }

    #[inline]
    pub(crate) fn is_adopted(self) -> bool {
        self.0 & Self::ADOPTED != 0
    }

    #[inline]
    pub(crate) fn is_spilled(self) -> bool {
        self.0 & Self::SPILLED != 0
    }

    /// The same flags, and no mark.
    #[inline]
    pub(super) fn becoming(self, generation: u64, phase: Phase) -> Self {
        Self(
            Self::new(generation, phase).0
                | self.0 & (Self::UNBACKED | Self::ADOPTED | Self::SPILLED | Self::CACHED),
        )
    }

    #[inline]
    pub(super) fn unmarked(self) -> Self {
        Self(self.0 & ((1 << Self::MARK_SHIFT) - 1))
    }

    #[inline]
    pub(super) fn marked_by(self, member: MemberId) -> Self {
        Self(self.unmarked().0 | (u64::from(member.0) + 1) << Self::MARK_SHIFT)
    }
}

/// One cache line of the table.
#[derive(Clone, Copy)]
pub(crate) struct Slot<'a> {
    pub(super) table: Table<'a>,
    pub(super) index: u32,
    record: &'a [Word; RECORD_WORDS],
}

macro_rules! fields {
    ($($(#[$doc:meta])* $position:literal $name:ident,)*) => {
        $($(#[$doc])* #[inline] pub(super) fn $name(self) -> &'a Word { &self.record[$position] })*
    };
}

impl<'a> Table<'a> {
    /// `None` for an index that came from outside and is out of range, or that cannot be mapped.
    #[inline]
    pub(crate) fn slot(mut self, index: u32) -> Option<Slot<'a>> {
        if index >= self.slots {
            return None;
        }
        let segment_end = segment_start(index) + self.plane_words() * WORDS_PER_SLOT;
        if segment_end > self.words.len() {
            self.words = self.rest?.map_at_least(segment_end)?;
        }
        Some(Slot::new(self, index, self.words.get(record_start(index)..)?.first_chunk()?))
    }
}

impl<'a> Slot<'a> {
    #[inline]
    pub(super) fn new(table: Table<'a>, index: u32, record: &'a [Word; RECORD_WORDS]) -> Self {
        Self { table, index, record }
    }

    fields! {
        0 state_word,
        /// Where the block starts in the arena. Written by the keeper.
        1 offset_word,
        /// The object's length. Zero for plumbing that users should not see counted.
        2 len_word,
        /// The holds of the first bank of members.
        3 first_bank,
        /// One bit for each other bank that may have holds.
        4 other_banks,
        5 ticket_word,
        /// The next message, if the object is in a queue.
        6 link,
        /// Numbers the object's tickets; once in a queue, its position there.
        7 counter,
    }

    #[inline]
    pub(crate) fn state(self) -> State {
        State(self.state_word().get())
    }

    /// Meaningful only under a confirmed hold, as is `len`.
    #[inline]
    pub(crate) fn offset(self) -> u64 {
        self.offset_word().get()
    }

    #[inline]
    pub(crate) fn len(self) -> u64 {
        self.len_word().get()
    }

    #[inline]
    pub(crate) fn set_len(self, len: u64) {
        self.len_word().write(len);
    }

    /// Applies `change` atomically, unless it returns `None`.
    #[inline]
    pub(super) fn update(self, change: impl Fn(State) -> Option<State>) -> bool {
        loop {
            let state = self.state();
            let Some(next) = change(state) else { return false };
            if next == state || self.state_word().swap_if(state.0, next.0) {
                return true;
            }
        }
    }
}

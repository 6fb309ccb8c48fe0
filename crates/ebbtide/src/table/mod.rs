//! The table that all members of a store share: who holds which object.
//!
//! There is no lock, and every change of state is one atomic operation, so a process may die or
//! stop anywhere. The ordering rules stand with the code that keeps them, in `holds` and
//! `claims`, and `model` checks them. Any member can write any word, so no value read from
//! here is trusted as an index.

mod backing;
mod caches;
mod claims;
mod holds;
mod member_id;
mod members;
#[cfg(all(test, loom))]
mod model;
mod queue;
mod slot;
mod spills;
mod tickets;
mod word;

use std::ops::Range;

pub(crate) use caches::CacheWords;
pub(crate) use holds::Hold;
pub(crate) use member_id::MemberId;
pub(crate) use queue::{Damaged, QUEUE_WORDS, SharedQueue};
pub use slot::ObjectId;
pub(crate) use slot::{MAX_GENERATION, Phase, Slot, State};
pub use tickets::Stay;
pub(crate) use word::{Shared, Word};

use crate::sys::GrowingWords;

const RECORD_WORDS: usize = 8;
/// Slots in a group, which has one dirty bit and fills one small page.
pub(crate) const GROUP_SLOTS: u32 = if cfg!(loom) { 4 } else { 64 };
pub(crate) const MAX_SLOTS: u32 = 1 << 22;
/// Slots whose records and planes lie together, so that a member can map just those in use.
pub(crate) const SEGMENT_SLOTS: u32 = 8192;
const WORDS_PER_SLOT: usize = RECORD_WORDS + BANKS;
/// Members whose holds on a slot share a word.
const BANK_MEMBERS: usize = if cfg!(loom) { 2 } else { 16 };
const BANKS: usize = if cfg!(loom) { 2 } else { 64 };
pub(crate) const MAX_MEMBERS: usize = BANKS * BANK_MEMBERS;

/// Holds the keeper's thread id, until the kernel marks it at the keeper's death.
pub(crate) const KEEPER_WORD: usize = 0;
/// One more than the highest member id ever used.
const MEMBER_REACH_WORD: usize = 1;
const MEMBERS_START: usize = RECORD_WORDS;
const DIRTY_START: usize = MEMBERS_START + MAX_MEMBERS * RECORD_WORDS;
const SLOTS_START: usize = if cfg!(loom) { DIRTY_START + 1 } else { 16 * 1024 };
const _: () =
    assert!(cfg!(loom) || DIRTY_START + (MAX_SLOTS / GROUP_SLOTS / 64) as usize <= SLOTS_START);

/// In order: a header, member records, dirty bits, and segments. A segment is its slots' records,
/// for each bank but the first a plane of hold words, and a last plane with a word for each group.
/// Reading a hole backs it, so only words in use are ever read.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a> {
    words: &'a [Word],
    slots: u32,
    /// Where to get the segments that `words` lacks.
    rest: Option<&'a GrowingWords>,
}

impl<'a> Table<'a> {
    /// Of a whole table, or of the segments that have its first `slots`.
    pub(crate) const fn word_count(slots: u32) -> usize {
        let slots =
            if slots <= SEGMENT_SLOTS { slots } else { slots.next_multiple_of(SEGMENT_SLOTS) };
        SLOTS_START + slots as usize * WORDS_PER_SLOT
    }

    /// What a member maps at first.
    pub(crate) fn first_word_count(slots: u32) -> usize {
        Self::word_count(slots.min(SEGMENT_SLOTS))
    }

    /// `words` has at least [`Self::word_count`] entries.
    #[inline]
    pub(crate) fn new(words: &'a [Word], slots: u32) -> Self {
        Self { words, slots, rest: None }
    }

    /// `words` starts with at least [`Self::first_word_count`] entries.
    #[inline]
    pub(crate) fn growing(words: &'a GrowingWords, slots: u32) -> Self {
        Self { words: words.mapped(), slots, rest: Some(words) }
    }

    pub(crate) fn slot_count(self) -> u32 {
        self.slots
    }

    #[inline]
    fn plane_words(self) -> usize {
        self.slots.min(SEGMENT_SLOTS) as usize
    }

    /// Where a slot's hold word is, for any bank but the first.
    #[inline]
    fn plane_position(self, bank: usize, index: u32) -> usize {
        let plane_start = segment_start(index) + self.plane_words() * (RECORD_WORDS + bank - 1);
        plane_start + (index % SEGMENT_SLOTS) as usize
    }

    #[inline]
    pub(crate) fn keeper_word(self) -> &'a Word {
        &self.words[KEEPER_WORD]
    }

    /// Asks the keeper to look at a slot's group, so that it never has to scan the whole table.
    #[inline]
    pub(crate) fn mark_dirty(self, index: u32) {
        self.dirty_word(index).raise(1 << (index / GROUP_SLOTS % 64));
    }

    #[inline]
    fn dirty_word(self, index: u32) -> &'a Word {
        &self.words[DIRTY_START + (index / GROUP_SLOTS / 64) as usize]
    }

    /// Clears and returns the dirty groups below `group_count`.
    pub(crate) fn take_dirty(self, group_count: usize) -> Vec<u32> {
        let mut groups = Vec::new();
        for (position, word) in
            self.words[DIRTY_START..][..group_count.div_ceil(64)].iter().enumerate()
        {
            if word.get() != 0 {
                groups.extend(
                    set_bits(word.replace(0))
                        .filter_map(|bit| u32::try_from(position * 64 + bit).ok()),
                );
            }
        }
        groups
    }

    /// The bytes of the table's file that serve only `slots`.
    pub(crate) fn byte_ranges(self, slots: Range<u32>) -> impl Iterator<Item = Range<u64>> {
        let banks = 1..self.member_reach().div_ceil(BANK_MEMBERS);
        let segments = slots.start / SEGMENT_SLOTS..slots.end.div_ceil(SEGMENT_SLOTS);
        segments.flat_map(move |segment| {
            let first = slots.start.max(segment * SEGMENT_SLOTS);
            let count = (slots.end.min((segment + 1) * SEGMENT_SLOTS) - first) as usize;
            let bytes = |start: usize, words: usize| start as u64 * 8..(start + words) as u64 * 8;
            let plane = move |bank| bytes(self.plane_position(bank, first), count);
            std::iter::once(bytes(record_start(first), count * RECORD_WORDS))
                .chain(banks.clone().map(plane))
        })
    }
}

#[inline]
fn segment_start(index: u32) -> usize {
    SLOTS_START + (index - index % SEGMENT_SLOTS) as usize * WORDS_PER_SLOT
}

#[inline]
fn record_start(index: u32) -> usize {
    segment_start(index) + (index % SEGMENT_SLOTS) as usize * RECORD_WORDS
}

#[inline]
fn set_bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = word.trailing_zeros() as usize;
        word &= word.wrapping_sub(1);
        (bit < 64).then_some(bit)
    })
}

//! What members and the keeper share of a cache: a flag on each chunk, and a few counts.
//!
//! A chunk that the keeper keeps has no hold. Readers take a view as of any object, and then look at
//! the flag. Once that is cleared no new reader stays, so the chunk is soon free.

use super::{Phase, Shared, Slot, State, Word};

/// A cache's own words, which lie in its scope's slot. Nothing else uses those of a scope that is
/// never sent.
#[derive(Clone, Copy)]
pub(crate) struct CacheWords<'a> {
    /// The id of the index's first level, or zero.
    pub root: &'a Word,
    pub hits: &'a Word,
    pub misses: &'a Word,
    /// Bits that members raise, for what is to be said only once.
    pub notes: &'a Word,
}

impl State {
    #[inline]
    pub(crate) fn is_cached(self) -> bool {
        self.0 & Self::CACHED != 0 && self.phase() == Phase::Sealed
    }
}

impl<'a> Slot<'a> {
    /// For the keeper, before anyone learns of the grant.
    pub(crate) fn mark_cached(self) {
        self.entry_count().write(0);
        self.state_word().set_bits(State::CACHED);
    }

    pub(crate) fn unmark_cached(self) {
        self.state_word().clear_bits(State::CACHED);
    }

    /// Of a chunk.
    #[inline]
    pub(crate) fn entry_count(self) -> &'a Word {
        self.link()
    }

    /// Of a cache's scope.
    #[inline]
    pub(crate) fn cache_words(self) -> CacheWords<'a> {
        CacheWords {
            root: self.offset_word(),
            hits: self.link(),
            misses: self.counter(),
            notes: self.len_word(),
        }
    }
}

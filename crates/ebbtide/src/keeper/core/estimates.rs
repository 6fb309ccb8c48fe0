//! Standing in for the kernel's figures, where it does not count a file's pages.

use super::{Host, Keeper, Millis};
use crate::sys::Abilities;

/// Longer than a member goes on using one reading of its headroom.
const READING_MS: Millis = 50;
/// The table's header, member records, dirty bits and group words, while they are few.
const HEADER_PAGES: u64 = 3;

/// Cold memory that has been granted, and that a reading of the headroom may have missed.
#[derive(Debug)]
pub(super) struct Backing {
    slot: u32,
    bytes: u64,
    done_at: Option<Millis>,
}

impl<H: Host> Keeper<'_, H> {
    /// For a new keeper.
    pub(crate) fn adapt_to(&mut self, abilities: Abilities) {
        self.abilities = abilities;
        if !abilities.punches_holes {
            self.space.keep_all();
        }
    }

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

    pub(super) fn note_backing(&mut self, slot: u32, bytes: u64) {
        if !self.abilities.counts_pages && bytes > 0 {
            self.backings.push(Backing { slot, bytes, done_at: None });
        }
    }

    /// How much of the arena any fresh reading of the headroom has seen.
    pub(super) fn settled_bytes(&mut self) -> u64 {
        let mut backings = std::mem::take(&mut self.backings);
        backings.retain_mut(|backing| {
            if !self.granted_slot(backing.slot).is_some_and(|slot| slot.state().is_unbacked()) {
                backing.done_at.get_or_insert(self.now);
            }
            backing.done_at.is_none_or(|at| self.now < at + READING_MS)
        });
        self.backings = backings;
        let unseen_bytes = self.backings.iter().map(|backing| backing.bytes).sum();
        self.space.committed_bytes().saturating_sub(unseen_bytes)
    }
}

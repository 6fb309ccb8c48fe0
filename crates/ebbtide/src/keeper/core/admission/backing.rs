//! What writers are still backing. It stands in for their reading of the arena's size, where the
//! kernel does not count a file's pages.

use super::super::host::{Host, Millis};
use super::super::memory::Memory;

/// Longer than a member goes on using one reading of its headroom.
const READING_MS: Millis = 50;

/// Cold memory that has been granted, and that a reading of the headroom may have missed.
#[derive(Debug)]
struct Backing {
    slot: u32,
    bytes: u64,
    done_at: Option<Millis>,
}

#[derive(Debug, Default)]
pub(in super::super) struct Backings(Vec<Backing>);

impl Backings {
    pub(super) fn note(&mut self, slot: u32, bytes: u64) {
        self.0.push(Backing { slot, bytes, done_at: None });
    }

    pub fn forget_seen(&mut self, memory: &Memory<'_, impl Host>) {
        self.0.retain_mut(|backing| {
            if !memory.granted_slot(backing.slot).is_some_and(|slot| slot.state().is_unbacked()) {
                backing.done_at.get_or_insert(memory.now);
            }
            backing.done_at.is_none_or(|at| memory.now < at + READING_MS)
        });
    }

    /// How much of the arena any fresh reading of the headroom has seen.
    pub(super) fn seen_bytes(&mut self, memory: &Memory<'_, impl Host>) -> u64 {
        self.forget_seen(memory);
        memory.space.committed_bytes().saturating_sub(self.0.iter().map(|b| b.bytes).sum())
    }
}

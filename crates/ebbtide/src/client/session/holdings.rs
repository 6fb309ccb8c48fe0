//! What this process holds. Its bits in the table follow these counts: set on the first hold of
//! a kind, cleared with the last.

use crate::table::Hold;

const CHUNK_SLOTS: usize = 256;

/// All of a slot's holds in one process are on the same generation.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Holding {
    counts: [u32; 2],
    /// Whether a child with no member record relies on these holds.
    pub covers_a_child: bool,
    /// The block's size if this process may recycle it, or else zero.
    pub recyclable_bytes: u64,
}

impl Holding {
    #[inline]
    pub(super) fn has(&self, hold: Hold) -> bool {
        self.counts[hold as usize] > 0
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.counts == [0, 0]
    }

    /// A count that reaches its limit stays there, which leaks rather than frees too soon.
    #[inline]
    pub(super) fn add(&mut self, hold: Hold) {
        self.counts[hold as usize] = self.counts[hold as usize].saturating_add(1);
    }

    #[inline]
    pub(super) fn remove(&mut self, hold: Hold) {
        let count = &mut self.counts[hold as usize];
        *count -= u32::from((1..u32::MAX).contains(count));
    }
}

/// Indexed by slot, in chunks, so that holding one late slot does not cost a table of all.
#[derive(Debug, Default)]
pub(super) struct Holdings {
    chunks: Vec<Option<Box<[Holding; CHUNK_SLOTS]>>>,
    /// The counts that belong to calls under way.
    confined: Vec<(u32, Hold)>,
}

#[cold]
fn new_chunk() -> Box<[Holding; CHUNK_SLOTS]> {
    Box::new([Holding::default(); CHUNK_SLOTS])
}

impl Holdings {
    #[inline(always)]
    pub(super) fn entry(&mut self, slot: u32) -> &mut Holding {
        let (chunk, position) = (slot as usize / CHUNK_SLOTS, slot as usize % CHUNK_SLOTS);
        if chunk >= self.chunks.len() {
            self.grow_to(chunk);
        }
        &mut self.chunks[chunk].get_or_insert_with(new_chunk)[position]
    }

    #[cold]
    fn grow_to(&mut self, chunk: usize) {
        self.chunks.resize_with(chunk + 1, || None);
    }

    #[inline]
    pub(super) fn confine(&mut self, slot: u32, hold: Hold) {
        self.confined.push((slot, hold));
    }

    #[inline]
    pub(super) fn unconfine(&mut self, slot: u32, hold: Hold) {
        if let Some(position) = self.confined.iter().rposition(|entry| *entry == (slot, hold)) {
            self.confined.swap_remove(position);
        }
    }

    /// Before a fork: leaves only the counts that the child inherits, and returns the others.
    pub(super) fn set_aside_confined(&mut self) -> Vec<(u32, Hold)> {
        let confined = std::mem::take(&mut self.confined);
        confined.iter().for_each(|(slot, hold)| self.entry(*slot).remove(*hold));
        confined
    }

    /// After a fork, in the parent.
    pub(super) fn restore_confined(&mut self, confined: Vec<(u32, Hold)>) {
        confined.iter().for_each(|(slot, hold)| self.entry(*slot).add(*hold));
        self.confined = confined;
    }

    /// After a fork, in the child. The parent's blocks are not for it to recycle.
    pub(super) fn forget_blocks(&mut self) {
        let holdings = self.chunks.iter_mut().flatten().flat_map(|chunk| chunk.iter_mut());
        holdings
            .filter(|holding| holding.recyclable_bytes > 0)
            .for_each(|h| h.recyclable_bytes = 0);
    }

    /// Visits each slot and kind of hold that this process has.
    pub(super) fn for_each(&mut self, mut visit: impl FnMut(u32, Hold, &mut Holding)) {
        for (first, chunk) in (0..).step_by(CHUNK_SLOTS).zip(&mut self.chunks) {
            for (slot, holding) in
                (first..).zip(chunk.iter_mut().flat_map(|chunk| chunk.iter_mut()))
            {
                for hold in [Hold::Ref, Hold::View] {
                    if holding.has(hold) {
                        visit(slot, hold, holding);
                    }
                }
            }
        }
    }
}

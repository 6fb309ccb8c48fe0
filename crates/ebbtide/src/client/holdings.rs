//! What this process holds. Its bits in the table follow these counts: set on the first hold of
//! a kind, cleared with the last.

use crate::table::Hold;

const CHUNK_SLOTS: usize = 256;

/// All of a slot's holds in one process are on the same generation.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Holding {
    counts: [u32; 2],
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
}

impl Holdings {
    #[inline]
    pub(super) fn entry(&mut self, slot: u32) -> &mut Holding {
        let (chunk, position) = (slot as usize / CHUNK_SLOTS, slot as usize % CHUNK_SLOTS);
        if chunk >= self.chunks.len() {
            self.chunks.resize_with(chunk + 1, || None);
        }
        &mut self.chunks[chunk].get_or_insert_with(|| Box::new([Holding::default(); CHUNK_SLOTS]))
            [position]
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

//! From a key to its record: a chain of hash tables, each twice the size of the one before.
//!
//! A key takes the first vacant cell of its window in the first level that has one. One swap fills
//! a cell, and none is ever emptied, so a search ends at an empty one. A cell is only a hint: the
//! record has the whole key, and its chunk says whose it is. It is vacant again once its chunk has
//! gone, or its writer gave up.

use std::sync::Arc;

use super::super::session::Session;
use super::chunk::{Chunk, Key, LINE_BYTES, Record};
use crate::Result;
use crate::table::{ObjectId, Shared, Word};
use crate::units::{low_half, to_usize};

const FIRST_LEVEL_BYTES: usize = 16 << 10;
/// A level is more than half full before a window of this many cells is.
const WINDOW_CELLS: usize = 32;
/// More than any memory could hold. It bounds a chain that was damaged into a circle.
const MAX_LEVELS: usize = 32;

const TAG_BITS: u32 = 17;
const LINE_BITS: u32 = 17;
const GENERATION_BITS: u32 = 8;
/// Records start within this much of their chunk.
pub(super) const REACH_BYTES: usize = LINE_BYTES << LINE_BITS;

/// From the low bits up: a tag from the key, the record's line, and the chunk's generation and slot.
#[derive(Clone, Copy)]
struct Cell(u64);

fn low_bits(value: u64, count: u32) -> u64 {
    value & ((1 << count) - 1)
}

impl Cell {
    fn of(key: Key, record: &Record) -> Self {
        let id = record.chunk.id();
        let chunk =
            u64::from(id.slot()) << GENERATION_BITS | low_bits(id.generation(), GENERATION_BITS);
        let place = chunk << LINE_BITS | (record.start / LINE_BYTES) as u64;
        Self(place << TAG_BITS | low_bits(key[0], TAG_BITS))
    }

    /// `None` if the chunk has gone. With so little of the generation, it may be any later chunk.
    #[inline]
    fn chunk(self, session: &Session) -> Option<ObjectId> {
        let chunk = self.0 >> (TAG_BITS + LINE_BITS);
        let slot = low_half(chunk >> GENERATION_BITS);
        let state = session.table().backed_slot(slot)?.state();
        let is_same = low_bits(state.generation() ^ chunk, GENERATION_BITS) == 0;
        (is_same && state.is_cached()).then(|| ObjectId::new(slot, state.generation()))
    }

    #[inline]
    fn record(self, index: Index<'_>, key: Key) -> Option<Record> {
        (low_bits(self.0 ^ key[0], TAG_BITS) == 0).then_some(())?;
        let start = to_usize(low_bits(self.0 >> TAG_BITS, LINE_BITS)) * LINE_BYTES;
        Record::at(index.own_chunk(self.chunk(index.session)?)?, start, key)
    }
}

#[inline]
fn window(level: &Chunk, key: Key) -> &[Word] {
    let cells = level.cells();
    &cells[to_usize(key[1]) % (cells.len() - WINDOW_CELLS)..][..WINDOW_CELLS]
}

/// What came of trying to give a key a cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Entered {
    Yes,
    /// It has an entry, or one that is being written.
    Already,
    NoRoom,
}

#[derive(Clone, Copy)]
pub(super) struct Index<'a> {
    pub session: &'a Arc<Session>,
    /// The id of its scope.
    pub cache: ObjectId,
    pub root: &'a Word,
}

impl Index<'_> {
    #[inline]
    fn own_chunk(self, id: ObjectId) -> Option<Chunk> {
        Chunk::view(self.session, id).filter(|chunk| chunk.has_entries_of(self.cache))
    }

    #[inline]
    pub(super) fn levels(self) -> impl Iterator<Item = Chunk> {
        let mut next = self.root.get();
        let follow = move |_| {
            Chunk::view(self.session, ObjectId(next)).inspect(|level| next = level.next().get())
        };
        (0..MAX_LEVELS).map_while(follow)
    }

    /// A record that is whole, or is being written.
    #[inline]
    pub(super) fn find(self, key: Key) -> Option<Record> {
        for level in self.levels() {
            for word in window(&level, key) {
                let cell = Some(Cell(word.get())).filter(|cell| cell.0 != 0)?;
                match cell.record(self, key) {
                    Some(record) if record.is_whole() || !record.is_abandoned() => {
                        return Some(record);
                    }
                    _ => {}
                }
            }
        }
        None
    }

    /// Gives `record` a cell. Without one, it only sees to it that there is a cell to give.
    /// `add_level` makes a level of so many bytes, and `discard` ends one that came too late.
    pub(super) fn enter(
        self,
        key: Key,
        record: Option<&Record>,
        add_level: impl Fn(usize) -> Result<Option<Chunk>>,
        discard: impl Fn(ObjectId),
    ) -> Result<Entered> {
        let mut last: Option<Chunk> = None;
        for _ in 0..2 * MAX_LEVELS {
            let link = last.as_ref().map_or(self.root, Chunk::next);
            let seen = link.get();
            if let Some(level) = Chunk::view(self.session, ObjectId(seen)) {
                if let Some(entered) = self.enter_in(&level, key, record) {
                    return Ok(entered);
                }
                last = Some(level);
                continue;
            }
            let bytes = last.as_ref().map_or(FIRST_LEVEL_BYTES, |level| 2 * level.bytes());
            let Some(id) = add_level(bytes)?.map(|level| level.id()) else { break };
            if !link.swap_if(seen, id.0) {
                discard(id);
            }
        }
        Ok(Entered::NoRoom)
    }

    /// `None` if the key's window is full. Those who race for a key meet at the same cell.
    fn enter_in(self, level: &Chunk, key: Key, record: Option<&Record>) -> Option<Entered> {
        for word in window(level, key) {
            loop {
                let cell = Cell(word.get());
                match cell.record(self, key) {
                    Some(known) if !known.is_abandoned() => return Some(Entered::Already),
                    None if cell.0 != 0 && cell.chunk(self.session).is_some() => break,
                    _ if record.is_none_or(|new| word.swap_if(cell.0, Cell::of(key, new).0)) => {
                        return Some(Entered::Yes);
                    }
                    _ => {}
                }
            }
        }
        None
    }

    /// The chunks that have entries, each once. This reads every cell.
    pub(super) fn chunks(self) -> Vec<ObjectId> {
        let mut chunks = std::collections::BTreeSet::new();
        for level in self.levels() {
            let cells = level.cells().iter().map(|word| Cell(word.get()));
            chunks.extend(cells.filter(|cell| cell.0 != 0).filter_map(|c| c.chunk(self.session)));
        }
        chunks.into_iter().filter(|id| self.own_chunk(*id).is_some()).collect()
    }
}

//! When each piece of warm memory was last used.
//!
//! Pieces are not merged across times, or a small busy block would keep its large idle
//! neighbour young for ever.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::super::host::Millis;
use super::super::runs::{overlap, size};

#[derive(Debug, Default)]
pub(super) struct Ages {
    /// Start to end and time.
    pieces: BTreeMap<u64, (u64, Millis)>,
    by_time: BTreeSet<(Millis, u64)>,
    bytes_by_time: BTreeMap<Millis, u64>,
    bytes: u64,
}

impl Ages {
    pub(super) fn len(&self) -> usize {
        self.pieces.len()
    }

    pub(super) fn insert(&mut self, piece: Range<u64>, used_at: Millis) {
        if !piece.is_empty() {
            self.pieces.insert(piece.start, (piece.end, used_at));
            self.by_time.insert((used_at, piece.start));
            *self.bytes_by_time.entry(used_at).or_default() += size(&piece);
            self.bytes += size(&piece);
        }
    }

    /// Forgets `range`, and returns how many of its bytes were last used when.
    pub(super) fn remove(&mut self, range: &Range<u64>) -> Vec<(u64, Millis)> {
        let mut removed = Vec::new();
        while let Some((&start, &(end, used_at))) = self.pieces.range(..range.end).next_back()
            && end > range.start
            && !range.is_empty()
        {
            self.pieces.remove(&start);
            self.by_time.remove(&(used_at, start));
            self.bytes -= end - start;
            match self.bytes_by_time.get_mut(&used_at) {
                Some(bytes) if *bytes > end - start => *bytes -= end - start,
                _ => _ = self.bytes_by_time.remove(&used_at),
            }
            self.insert(start..range.start, used_at);
            self.insert(range.end..end, used_at);
            removed.push((size(&overlap(&(start..end), range)), used_at));
        }
        removed
    }

    pub(super) fn oldest(&self) -> Option<(Range<u64>, Millis)> {
        let (used_at, start) = *self.by_time.first()?;
        Some((start..self.pieces.get(&start)?.0, used_at))
    }

    pub(super) fn starts_newest_first(&self) -> impl Iterator<Item = u64> {
        self.by_time.iter().rev().map(|(_, start)| *start)
    }

    pub(super) fn bytes_unused_since(&self, time: Millis) -> u64 {
        self.bytes - self.bytes_by_time.range(time + 1..).map(|(_, bytes)| bytes).sum::<u64>()
    }
}

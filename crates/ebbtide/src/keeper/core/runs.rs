//! A set of byte ranges that merges neighbours and finds one by size.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Debug, Default)]
pub(super) struct Runs {
    ends: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
    bytes: u64,
}

pub(super) fn size(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

/// The whole units inside `range`; possibly empty.
pub(super) fn inner(range: &Range<u64>, unit: u64) -> Range<u64> {
    let start = range.start.next_multiple_of(unit);
    start..(range.end - range.end % unit).max(start)
}

/// The units that `range` touches.
pub(super) fn outer(range: &Range<u64>, unit: u64) -> Range<u64> {
    range.start - range.start % unit..range.end.next_multiple_of(unit)
}

pub(super) fn overlap(a: &Range<u64>, b: &Range<u64>) -> Range<u64> {
    a.start.max(b.start)..a.end.min(b.end)
}

/// In order, with neighbours as one.
pub(super) fn merged(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let continues = last.end == next.start;
        last.end = if continues { next.end } else { last.end };
        continues
    });
    ranges
}

impl Runs {
    pub(super) fn len(&self) -> usize {
        self.ends.len()
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.ends.iter().map(|(start, end)| *start..*end)
    }

    pub(super) fn containing(&self, at: u64) -> Option<Range<u64>> {
        let (start, end) = self.ends.range(..=at).next_back()?;
        (at < *end).then_some(*start..*end)
    }

    pub(super) fn largest(&self) -> Option<Range<u64>> {
        self.by_size.last().map(|(bytes, start)| *start..start + bytes)
    }

    /// An aligned start for `bytes`, in about the smallest run that has room.
    pub(super) fn best_fit(&self, bytes: u64, alignment: u64) -> Option<u64> {
        let snug = self.by_size.range((bytes, 0)..).take(16);
        let certain = self.by_size.range((bytes + alignment, 0)..).take(1);
        snug.chain(certain).find_map(|(run_bytes, start)| {
            let aligned = start.next_multiple_of(alignment);
            (aligned + bytes <= start + run_bytes).then_some(aligned)
        })
    }

    /// The parts of `range` that are not in the set.
    pub(super) fn gaps(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut gaps = Vec::new();
        let mut at = self.containing(range.start).map_or(range.start, |run| run.end);
        for (start, end) in self.ends.range(at.min(range.end)..range.end) {
            gaps.push(at..*start);
            at = *end;
        }
        gaps.push(at..range.end);
        gaps.retain(|gap| !gap.is_empty());
        gaps
    }

    /// The parts of `range` that are in the set, last first.
    pub(super) fn parts(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let runs = self.ends.range(..range.end).rev();
        runs.map(|(start, end)| overlap(&(*start..*end), range)).take_while(|part| !part.is_empty())
    }

    /// `range` must not overlap the set.
    pub(super) fn insert(&mut self, mut range: Range<u64>) {
        if range.is_empty() {
            return;
        }
        for neighbour in [range.start.checked_sub(1), Some(range.end)] {
            if let Some(run) = neighbour.and_then(|at| self.containing(at)) {
                self.unlist(&run);
                range = run.start.min(range.start)..run.end.max(range.end);
            }
        }
        self.list(range);
    }

    pub(super) fn remove(&mut self, range: &Range<u64>) {
        while let Some((&start, &end)) = self.ends.range(..range.end).next_back()
            && end > range.start
            && !range.is_empty()
        {
            self.unlist(&(start..end));
            self.list(start..range.start);
            self.list(range.end..end);
        }
    }

    fn list(&mut self, run: Range<u64>) {
        if !run.is_empty() {
            self.ends.insert(run.start, run.end);
            self.by_size.insert((size(&run), run.start));
            self.bytes += size(&run);
        }
    }

    fn unlist(&mut self, run: &Range<u64>) {
        self.ends.remove(&run.start);
        self.by_size.remove(&(size(run), run.start));
        self.bytes -= size(run);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rangemap::RangeSet;

    use super::*;

    proptest! {
        #[test]
        fn agrees_with_rangemap(steps in prop::collection::vec((any::<bool>(), 0..200u64, 1..40u64), 0..60)) {
            let (mut runs, mut model) = (Runs::default(), RangeSet::new());
            for (insert, start, bytes) in steps {
                let range = start..start + bytes;
                let gaps = runs.gaps(&range);
                prop_assert_eq!(&gaps, &model.gaps(&range).collect::<Vec<_>>());
                let parts = model.overlapping(&range).rev().map(|run| overlap(run, &range));
                prop_assert!(runs.parts(&range).eq(parts));
                if insert {
                    gaps.into_iter().for_each(|gap| runs.insert(gap));
                    model.insert(range);
                } else {
                    runs.remove(&range);
                    model.remove(range);
                }
                prop_assert!(runs.iter().eq(model.iter().cloned()));
                prop_assert_eq!(runs.bytes(), model.iter().map(size).sum::<u64>());
                let fit = runs.best_fit(bytes, 1);
                prop_assert_eq!(fit.is_some(), model.iter().any(|run| size(run) >= bytes));
            }
        }
    }
}

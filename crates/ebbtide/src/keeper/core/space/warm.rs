//! Warm memory, and who pays for it.
//!
//! A page is charged to the cgroup that backed it for as long as it is backed. Were it reused by
//! another, one container could be killed for what a second one holds.

use std::collections::BTreeMap;
use std::ops::Range;

use super::super::runs::{Runs, size};
use crate::protocol::Payer;

#[derive(Debug, Default)]
pub(super) struct Warm {
    all: Runs,
    by_payer: BTreeMap<Payer, Runs>,
}

impl Warm {
    pub(super) fn all(&self) -> &Runs {
        &self.all
    }

    pub(super) fn of(&self, payer: Payer) -> Option<&Runs> {
        self.by_payer.get(&payer)
    }

    /// Whether any of `range` is warm at another's expense.
    pub(super) fn is_foreign(&self, range: &Range<u64>, payer: Payer) -> bool {
        let bytes_in = |runs: &Runs| runs.parts(range).map(|part| size(&part)).sum::<u64>();
        bytes_in(&self.all) > self.of(payer).map_or(0, bytes_in)
    }

    pub(super) fn insert(&mut self, range: Range<u64>, payer: Payer) {
        if !range.is_empty() {
            self.all.insert(range.clone());
            self.by_payer.entry(payer).or_default().insert(range);
        }
    }

    pub(super) fn remove(&mut self, range: &Range<u64>) {
        self.all.remove(range);
        self.by_payer.retain(|_, runs| {
            runs.remove(range);
            runs.bytes() > 0
        });
    }
}

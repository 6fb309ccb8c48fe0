//! When to trim the keeper's own heap. An allocator keeps what is freed, so the records of a
//! million objects would otherwise outlast them.

use super::host::Millis;

/// About a MiB of heap.
const LEAST_FALL: u64 = 4096;
const PAUSE_MS: Millis = 1_000;

#[derive(Debug, Default)]
pub(super) struct Heap {
    /// Since the last trim.
    most_records: u64,
    next_trim: Millis,
}

impl Heap {
    pub(super) fn note(&mut self, records: u64) {
        self.most_records = self.most_records.max(records);
    }

    /// A trim walks the whole heap, so it has to be worth a part of that.
    pub(super) fn is_due_for_trim(&mut self, now: Millis, records: u64) -> bool {
        let fall = self.most_records.saturating_sub(records);
        let is_due = self.next_trim <= now && fall >= LEAST_FALL.max(records / 8);
        if is_due {
            *self = Self { most_records: records, next_trim: now + PAUSE_MS };
        }
        is_due
    }
}

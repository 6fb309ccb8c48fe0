//! Following a process's private memory, at a small cost.
//!
//! Copying an inherited page changes no figure that is cheap to read, but it does take a fault that
//! adds nothing to the resident size. So the costly look waits until there have been many of those.

use ebbtide::internal::page_bytes;

use crate::figures::Figure;
use crate::sheet::Sheet;
use crate::usage::{Resident, cpu_time, minor_faults, now, private_bytes};

const MIB: u64 = 1 << 20;
/// More than an interpreter copies of itself.
const NOTABLE_BYTES: u64 = 24 * MIB;
/// By then a process has the memory that it needs for a batch.
const WARM_UP_BATCHES: u64 = 2;
/// After a look, this many times as long passes before the next: if it found growth, and if not.
const REST_WHILE_GROWING: u64 = 20;
const REST: u64 = 500;
const USUAL_LOOK_NANOS: u64 = 10_000_000;

pub(crate) struct Growth {
    /// Zero unless it is a forked worker.
    inherited_bytes: u64,
    copied_bytes: u64,
    resident: Resident,
    faults: u64,
    /// The most that can have been copied since the last look.
    doubt_bytes: u64,
    looked_at: u64,
    look_time: u64,
    is_growing: bool,
    /// The anonymous memory after warming up.
    warm_bytes: Option<u64>,
    /// The same at two later counts of batches, of which the second is at least twice the first.
    marks: [(u64, u64); 2],
    /// The most that it has gained between two updates, since warming up.
    jump_bytes: u64,
}

impl Growth {
    pub(crate) fn new(is_forked: bool) -> Self {
        let resident = Resident::of("self").unwrap_or_default();
        Self {
            inherited_bytes: if is_forked { resident.anonymous_bytes } else { 0 },
            copied_bytes: 0,
            resident,
            faults: minor_faults(),
            doubt_bytes: 0,
            looked_at: now(),
            look_time: USUAL_LOOK_NANOS,
            is_growing: true,
            warm_bytes: None,
            marks: Default::default(),
            jump_bytes: 0,
        }
    }

    /// After 2, 3, 4, 6, 8, 12 and so on, so that even a short run shows whether growth is steady.
    pub(crate) fn is_due(batches: u64) -> bool {
        batches >= WARM_UP_BATCHES && batches >> batches.trailing_zeros() <= 3
    }

    /// Writes the figures on `sheet`, and returns the growth of both kinds.
    pub(crate) fn update(&mut self, sheet: &Sheet, is_last: bool) -> u64 {
        let Some(resident) = Resident::of("self") else { return 0 };
        let (faults, bytes) = (minor_faults(), resident.anonymous_bytes);
        let faulted_bytes = faults.saturating_sub(self.faults) * page_bytes();
        let gained_bytes = resident.all_bytes.saturating_sub(self.resident.all_bytes);
        self.doubt_bytes += faulted_bytes.saturating_sub(gained_bytes);
        if self.warm_bytes.is_some() {
            self.jump_bytes =
                self.jump_bytes.max(bytes.saturating_sub(self.resident.anonymous_bytes));
        }
        (self.faults, self.resident) = (faults, resident);
        if self.inherited_bytes > 0 && self.is_worth_a_look(is_last) {
            self.look();
        }

        let batches = sheet.get(Figure::Batches);
        if batches >= WARM_UP_BATCHES && self.warm_bytes.is_none() {
            (self.warm_bytes, self.marks) = (Some(bytes), [(batches, bytes); 2]);
        } else if batches >= 2 * self.marks[1].0 {
            self.marks = [self.marks[1], (batches, bytes)];
        }
        let since = |then: u64| self.warm_bytes.map_or(0, |_| bytes.saturating_sub(then));
        let grown_bytes = since(self.warm_bytes.unwrap_or(0));
        let shared_bytes = self.inherited_bytes - self.copied_bytes;
        sheet.set(Figure::PrivateBytes, bytes.saturating_sub(shared_bytes));
        sheet.set(Figure::ResidentBytes, bytes);
        sheet.set(Figure::CopiedBytes, self.copied_bytes);
        sheet.set(Figure::GrownBytes, grown_bytes);
        sheet.set(Figure::JumpBytes, self.jump_bytes);
        sheet.set(Figure::LateGrownBytes, since(self.marks[0].1));
        self.copied_bytes + grown_bytes
    }

    fn is_worth_a_look(&self, is_last: bool) -> bool {
        let has_rested = |factor| now() - self.looked_at >= factor * self.look_time;
        let enough_bytes =
            if self.copied_bytes < NOTABLE_BYTES { NOTABLE_BYTES } else { self.copied_bytes / 16 };
        let is_suspect = self.is_growing && self.doubt_bytes >= enough_bytes;
        (is_suspect && (is_last || has_rested(REST_WHILE_GROWING)))
            || (self.doubt_bytes >= MIB && has_rested(REST))
    }

    fn look(&mut self) {
        let (began_at, began_cpu) = (now(), cpu_time());
        if let Some(private_bytes) = private_bytes() {
            let shared_bytes = self.resident.anonymous_bytes.saturating_sub(private_bytes);
            // Pages also stop being shared when the parent changes or frees its own.
            let most_bytes = private_bytes.min(self.copied_bytes + 2 * self.doubt_bytes);
            let copied_bytes = self.inherited_bytes.saturating_sub(shared_bytes).min(most_bytes);
            self.is_growing = copied_bytes >= self.copied_bytes + self.doubt_bytes / 4;
            self.copied_bytes = copied_bytes;
        }
        (self.doubt_bytes, self.looked_at) = (0, now());
        self.look_time = (self.looked_at - began_at).min(cpu_time() - began_cpu);
    }
}

//! How long warm memory is kept, learned from demand that comes back.
//!
//! Memory that expires leaves a *ghost*. When cold memory is then needed, or old warm memory is
//! reused, the demand has returned after a gap, and a *lesson* says to keep that much for twice
//! the gap. Each return teaches anew, and lessons that are not repeated fade.
//!
//! The keeper and `run --ray` both use it, and the second has no standard library.

#![no_std]

extern crate alloc;

use alloc::collections::VecDeque;

/// A time on a monotonic clock, or a duration.
pub type Millis = u64;

const BASE_MS: Millis = 2_000;
/// Just under the promised minute, since a release is noticed and acted on a tick late.
const LONGEST_MS: Millis = 59_000;
const FADE_MS: Millis = 300_000;
/// Ghosts and lessons this close in time count as one, which bounds their number.
const MERGE_MS: Millis = 500;

#[derive(Debug)]
struct Ghost {
    used_at: Millis,
    bytes: u64,
}

/// Since `began`, `bytes` of the memory that was idle then has been wanted again.
#[derive(Debug)]
struct Lesson {
    began: Millis,
    bytes: u64,
    keep_ms: Millis,
}

/// What has been learned of one store.
#[derive(Debug)]
pub struct Retention {
    base_ms: Millis,
    learns: bool,
    ghosts: VecDeque<Ghost>,
    lessons: VecDeque<Lesson>,
}

impl Retention {
    /// Keeps memory for `fixed_ms`, or with `None` learns how long.
    pub fn new(fixed_ms: Option<Millis>) -> Self {
        let (ghosts, lessons) = Default::default();
        let mut retention = Self { base_ms: 0, learns: false, ghosts, lessons };
        retention.set(fixed_ms);
        retention
    }

    /// Whether it was set to keep memory for longer than the default.
    pub fn is_set_long(&self) -> bool {
        self.base_ms > BASE_MS
    }

    /// As in [`Self::new`].
    pub fn set(&mut self, fixed_ms: Option<Millis>) {
        (self.base_ms, self.learns) = (fixed_ms.unwrap_or(BASE_MS), fixed_ms.is_none());
        if !self.learns {
            self.forget();
        }
    }

    /// How long all freed memory is kept.
    pub fn base_ms(&self) -> Millis {
        self.base_ms
    }

    /// How much may stay once it has been idle for `idle_ms`, which is past the base time.
    pub fn allowance_bytes(&self, now: Millis, idle_ms: Millis) -> u64 {
        let fresh = self.lessons.iter().filter(|lesson| now < lesson.began + FADE_MS);
        let lasting = fresh.filter(|lesson| idle_ms < lesson.keep_ms);
        lasting.map(|lesson| lesson.bytes).max().unwrap_or(0)
    }

    /// Warm memory has been returned.
    pub fn note_expired(&mut self, bytes: u64, used_at: Millis) {
        match self.ghosts.back_mut() {
            Some(last) if last.used_at.abs_diff(used_at) < MERGE_MS => last.bytes += bytes,
            _ => self.ghosts.push_back(Ghost { used_at, bytes }),
        }
        self.ghosts.retain(|ghost| used_at < ghost.used_at + LONGEST_MS);
    }

    /// Memory has had to be backed.
    pub fn note_cold(&mut self, now: Millis, mut bytes: u64) {
        while bytes > 0
            && let Some(Ghost { used_at, bytes: ghost_bytes }) = self.ghosts.pop_back()
        {
            let returned = bytes.min(ghost_bytes);
            self.note_reused(now, returned, used_at);
            bytes -= returned;
            if returned < ghost_bytes {
                self.ghosts.push_back(Ghost { used_at, bytes: ghost_bytes - returned });
            }
        }
    }

    /// Warm memory is in use again.
    pub fn note_reused(&mut self, now: Millis, bytes: u64, used_at: Millis) {
        let gap_ms = now.saturating_sub(used_at);
        if !self.learns || !(BASE_MS..=LONGEST_MS).contains(&gap_ms) {
            return;
        }
        self.lessons.retain(|lesson| now < lesson.began + FADE_MS);
        let same_round = |lesson: &Lesson| lesson.began > used_at || now < lesson.began + MERGE_MS;
        if !self.lessons.back().is_some_and(same_round) {
            self.lessons.push_back(Lesson { began: now, bytes: 0, keep_ms: 0 });
        }
        for lesson in self.lessons.iter_mut().filter(|lesson| same_round(lesson)) {
            lesson.bytes += bytes;
            lesson.keep_ms = lesson.keep_ms.max((2 * gap_ms).min(LONGEST_MS));
        }
    }

    /// Drops all that was learned.
    pub fn forget(&mut self) {
        self.ghosts.clear();
        self.lessons.clear();
    }
}

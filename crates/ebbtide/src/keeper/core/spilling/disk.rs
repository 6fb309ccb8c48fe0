//! The spill file's extent map.

use std::ops::Range;
use std::time::Duration;

use super::super::host::{Millis, Transfer};
use super::super::runs::size;
use super::super::space::Space;
use crate::Retain;
use crate::protocol::{DiskFault, Payer};

/// Writing over a freed extent is faster than punching it and allocating another.
const KEEP_FREED: Retain = Retain::For(Duration::from_secs(1));
const RETRY_MS: Millis = 500;
const LONGEST_RETRY_MS: Millis = 30_000;

#[derive(Debug)]
pub(super) struct Disk {
    space: Space,
    pub limit_bytes: u64,
    /// The last write's failure, and when to try again.
    failure: Option<(DiskFault, Millis)>,
    punches_running: u64,
    /// When to punch all that is free again, since a punch has failed.
    next_punch: Option<Millis>,
    punch_pause_ms: Millis,
}

impl Disk {
    pub(super) fn new(file_bytes: u64, page_bytes: u64) -> Self {
        let space = Space::new(file_bytes - file_bytes % page_bytes, page_bytes, KEEP_FREED);
        Self {
            space,
            limit_bytes: u64::MAX,
            failure: None,
            punches_running: 0,
            next_punch: None,
            punch_pause_ms: 0,
        }
    }

    /// An extent of whole pages for `bytes`.
    pub(super) fn place(&mut self, now: Millis, bytes: u64) -> Result<Range<u64>, DiskFault> {
        if let Some((fault, _)) = self.failure.filter(|(_, retry_at)| now < *retry_at) {
            return Err(fault);
        }
        let (page_bytes, payer) = (self.space.page_bytes(), Payer::default());
        let bytes = bytes.next_multiple_of(page_bytes);
        let start = self.space.find_warm(bytes, page_bytes, payer);
        let start = start.or_else(|| self.space.find_free(bytes, page_bytes, payer));
        let extent = start.map(|start| start..start + bytes).filter(|extent| {
            let cold_bytes: u64 = self.space.cold_pages(extent).iter().map(size).sum();
            self.space.committed_bytes() + cold_bytes <= self.limit_bytes
        });
        let Some(extent) = extent else {
            self.trim();
            let full = DiskFault::Limit { bytes: self.limit_bytes.min(self.space.arena_bytes()) };
            return Err(if self.is_punching() { DiskFault::Busy } else { full });
        };
        self.space.take(now, &extent);
        Ok(extent)
    }

    pub(super) fn free(&mut self, now: Millis, extent: Range<u64>) {
        self.space.give_back(extent, now, Payer::default());
    }

    pub(super) fn note_write(&mut self, now: Millis, fault: Option<DiskFault>) {
        self.failure = fault.map(|fault| (fault, now + RETRY_MS));
    }

    pub(super) fn failure(&self) -> Option<DiskFault> {
        self.failure.map(|(fault, _)| fault)
    }

    pub(super) fn expire(&mut self, now: Millis) {
        self.space.expire(now);
        if self.next_punch.take_if(|due| *due <= now).is_some() {
            self.space.fence_cold(self.space.reach());
        }
    }

    pub(super) fn trim(&mut self) {
        self.space.evict(u64::MAX);
    }

    pub(super) fn is_punching(&self) -> bool {
        self.punches_running > 0 || !self.space.to_punch().is_empty()
    }

    pub(super) fn start_punch(&mut self) -> Option<Transfer> {
        let holes = self.space.take_punches();
        self.punches_running += u64::from(!holes.is_empty());
        (!holes.is_empty()).then_some(Transfer::Punch(holes))
    }

    pub(super) fn punched(&mut self, now: Millis, holes: Vec<Range<u64>>, has_failed: bool) {
        self.punches_running -= 1;
        if has_failed && self.next_punch.is_none() {
            self.punch_pause_ms = (2 * self.punch_pause_ms).clamp(RETRY_MS, LONGEST_RETRY_MS);
            self.next_punch = Some(now + self.punch_pause_ms);
        } else if self.next_punch.is_none() {
            self.punch_pause_ms = 0;
        }
        holes.into_iter().for_each(|hole| self.space.punched(hole));
    }
}

//! The spill file's extent map, and the work that the host does on that file.

use std::ops::Range;
use std::time::Duration;

use super::Millis;
use super::runs::{merged, size};
use super::space::Space;
use crate::Retain;
use crate::protocol::{DiskFault, Payer};

/// Writing over a freed extent is faster than punching it and allocating another.
const KEEP_FREED: Retain = Retain::For(Duration::from_secs(1));
const RETRY_MS: Millis = 500;
const LONGEST_RETRY_MS: Millis = 30_000;

/// The host hands each back to [`super::Keeper::transferred`], in any order.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transfer {
    /// Writes nothing if the memory still has the `known` checksum of what the file has there.
    Write {
        slot: u32,
        memory: Range<u64>,
        file_offset: u64,
        known: Option<u64>,
    },
    Read {
        slot: u32,
        memory: Range<u64>,
        file_offset: u64,
    },
    Peek {
        serial: u64,
        file: Range<u64>,
    },
    Punch(Vec<Range<u64>>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Transferred {
    /// Of what was written or read.
    pub checksum: u64,
    /// What was peeked at.
    pub bytes: Vec<u8>,
}

#[derive(Debug)]
pub(super) struct Disk {
    space: Space,
    pub limit_bytes: u64,
    to_punch: Vec<Range<u64>>,
    /// The last write's failure, and when to try again.
    failure: Option<(DiskFault, Millis)>,
    /// Nothing beyond this offset has ever been written.
    reach: u64,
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
            to_punch: Vec::new(),
            failure: None,
            reach: 0,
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
        self.reach = self.reach.max(extent.end);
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
        self.space.expire(now, &mut self.to_punch);
        if self.next_punch.take_if(|due| *due <= now).is_some() {
            self.space.fence_cold(self.reach, &mut self.to_punch);
        }
    }

    pub(super) fn trim(&mut self) {
        self.space.evict(u64::MAX, &mut self.to_punch);
    }

    pub(super) fn is_punching(&self) -> bool {
        self.punches_running > 0 || !self.to_punch.is_empty()
    }

    pub(super) fn start_punch(&mut self) -> Option<Transfer> {
        let holes = merged(std::mem::take(&mut self.to_punch));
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

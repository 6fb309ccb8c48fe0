//! The spill file's extent map, and the work that the host does on that file.

use std::ops::Range;
use std::time::Duration;

use super::Millis;
use super::runs::size;
use super::space::Space;
use crate::Retain;
use crate::protocol::{DiskFault, Payer};

/// Writing over a freed extent is faster than punching it and allocating another.
const KEEP_FREED: Retain = Retain::For(Duration::from_secs(1));
const RETRY_MS: Millis = 500;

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
    pub to_punch: Vec<Range<u64>>,
    /// The last write's failure, and when to try again.
    failure: Option<(DiskFault, Millis)>,
}

impl Disk {
    pub(super) fn new(file_bytes: u64, page_bytes: u64) -> Self {
        let space = Space::new(file_bytes - file_bytes % page_bytes, page_bytes, KEEP_FREED);
        Self { space, limit_bytes: u64::MAX, to_punch: Vec::new(), failure: None }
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
        self.space.expire(now, &mut self.to_punch);
    }

    pub(super) fn trim(&mut self) {
        self.space.evict(u64::MAX, &mut self.to_punch);
    }

    pub(super) fn is_punching(&self) -> bool {
        self.space.returning_bytes() > 0
    }

    pub(super) fn punched(&mut self, holes: Vec<Range<u64>>) {
        holes.into_iter().for_each(|hole| self.space.punched(hole));
    }
}

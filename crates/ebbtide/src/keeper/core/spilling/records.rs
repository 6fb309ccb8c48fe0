//! Which objects have a place on disk, and how far each has got.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::super::host::{Host, Millis};
use super::super::memory::Memory;
use super::disk::Disk;
use crate::protocol::DiskFault;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// Being written.
    Leaving,
    /// Being written, but wanted again, so that the copy cannot be trusted.
    Staying,
    Away,
    /// Being read into a new block.
    Returning,
    /// In memory, and on disk too.
    Copied,
}

#[derive(Debug)]
pub(in super::super) struct Record {
    pub(super) stage: Stage,
    pub extent: Range<u64>,
    /// Of the block, as far as the object uses it.
    pub bytes: u64,
    pub checksum: Option<u64>,
}

#[derive(Debug)]
pub(in super::super) struct Spills {
    /// Whether objects may be sent to disk.
    pub is_enabled: bool,
    /// Failures of the disk, since the start.
    pub errors: u64,
    pub(super) disk: Disk,
    /// By slot.
    pub(super) records: BTreeMap<u32, Record>,
    /// The slots whose stage is `Copied`.
    pub(super) copied: BTreeSet<u32>,
    /// The slots that could be spilled, by their rank.
    pub(super) coldest: BTreeMap<u64, u32>,
    pub(super) last_rank: u64,
    pub(super) leaving_bytes: u64,
    /// Why the last attempt found no place on disk.
    pub(super) obstacle: Option<DiskFault>,
    /// Until when to write ahead, and the room that a tenant had in the pool if that was short.
    pub(super) pressure: Option<(Millis, u64)>,
    pub(super) last_peek: u64,
    pub(super) peeks_running: usize,
}

impl Spills {
    /// For a file of at most `file_bytes`, if there is one.
    pub fn new(file_bytes: Option<u64>, page_bytes: u64) -> Self {
        Self {
            is_enabled: file_bytes.is_some(),
            errors: 0,
            disk: Disk::new(file_bytes.unwrap_or(0), page_bytes),
            records: BTreeMap::new(),
            copied: BTreeSet::new(),
            coldest: BTreeMap::new(),
            last_rank: 0,
            leaving_bytes: 0,
            obstacle: None,
            pressure: None,
            last_peek: 0,
            peeks_running: 0,
        }
    }

    pub fn set_limit(&mut self, limit_bytes: Option<u64>) {
        self.disk.limit_bytes = limit_bytes.unwrap_or(u64::MAX);
    }

    pub fn record(&self, index: u32) -> Option<&Record> {
        self.records.get(&index)
    }

    /// Whether the host is using the slot's block.
    pub fn is_in_transfer(&self, index: u32) -> bool {
        self.record(index).is_some_and(|r| !matches!(r.stage, Stage::Away | Stage::Copied))
    }

    pub fn is_transferring(&self) -> bool {
        self.records.keys().any(|index| self.is_in_transfer(*index))
    }

    pub fn is_writing(&self) -> bool {
        self.leaving_bytes > 0
    }

    /// Whether disk work is under way that may make room.
    pub fn is_making_room(&self) -> bool {
        self.is_writing() || self.obstacle == Some(DiskFault::Busy)
    }

    pub fn disk_fault(&self) -> Option<DiskFault> {
        let busy = self.is_making_room().then_some(DiskFault::Busy);
        self.disk.failure().or(busy).or(self.obstacle)
    }

    /// For a store that is ending. Nothing could bring them back, so those that are leaving stay.
    pub fn stop(&mut self, memory: &Memory<'_, impl Host>) {
        (self.is_enabled, self.leaving_bytes) = (false, 0);
        for (index, record) in self.records.iter_mut().filter(|(_, r)| r.stage == Stage::Leaving) {
            record.stage = Stage::Staying;
            if let Some((slot, block)) = memory.table.slot(*index).zip(memory.ledger.get(*index)) {
                slot.restore(block.offset);
            }
        }
    }

    pub(super) fn forget_copy(&mut self, now: Millis, index: u32) {
        self.copied.remove(&index);
        if let Some(record) = self.records.remove(&index) {
            self.disk.free(now, record.extent);
        }
    }

    /// For an object that has ended.
    pub fn forget(&mut self, now: Millis, index: u32, rank: u64) {
        self.forget_copy(now, index);
        self.coldest.remove(&rank);
    }

    /// Gives the object's block to its readers, or else frees it.
    pub(super) fn end_transfer(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        index: u32,
        stays_in_memory: bool,
    ) {
        let (Some(slot), Some(block), Some(record)) = (
            memory.granted_slot(index),
            memory.ledger.get_mut(index),
            self.records.get_mut(&index),
        ) else {
            return;
        };
        memory.table.mark_dirty(index);
        if stays_in_memory {
            slot.restore(block.offset);
            record.stage = Stage::Copied;
            self.copied.insert(index);
        } else {
            record.stage = Stage::Away;
            memory.space.give_back(block.take_range(), memory.now, block.payer);
        }
    }

    /// Sets aside the free parts of the file whose time is up.
    pub fn expire(&mut self, now: Millis) {
        self.disk.expire(now);
    }

    pub fn trim(&mut self) {
        self.disk.trim();
    }

    pub fn flush_punches(&mut self, host: &mut impl Host) {
        if let Some(punch) = self.disk.start_punch() {
            host.start_transfer(punch);
        }
    }

    pub fn punched(&mut self, now: Millis, holes: Vec<Range<u64>>, has_failed: bool) {
        self.disk.punched(now, holes, has_failed);
    }
}

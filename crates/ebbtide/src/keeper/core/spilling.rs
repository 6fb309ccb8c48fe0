//! Sending the coldest objects that nobody views to disk.
//!
//! An object is flagged as spilled before it is written, so nobody can change it meanwhile, and
//! its block is freed only once the write has succeeded. A reader who comes in between gets the
//! block back at once. An object that has been read back keeps its copy, to leave for free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::disk::{Disk, Transfer, Transferred};
use super::{Host, Keeper, Millis};
use crate::format::PAGED_FROM_BYTES;
use crate::protocol::DiskFault;
use crate::table::{Phase, Slot};
use crate::units::MIB;

/// While requests keep coming, this much is written ahead of them, so that the disk never idles.
const AHEAD_BYTES: u64 = 32 * MIB;
const PRESSURE_MS: Millis = 500;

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
pub(super) struct Record {
    pub stage: Stage,
    pub extent: Range<u64>,
    /// Of the block, as far as the object uses it.
    pub bytes: u64,
    pub checksum: Option<u64>,
}

#[derive(Debug)]
pub(super) struct Spills {
    pub disk: Disk,
    /// By slot.
    pub records: BTreeMap<u32, Record>,
    /// The slots whose stage is `Copied`.
    copied: BTreeSet<u32>,
    /// The slots that could be spilled, by their turn.
    coldest: BTreeMap<u64, u32>,
    last_turn: u64,
    pub leaving_bytes: u64,
    /// Why the last attempt found no place on disk.
    obstacle: Option<DiskFault>,
    /// Until when to write ahead, and the room that a tenant had in the pool if that was short.
    pressure: Option<(Millis, u64)>,
    pub last_peek: u64,
    pub peeks_running: usize,
    is_stopped: bool,
}

impl<'t, H: Host> Keeper<'t, H> {
    pub(crate) fn enable_spilling(&mut self, file_bytes: u64) {
        self.spills = Some(Spills {
            disk: Disk::new(file_bytes, self.space.page_bytes()),
            records: BTreeMap::new(),
            copied: BTreeSet::new(),
            coldest: BTreeMap::new(),
            last_turn: 0,
            leaving_bytes: 0,
            obstacle: None,
            pressure: None,
            last_peek: 0,
            peeks_running: 0,
            is_stopped: false,
        });
    }

    pub(crate) fn set_spill_limit(&mut self, limit_bytes: Option<u64>) {
        if let Some(spills) = &mut self.spills {
            spills.disk.limit_bytes = limit_bytes.unwrap_or(u64::MAX);
        }
    }

    pub(super) fn spill_record(&self, index: u32) -> Option<&Record> {
        self.spills.as_ref()?.records.get(&index)
    }

    /// Whether the host is using the slot's block.
    pub(super) fn is_in_transfer(&self, index: u32) -> bool {
        self.spill_record(index).is_some_and(|r| !matches!(r.stage, Stage::Away | Stage::Copied))
    }

    pub(super) fn is_transferring(&self) -> bool {
        let mut slots = self.spills.iter().flat_map(|spills| spills.records.keys());
        slots.any(|index| self.is_in_transfer(*index))
    }

    /// Nothing could bring them back any more, so those that are leaving stay.
    pub(super) fn stop_spilling(&mut self) {
        let Some(spills) = &mut self.spills else { return };
        (spills.is_stopped, spills.leaving_bytes) = (true, 0);
        for (index, record) in spills.records.iter_mut().filter(|(_, r)| r.stage == Stage::Leaving)
        {
            record.stage = Stage::Staying;
            if let Some((slot, block)) = self.table.slot(*index).zip(self.ledger.get(*index)) {
                slot.restore(block.offset);
            }
        }
    }

    pub(super) fn leaving_bytes(&self) -> u64 {
        self.spills.as_ref().map_or(0, |spills| spills.leaving_bytes)
    }

    /// Whether disk work is under way that may make room.
    pub(super) fn is_spilling(&self) -> bool {
        self.spills.as_ref().is_some_and(|spills| {
            spills.leaving_bytes > 0 || spills.obstacle == Some(DiskFault::Busy)
        })
    }

    pub(super) fn disk_fault(&self) -> Option<DiskFault> {
        let spills = self.spills.as_ref()?;
        let busy = self.is_spilling().then_some(DiskFault::Busy);
        spills.disk.failure().or(busy).or(spills.obstacle)
    }

    /// How much of its block an object would take to disk. Less than a page is not worth one.
    fn spillable_bytes(&self, index: u32, slot: Slot<'_>) -> Option<u64> {
        let (block, page_bytes) = (self.ledger.get(index)?, self.space.page_bytes());
        let len = slot.len().min(block.bytes);
        let is_paged = (block.offset | block.bytes).is_multiple_of(page_bytes);
        let bytes = if is_paged { len.next_multiple_of(page_bytes) } else { block.bytes };
        let is_ready = slot.state().phase() == Phase::Sealed
            && !self.is_in_transfer(index)
            && !self.is_pinned(index);
        (is_ready && len >= page_bytes && (is_paged || bytes <= PAGED_FROM_BYTES)).then_some(bytes)
    }

    /// Keeps the slot's place among the candidates: none while it is viewed, and last once used.
    pub(super) fn rank(&mut self, index: u32, slot: Slot<'_>) {
        if self.spills.is_none() {
            return;
        }
        let is_candidate =
            self.spillable_bytes(index, slot).is_some() && slot.is_held() && !slot.is_viewed();
        let (Some(spills), Some(block)) = (&mut self.spills, self.ledger.get_mut(index)) else {
            return;
        };
        if is_candidate && !slot.was_used() && block.turn != 0 {
            return;
        }
        spills.coldest.remove(&std::mem::take(&mut block.turn));
        if is_candidate {
            spills.last_turn += 1;
            block.turn = spills.last_turn;
            spills.coldest.insert(block.turn, index);
        }
    }

    /// For a request that is short of room. `room_bytes` is what it has.
    pub(super) fn spill_for(&mut self, block_bytes: u64, wanted_bytes: u64, room_bytes: u64) {
        let Some(spills) = &mut self.spills else { return };
        spills.pressure = Some((self.now + PRESSURE_MS, room_bytes));
        self.spill_until(wanted_bytes + self.ahead_bytes(block_bytes), room_bytes);
    }

    /// For a request that has been granted, in case more follow.
    pub(super) fn spill_ahead(&mut self, block_bytes: u64) {
        let pressure = self.spills.as_ref().and_then(|spills| spills.pressure);
        let Some((_, room_bytes)) = pressure.filter(|(until, _)| self.now < *until) else { return };
        let before = self.leaving_bytes();
        self.spill_until(self.ahead_bytes(block_bytes), room_bytes);
        if let Some(spills) = self.spills.as_mut().filter(|spills| spills.leaving_bytes > before) {
            spills.pressure = Some((self.now + PRESSURE_MS, room_bytes));
        }
    }

    fn ahead_bytes(&self, block_bytes: u64) -> u64 {
        AHEAD_BYTES.max(block_bytes.saturating_mul(3)).min(self.space.committed_bytes() / 4)
    }

    /// Spills until `wanted_bytes` are free or on their way to it, counting `room_bytes`.
    pub(super) fn spill_until(&mut self, wanted_bytes: u64, room_bytes: u64) {
        if self.spills.as_ref().is_none_or(|spills| spills.is_stopped) {
            return;
        }
        let free_bytes = self.space.reusable_bytes();
        let wanted_bytes = wanted_bytes.saturating_sub(room_bytes).saturating_sub(free_bytes);
        let mut obstacle = None;
        // Each turn is tried once. A slot that has been used meanwhile gets a later one.
        let last_turn = self.spills.as_ref().map_or(0, |spills| spills.last_turn);
        while self.leaving_bytes() < wanted_bytes
            && obstacle.is_none()
            && let Some((&turn, &index)) =
                self.spills.as_ref().and_then(|s| s.coldest.first_key_value())
            && turn <= last_turn
        {
            obstacle = self.spill(index).err();
        }
        if obstacle.is_some() {
            self.spill_copied(wanted_bytes);
        }
        if let Some(spills) = &mut self.spills {
            let is_freeing = obstacle.is_some() && spills.disk.is_punching();
            spills.obstacle = if is_freeing { Some(DiskFault::Busy) } else { obstacle };
        }
    }

    /// With no place left on disk, those that have one go first. Those that cannot go give it up.
    fn spill_copied(&mut self, wanted_bytes: u64) {
        while self.leaving_bytes() < wanted_bytes
            && let Some(&index) = self.spills.as_ref().and_then(|spills| spills.copied.first())
        {
            let _always_has_a_place = self.spill(index);
            if self.spill_record(index).is_some_and(|record| record.stage == Stage::Copied) {
                self.forget_copy(index);
                self.spills.iter_mut().for_each(|spills| spills.disk.trim());
            }
        }
    }

    /// Unless the disk has no place for it, the slot loses its turn, whether or not it leaves.
    fn spill(&mut self, index: u32) -> Result<(), DiskFault> {
        let slot = self.granted_slot(index);
        let wanted = slot.filter(|slot| slot.is_held() && !slot.is_viewed());
        let bytes = wanted.and_then(|slot| self.spillable_bytes(index, slot));
        if self.spill_record(index).is_some_and(|r| bytes.is_some_and(|bytes| bytes != r.bytes)) {
            self.forget_copy(index);
        }
        let (Some(spills), Some(block), Some(slot)) =
            (&mut self.spills, self.ledger.get_mut(index), slot)
        else {
            return Ok(());
        };
        let copy =
            spills.records.get(&index).map(|record| (record.extent.clone(), record.checksum));
        let place = |bytes| {
            copy.clone().map_or_else(|| Ok((spills.disk.place(self.now, bytes)?, None)), Ok)
        };
        let place = bytes.map(place).transpose()?;
        spills.coldest.remove(&std::mem::take(&mut block.turn));
        let (generation, _) = block.seen;
        match bytes.zip(place) {
            Some((bytes, (extent, known))) if slot.spill(generation) => {
                let (memory, file_offset) = (block.offset..block.offset + bytes, extent.start);
                let record = Record { stage: Stage::Leaving, extent, bytes, checksum: None };
                spills.records.insert(index, record);
                spills.copied.remove(&index);
                spills.leaving_bytes += bytes;
                self.host.start_transfer(Transfer::Write {
                    slot: index,
                    memory,
                    file_offset,
                    known,
                });
            }
            unused => {
                if let Some((_, (extent, None))) = unused {
                    spills.disk.free(self.now, extent);
                }
                // It was lost to a new hold, which need not be followed by a release.
                self.table.mark_dirty(index);
            }
        }
        Ok(())
    }

    pub(super) fn forget_copy(&mut self, index: u32) {
        let Some(spills) = &mut self.spills else { return };
        spills.copied.remove(&index);
        if let Some(record) = spills.records.remove(&index) {
            spills.disk.free(self.now, record.extent);
        }
    }

    /// For an object that has ended.
    pub(super) fn forget_spill(&mut self, index: u32, turn: u64) {
        self.forget_copy(index);
        self.spills.as_mut().map(|spills| spills.coldest.remove(&turn));
    }

    pub(crate) fn transferred(
        &mut self,
        now: Millis,
        transfer: Transfer,
        outcome: Result<Transferred, DiskFault>,
    ) {
        self.now = now;
        match transfer {
            Transfer::Write { slot, known, .. } => {
                self.written(slot, known, outcome.map(|done| done.checksum));
            }
            Transfer::Read { slot, .. } => self.read_back(slot, outcome.map(|done| done.checksum)),
            Transfer::Peek { serial, .. } => self.peeked(serial, outcome.map(|done| done.bytes)),
            Transfer::Punch(holes) => {
                if let Some(spills) = &mut self.spills {
                    spills.disk.punched(now, holes, outcome.is_err());
                }
            }
        }
        self.give_way(false);
        self.serve_waiters();
    }

    fn written(&mut self, index: u32, known: Option<u64>, checksum: Result<u64, DiskFault>) {
        let is_wanted = self.granted_slot(index).is_some_and(Slot::is_viewed);
        let Some(spills) = &mut self.spills else { return };
        let Some(record) = spills.records.get_mut(&index) else { return };
        if known.is_none_or(|known| checksum != Ok(known)) {
            spills.disk.note_write(self.now, checksum.err());
        }
        let is_leaving = record.stage == Stage::Leaving;
        spills.leaving_bytes -= if is_leaving { record.bytes } else { 0 };
        record.checksum = checksum.ok().filter(|_| is_leaving);
        let is_on_disk = record.checksum.is_some();
        self.end_transfer(index, is_wanted || !is_on_disk);
        if !is_on_disk {
            self.forget_copy(index);
        }
    }

    /// Gives the object's block to its readers, or else frees it.
    pub(super) fn end_transfer(&mut self, index: u32, stays_in_memory: bool) {
        let (Some(slot), Some(spills)) = (self.granted_slot(index), &mut self.spills) else {
            return;
        };
        let Some((block, record)) = self.ledger.get_mut(index).zip(spills.records.get_mut(&index))
        else {
            return;
        };
        self.table.mark_dirty(index);
        if stays_in_memory {
            slot.restore(block.offset);
            record.stage = Stage::Copied;
            spills.copied.insert(index);
        } else {
            record.stage = Stage::Away;
            self.space.give_back(block.take_range(), self.now, block.payer);
        }
    }

    pub(super) fn flush_disk_punches(&mut self) {
        if let Some(punch) = self.spills.as_mut().and_then(|spills| spills.disk.start_punch()) {
            self.host.start_transfer(punch);
        }
    }
}

//! Choosing what goes to disk, and writing it.

use super::super::host::{Host, Millis, Transfer};
use super::super::memory::Memory;
use super::super::pins::Pins;
use super::records::{Record, Spills, Stage};
use crate::format::PAGED_FROM_BYTES;
use crate::protocol::DiskFault;
use crate::table::{Phase, Slot};
use crate::units::MIB;

/// While requests keep coming, this much is written ahead of them, so that the disk never idles.
const AHEAD_BYTES: u64 = 32 * MIB;
const PRESSURE_MS: Millis = 500;

fn ahead_bytes(memory: &Memory<'_, impl Host>, block_bytes: u64) -> u64 {
    AHEAD_BYTES.max(block_bytes.saturating_mul(3)).min(memory.space.committed_bytes() / 4)
}

impl Spills {
    /// How much of its block an object would take to disk now. Less than a page is not worth one.
    fn spillable_bytes(
        &self,
        memory: &Memory<'_, impl Host>,
        pins: &Pins,
        index: u32,
    ) -> Option<u64> {
        let (block, slot) = (memory.ledger.get(index)?, memory.table.slot(index)?);
        let (len, page_bytes) = (slot.len().min(block.bytes), memory.space.page_bytes());
        let is_paged = (block.offset | block.bytes).is_multiple_of(page_bytes);
        let bytes = if is_paged { len.next_multiple_of(page_bytes) } else { block.bytes };
        let is_ready = len >= page_bytes
            && (is_paged || bytes <= PAGED_FROM_BYTES)
            && slot.state().phase() == Phase::Sealed
            && !self.is_in_transfer(index)
            && !block.is_chunk
            && !pins.contains(index);
        (is_ready && slot.is_held() && !slot.is_viewed()).then_some(bytes)
    }

    /// Keeps the slot's place among the candidates: none while it is viewed, and last once used.
    pub fn rank(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        pins: &Pins,
        index: u32,
        slot: Slot<'_>,
    ) {
        if !self.is_enabled {
            return;
        }
        let is_candidate = self.spillable_bytes(memory, pins, index).is_some();
        let Some(block) = memory.ledger.get_mut(index) else { return };
        if is_candidate && !slot.was_used() && block.spill_rank != 0 {
            return;
        }
        self.coldest.remove(&std::mem::take(&mut block.spill_rank));
        if is_candidate {
            self.last_rank += 1;
            block.spill_rank = self.last_rank;
            self.coldest.insert(block.spill_rank, index);
        }
    }

    /// For a request that is short of room. `room_bytes` is what it has.
    pub fn spill_for(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        pins: &Pins,
        block_bytes: u64,
        cost_bytes: u64,
        room_bytes: u64,
    ) {
        self.pressure = Some((memory.now + PRESSURE_MS, room_bytes));
        let wanted_bytes = cost_bytes + ahead_bytes(memory, block_bytes);
        self.spill(memory, pins, wanted_bytes.saturating_sub(room_bytes));
    }

    /// For a request that has been granted, in case more follow.
    pub fn spill_ahead(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        pins: &Pins,
        block_bytes: u64,
    ) {
        let Some((_, room_bytes)) = self.pressure.filter(|(until, _)| memory.now < *until) else {
            return;
        };
        let before = self.leaving_bytes;
        self.spill(memory, pins, ahead_bytes(memory, block_bytes).saturating_sub(room_bytes));
        if self.leaving_bytes > before {
            self.pressure = Some((memory.now + PRESSURE_MS, room_bytes));
        }
    }

    /// Spills until `wanted_bytes` are free or on their way to it.
    pub fn spill(&mut self, memory: &mut Memory<'_, impl Host>, pins: &Pins, wanted_bytes: u64) {
        if !self.is_enabled {
            return;
        }
        let wanted_bytes = wanted_bytes.saturating_sub(memory.space.reusable_bytes());
        // Each rank is tried once. A slot that has been used meanwhile gets a later one.
        let (mut obstacle, last_rank) = (None, self.last_rank);
        while self.leaving_bytes < wanted_bytes
            && obstacle.is_none()
            && let Some((&rank, &index)) = self.coldest.first_key_value()
            && rank <= last_rank
        {
            obstacle = self.start_writing(memory, pins, index).err();
        }
        if obstacle.is_some() {
            self.spill_copied(memory, pins, wanted_bytes);
        }
        let is_freeing = obstacle.is_some() && self.disk.is_punching();
        self.obstacle = if is_freeing { Some(DiskFault::Busy) } else { obstacle };
    }

    /// With no place left on disk, those that have one go first. Those that cannot go give it up.
    fn spill_copied(&mut self, memory: &mut Memory<'_, impl Host>, pins: &Pins, wanted_bytes: u64) {
        while self.leaving_bytes < wanted_bytes
            && let Some(&index) = self.copied.first()
        {
            let _always_has_a_place = self.start_writing(memory, pins, index);
            if self.record(index).is_some_and(|record| record.stage == Stage::Copied) {
                self.forget_copy(memory.now, index);
                self.disk.trim();
            }
        }
    }

    /// Unless the disk has no place for it, the slot loses its rank, whether or not it leaves.
    fn start_writing(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        pins: &Pins,
        index: u32,
    ) -> Result<(), DiskFault> {
        let bytes = self.spillable_bytes(memory, pins, index);
        if self.record(index).is_some_and(|r| bytes.is_some_and(|bytes| bytes != r.bytes)) {
            self.forget_copy(memory.now, index);
        }
        let (Some(slot), Some(block)) = (memory.granted_slot(index), memory.ledger.get_mut(index))
        else {
            return Ok(());
        };
        let copy = self.record(index).map(|record| (record.extent.clone(), record.checksum));
        let place =
            |bytes| copy.map_or_else(|| Ok((self.disk.place(memory.now, bytes)?, None)), Ok);
        let place = bytes.map(place).transpose()?;
        self.coldest.remove(&std::mem::take(&mut block.spill_rank));
        let (generation, _) = block.seen;
        match bytes.zip(place) {
            Some((bytes, (extent, known))) if slot.spill(generation) => {
                let (source, file_offset) = (block.offset..block.offset + bytes, extent.start);
                let record = Record { stage: Stage::Leaving, extent, bytes, checksum: None };
                self.records.insert(index, record);
                self.copied.remove(&index);
                self.leaving_bytes += bytes;
                let write = Transfer::Write { slot: index, memory: source, file_offset, known };
                memory.host.start_transfer(write);
            }
            unused => {
                if let Some((_, (extent, None))) = unused {
                    self.disk.free(memory.now, extent);
                }
                // It was lost to a new hold, which need not be followed by a release.
                memory.table.mark_dirty(index);
            }
        }
        Ok(())
    }

    pub fn written(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        index: u32,
        known: Option<u64>,
        checksum: Result<u64, DiskFault>,
    ) {
        let is_wanted = memory.granted_slot(index).is_some_and(Slot::is_viewed);
        let Some(record) = self.records.get_mut(&index) else { return };
        if known.is_none_or(|known| checksum != Ok(known)) {
            self.disk.note_write(memory.now, checksum.err());
        }
        let is_leaving = record.stage == Stage::Leaving;
        self.leaving_bytes -= if is_leaving { record.bytes } else { 0 };
        record.checksum = checksum.ok().filter(|_| is_leaving);
        let is_on_disk = record.checksum.is_some();
        self.end_transfer(memory, index, is_wanted || !is_on_disk);
        if !is_on_disk {
            self.forget_copy(memory.now, index);
        }
    }
}

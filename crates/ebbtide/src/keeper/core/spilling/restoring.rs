//! Bringing spilled objects back.
//!
//! The reader gets a block as for any draft, so that the same limits apply and its own cgroup
//! pays, and hands that block over to the object.

use super::super::host::{Host, Transfer};
use super::super::memory::Memory;
use super::super::pins::Pins;
use super::records::{Spills, Stage};
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::{DiskFault, PIECE_BYTES, Refusal, Reply};
use crate::table::{ObjectId, Phase, State};

const MAX_PEEKS: usize = 64;

impl Spills {
    /// `None` while the object is being read. `Done(false)` means that the sender is to ask again.
    pub fn restore(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        pins: &mut Pins,
        object: ObjectId,
        into: Option<ObjectId>,
    ) -> Option<Reply> {
        // A pinned block must stay with its slot. Once recalled, it is not offered again.
        if let Some(draft) = into.filter(|draft| pins.contains(draft.slot())) {
            pins.recall(memory, draft.slot());
            return Some(Reply::Done(false));
        }
        let index = object.slot();
        let slot =
            memory.granted_slot(index).filter(|slot| slot.state().is_sealed(object.generation()));
        let (Some(slot), Some(block)) = (slot, memory.ledger.get(index)) else {
            return Some(Reply::Refused(Refusal::ObjectGone));
        };
        let Some(record) = self.records.get_mut(&index) else { return Some(Reply::Done(true)) };
        let (bytes, checksum) = (record.bytes, record.checksum.unwrap_or(0));
        match record.stage {
            Stage::Leaving => {
                slot.restore(block.offset);
                record.stage = Stage::Staying;
                self.leaving_bytes -= bytes;
                Some(Reply::Done(true))
            }
            Stage::Staying | Stage::Copied => Some(Reply::Done(true)),
            Stage::Returning => None,
            Stage::Away => {
                let is_reading =
                    into.and_then(|draft| self.start_reading(memory, index, draft, bytes));
                is_reading.is_none().then_some(Reply::Spilled { bytes, checksum })
            }
        }
    }

    fn start_reading(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        index: u32,
        draft: ObjectId,
        bytes: u64,
    ) -> Option<()> {
        let page_bytes = memory.space.page_bytes();
        memory.ledger.get(draft.slot()).filter(|block| {
            let is_paged = (block.offset | bytes).is_multiple_of(page_bytes);
            !block.is_chunk && block.bytes >= bytes && (is_paged || bytes <= PAGED_FROM_BYTES)
        })?;
        let is_ready = |state: State| {
            (state.phase(), state.generation()) == (Phase::Draft, draft.generation())
                && !state.is_unbacked()
        };
        let is_plain = self.record(draft.slot()).is_none();
        (is_plain && memory.granted_slot(draft.slot())?.adopt_if(is_ready)).then_some(())?;
        let giver = memory.ledger.get_mut(draft.slot())?;
        let (range, payer) = (giver.take_range(), giver.payer);
        let block = memory.ledger.get_mut(index)?;
        (block.offset, block.bytes, block.payer) = (range.start, range.end - range.start, payer);
        block.oversized = 0;
        let record = self.records.get_mut(&index)?;
        record.stage = Stage::Returning;
        let (target, file_offset) = (range.start..range.start + bytes, record.extent.start);
        memory.host.start_transfer(Transfer::Read { slot: index, memory: target, file_offset });
        Some(())
    }

    /// After a failure the object stays on disk, where another try may find it whole.
    pub fn read_back(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        index: u32,
        checksum: Result<u64, DiskFault>,
    ) -> Result<(), DiskFault> {
        let expected = self.record(index).and_then(|record| record.checksum);
        let is_intact = checksum
            .is_ok_and(|checksum| expected == Some(checksum) || Guard::SpillChecksum.is_off());
        self.end_transfer(memory, index, is_intact);
        if is_intact { Ok(()) } else { checksum.and(Err(DiskFault::Damaged)) }
    }

    /// Returns the serial number to wait for, or `None` if the sender is to start again.
    pub fn start_peek(&mut self, host: &mut impl Host, object: ObjectId, at: u64) -> Option<u64> {
        let record = self.record(object.slot()).filter(|_| self.peeks_running < MAX_PEEKS);
        let record = record.filter(|record| record.stage == Stage::Away && at < record.bytes)?;
        let start = record.extent.start + at;
        let file = start..start + PIECE_BYTES.min(record.bytes - at);
        self.last_peek += 1;
        self.peeks_running += 1;
        host.start_transfer(Transfer::Peek { serial: self.last_peek, file });
        Some(self.last_peek)
    }

    pub fn peeked(&mut self) {
        self.peeks_running -= 1;
    }
}

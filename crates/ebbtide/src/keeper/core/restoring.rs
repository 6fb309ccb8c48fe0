//! Bringing spilled objects back.
//!
//! The reader gets a block as for any draft, so that the same limits apply and its own cgroup
//! pays, and hands that block over to the object.

use super::disk::Transfer;
use super::spilling::Stage;
use super::{Awaited, Host, Keeper};
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::{DiskFault, PIECE_BYTES, Refusal, Reply};
use crate::table::{ObjectId, Phase, State};

const MAX_PEEKS: usize = 64;

impl<H: Host> Keeper<'_, H> {
    /// `None` while the object is being read. `Done(false)` means that the sender is to ask again.
    pub(super) fn restore(&mut self, object: ObjectId, into: Option<ObjectId>) -> Option<Reply> {
        // A pinned block must stay with its slot. Once recalled, it is not offered again.
        if let Some(draft) = into.filter(|draft| self.is_pinned(draft.slot())) {
            self.recall(draft.slot());
            return Some(Reply::Done(false));
        }
        let index = object.slot();
        let slot =
            self.granted_slot(index).filter(|slot| slot.state().is_sealed(object.generation()));
        let (Some(slot), Some(block)) = (slot, self.ledger.get(index)) else {
            return Some(Reply::Refused(Refusal::ObjectGone));
        };
        let Some(spills) = &mut self.spills else { return Some(Reply::Done(true)) };
        let Some(record) = spills.records.get_mut(&index) else { return Some(Reply::Done(true)) };
        let (bytes, checksum) = (record.bytes, record.checksum.unwrap_or(0));
        match record.stage {
            Stage::Leaving => {
                slot.restore(block.offset);
                record.stage = Stage::Staying;
                spills.leaving_bytes -= bytes;
                Some(Reply::Done(true))
            }
            Stage::Staying | Stage::Copied => Some(Reply::Done(true)),
            Stage::Returning => None,
            Stage::Away => {
                let is_reading = into.and_then(|draft| self.start_reading(index, draft, bytes));
                is_reading.is_none().then_some(Reply::Spilled { bytes, checksum })
            }
        }
    }

    fn start_reading(&mut self, index: u32, draft: ObjectId, bytes: u64) -> Option<()> {
        let page_bytes = self.space.page_bytes();
        self.ledger.get(draft.slot()).filter(|block| {
            let is_paged = (block.offset | bytes).is_multiple_of(page_bytes);
            block.bytes >= bytes && (is_paged || bytes <= PAGED_FROM_BYTES)
        })?;
        let is_ready = |state: State| {
            (state.phase(), state.generation()) == (Phase::Draft, draft.generation())
                && !state.is_unbacked()
        };
        let is_plain = self.spill_record(draft.slot()).is_none();
        (is_plain && self.granted_slot(draft.slot())?.adopt_if(is_ready)).then_some(())?;
        let giver = self.ledger.get_mut(draft.slot())?;
        let (range, payer) = (giver.take_range(), giver.payer);
        let block = self.ledger.get_mut(index)?;
        (block.offset, block.bytes, block.payer) = (range.start, range.end - range.start, payer);
        block.oversized = 0;
        let record = self.spills.as_mut()?.records.get_mut(&index)?;
        record.stage = Stage::Returning;
        let (memory, file_offset) = (range.start..range.start + bytes, record.extent.start);
        self.host.start_transfer(Transfer::Read { slot: index, memory, file_offset });
        Some(())
    }

    /// After a failure the object stays on disk, where another try may find it whole.
    pub(super) fn read_back(&mut self, index: u32, checksum: Result<u64, DiskFault>) {
        let expected = self.spill_record(index).and_then(|record| record.checksum);
        let is_intact = checksum
            .is_ok_and(|checksum| expected == Some(checksum) || Guard::SpillChecksum.is_off());
        self.end_transfer(index, is_intact);
        if is_intact {
            return;
        }
        let refusal = Refusal::Unreadable(checksum.err().unwrap_or(DiskFault::Damaged));
        let is_for_it =
            |awaited: &Awaited| matches!(awaited, Awaited::Restore(id) if id.slot() == index);
        self.answer_all(is_for_it, &Reply::Refused(refusal));
    }

    /// Returns the serial number to wait for, or `None` if the sender is to start again.
    pub(super) fn start_peek(&mut self, object: ObjectId, at: u64) -> Option<u64> {
        let spills = self.spills.as_mut().filter(|spills| spills.peeks_running < MAX_PEEKS)?;
        let record = spills.records.get(&object.slot());
        let record = record.filter(|record| record.stage == Stage::Away && at < record.bytes)?;
        let start = record.extent.start + at;
        let file = start..start + PIECE_BYTES.min(record.bytes - at);
        spills.last_peek += 1;
        spills.peeks_running += 1;
        self.host.start_transfer(Transfer::Peek { serial: spills.last_peek, file });
        Some(spills.last_peek)
    }

    pub(super) fn peeked(&mut self, serial: u64, bytes: Result<Vec<u8>, DiskFault>) {
        self.spills.iter_mut().for_each(|spills| spills.peeks_running -= 1);
        let reply =
            bytes.map_or_else(|fault| Reply::Refused(Refusal::Unreadable(fault)), Reply::Bytes);
        self.answer_all(|awaited| matches!(awaited, Awaited::Peek(own) if *own == serial), &reply);
    }

    fn answer_all(&mut self, is_answered: impl Fn(&Awaited) -> bool, reply: &Reply) {
        let answered = self.waiters.extract_if(.., |waiter| is_answered(&waiter.awaited));
        self.replies.extend(answered.map(|waiter| (waiter.client, reply.clone())));
    }
}

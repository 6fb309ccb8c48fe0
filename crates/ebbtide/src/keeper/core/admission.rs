//! Granting blocks: from warm memory if possible, and from cold only within every limit.

use std::ops::Range;

use super::ledger::Block;
use super::reclaim::YIELD_IDLE_MS;
use super::runs::size;
use super::{Host, Keeper};
use crate::protocol::{
    Allocation, BLOCK_ALIGNMENT, Grant, Limit, MAX_BLOCKS_PER_GRANT, Payer, Refusal, Shortage,
};
use crate::sys::HUGE_PAGE_BYTES;
use crate::table::{MemberId, ObjectId};
use crate::units::{KIB, MIB};

/// A store that holds less than this is not worth a huge page.
const HUGE_FROM_BYTES: u64 = 512 * KIB;
/// Bounds a batch, and with it the list of its cold pages.
const MAX_BATCH_BYTES: u64 = 4 * MIB;
const MAX_COLD_RANGES: usize = 1024;
/// The most that the table grows by for one grant.
const TABLE_GROWTH_BYTES: u64 = 32 * KIB;

pub(super) fn check(request: &Allocation) -> Result<MemberId, Refusal> {
    let is_sound = request.block_bytes > 0
        && request.block_bytes.is_multiple_of(BLOCK_ALIGNMENT)
        && (1..=MAX_BLOCKS_PER_GRANT).contains(&request.count);
    let member = MemberId::new(request.member).filter(|_| is_sound);
    member.ok_or_else(|| Refusal::Protocol(format!("not a valid allocation: {request:?}")))
}

/// The most that a request for one block can add to what the store uses.
pub(super) fn cost_bytes(request: &Allocation, page_bytes: u64) -> u64 {
    request.block_bytes.saturating_add(page_bytes + TABLE_GROWTH_BYTES)
}

impl<H: Host> Keeper<'_, H> {
    /// Tries ever more intrusive ways to find room. A shortage may end when a punch does.
    pub(super) fn allocate(
        &mut self,
        member: MemberId,
        request: &Allocation,
    ) -> Result<Grant, Shortage> {
        self.refuse_if_hopeless(request)?;
        self.has_several_payers |= *self.first_payer.get_or_insert(request.payer) != request.payer;
        let count = u64::from(request.count).min(MAX_BATCH_BYTES / request.block_bytes).max(1);
        self.release_margins();
        if let Some(grant) = self.grant_warm(member, request, count) {
            return Ok(grant);
        }
        self.sweep();
        // For a batch of small blocks, slow producers would only keep taking each other's.
        if count == 1 {
            self.take_idle(YIELD_IDLE_MS);
        }
        // The rest of a huge page would otherwise go one block at a time.
        let warm = (0..=count.ilog2())
            .find_map(|halvings| self.grant_warm(member, request, count >> halvings));
        if let Some(grant) = warm.or_else(|| self.grant_cold(member, request, count).ok()) {
            return Ok(grant);
        }
        self.gather();
        if let Some(grant) = self.grant_warm(member, request, 1) {
            return Ok(grant);
        }
        self.grant_cold(member, request, 1).inspect_err(|shortage| {
            self.make_room(cost_bytes(request, self.space.page_bytes()), shortage)
        })
    }

    fn refuse_if_hopeless(&self, request: &Allocation) -> Result<(), Shortage> {
        let headroom = request.room.free_bytes.saturating_add(request.room.arena_backed_bytes);
        let arena_bytes = self.space.arena_bytes();
        let less_table =
            |(limit, bytes): (_, u64)| (limit, bytes.saturating_sub(2 * TABLE_GROWTH_BYTES));
        let limits = [
            self.limit_bytes.map(|bytes| (self.own_limit(bytes), bytes)).map(less_table),
            self.tenancy.as_ref().map(|tenancy| tenancy.share.limit()).map(less_table),
            Some((Limit::Headroom, headroom.max(self.space.committed_bytes()))),
            Some((Limit::Arena { bytes: arena_bytes }, arena_bytes)),
        ];
        match limits.into_iter().flatten().find(|(_, bytes)| request.block_bytes > *bytes) {
            Some((limit, room_bytes)) => {
                Err(Shortage { limit, room_bytes, hopeless: true, disk: None })
            }
            None => Ok(()),
        }
    }

    /// The nearer of the store's limit and the writer's headroom, and the room under it.
    fn room(&self, request: &Allocation) -> (Limit, u64) {
        let stuck_bytes = self.stuck_bytes();
        let committed = self.space.committed_bytes() + stuck_bytes;
        let headroom = request.room.free_bytes.saturating_add(request.room.arena_backed_bytes);
        // What has been punched since the reading may have been another cgroup's.
        let most = if self.has_several_payers { request.room.free_bytes } else { u64::MAX };
        let headroom = (Limit::Headroom, headroom.saturating_sub(committed).min(most));
        let Some(bytes) = self.limit_bytes else { return headroom };
        let left = bytes.saturating_sub(self.used_bytes() + stuck_bytes + TABLE_GROWTH_BYTES);
        if left <= headroom.1 { (self.own_limit(bytes), left) } else { headroom }
    }

    /// Whole pages are aligned to a page, so that a member can map them on their own.
    fn alignment(&self, request: &Allocation) -> u64 {
        let page_bytes = self.space.page_bytes();
        if request.block_bytes.is_multiple_of(page_bytes) { page_bytes } else { BLOCK_ALIGNMENT }
    }

    fn grant_warm(&mut self, member: MemberId, request: &Allocation, count: u64) -> Option<Grant> {
        let bytes = request.block_bytes * count;
        let start = self.space.find_warm(bytes, self.alignment(request), request.payer)?;
        // Even warm blocks need slots, and the table counts towards the limit.
        let growth = if self.ledger.can_grant_in_place(count) { 0 } else { TABLE_GROWTH_BYTES };
        let fits = self.limit_bytes.is_none_or(|limit| self.used_bytes() + growth <= limit);
        (fits && self.ledger.has_vacancy() && self.borrow(growth).is_ok() && self.back_next_slot())
            .then(|| self.grant(member, request, start..start + bytes, start + bytes))
    }

    fn grant_cold(
        &mut self,
        member: MemberId,
        request: &Allocation,
        count: u64,
    ) -> Result<Grant, Shortage> {
        if !self.ledger.has_vacancy() {
            return Err(Shortage::of(Limit::Objects { count: self.ledger.capacity() }, 0));
        }
        let bytes = request.block_bytes * count;
        let arena = Limit::Arena { bytes: self.space.arena_bytes() };
        let start = self.space.find_free(bytes, self.alignment(request), request.payer);
        let start = start.ok_or(Shortage::of(arena, 0))?;
        let blocks = start..start + bytes;
        let (limit, room_bytes) = self.room(request);
        // The rest of a cold page is nobody else's until this writer has backed it.
        let last_cold = self.space.cold_pages(&blocks).pop();
        let paged = start..last_cold.map_or(blocks.end, |pages| pages.end.max(blocks.end));
        // Backing on to the end of a huge page makes the following blocks several times cheaper.
        let wants_huge =
            request.huge_pages && self.space.committed_bytes() + bytes >= HUGE_FROM_BYTES;
        let stretched =
            wants_huge.then(|| self.space.stretched_end(&paged, HUGE_PAGE_BYTES, request.payer));
        let admit = |end: u64| {
            let cold_bytes = self.space.cold_pages(&(start..end)).iter().map(size).sum::<u64>();
            if room_bytes == 0 || cold_bytes > room_bytes {
                return Err(Shortage::of(limit, room_bytes));
            }
            self.borrow(cold_bytes + TABLE_GROWTH_BYTES).map(|()| end).map_err(|(limit, room)| {
                Shortage::of(limit, room.saturating_sub(TABLE_GROWTH_BYTES))
            })
        };
        let end = stretched.and_then(|end| admit(end).ok()).map_or_else(|| admit(paged.end), Ok)?;
        if !self.back_next_slot() {
            return Err(Shortage::of(Limit::Kernel, 0));
        }
        Ok(self.grant(member, request, blocks, end))
    }

    /// Grants `blocks`, or as many as there are slots for. The margin up to `end` stays with the
    /// first of them until its writer has backed it.
    fn grant(
        &mut self,
        member: MemberId,
        request: &Allocation,
        blocks: Range<u64>,
        end: u64,
    ) -> Grant {
        let mut cold = self.space.take(self.now, &(blocks.start..end));
        self.note_granted(&(blocks.start..end));
        self.grants += 1;
        self.peak_bytes = self.peak_bytes.max(self.space.committed_bytes());
        let cold_bytes = cold.iter().map(size).sum::<u64>();
        self.cold_granted_bytes += cold_bytes;
        if cold.len() > MAX_COLD_RANGES {
            let all = cold[0].start..cold[cold.len() - 1].end;
            cold = vec![all];
        }
        let ids: Vec<_> = (blocks.clone().step_by(request.block_bytes as usize))
            .map_while(|offset| {
                let block = Block::new(offset, request.block_bytes, member, request.payer);
                self.grant_slot(block, !cold.is_empty())
            })
            .collect();
        ids.first().inspect(|first| self.note_backing(first.slot(), cold_bytes));
        let margin = blocks.start + ids.len() as u64 * request.block_bytes..end;
        match ids.first() {
            Some(first) if !margin.is_empty() => _ = self.margins.insert(first.slot(), margin),
            _ => self.space.give_back(margin, self.now, request.payer),
        }
        self.arena_reach = self.arena_reach.max(end.next_multiple_of(self.space.page_bytes()));
        Grant { blocks: ids, offset: blocks.start, cold }
    }

    fn back_next_slot(&self) -> bool {
        let back = |index| self.table.back_group(index, |word| self.host.back(word));
        self.ledger.next_opening().is_none_or(back)
    }

    fn grant_slot(&mut self, block: Block, unbacked: bool) -> Option<ObjectId> {
        self.back_next_slot().then_some(())?;
        let id =
            self.ledger.grant(Block { producer_pid: self.table.pid(block.producer), ..block })?;
        self.table.slot(id.slot())?.grant(id.generation(), block.offset, unbacked);
        self.table.mark_dirty(id.slot());
        Some(id)
    }

    /// Makes sure of a slot for a scope. That costs nothing unless the table has to grow.
    fn admit_scope(&mut self) -> Result<(), Shortage> {
        if self.book_slot().is_ok() {
            return Ok(());
        }
        self.gather();
        self.book_slot().inspect_err(|shortage| self.make_room(self.scope_cost_bytes(), shortage))
    }

    /// Less than a grant leaves free, so that a job can join a store that is full of objects.
    pub(super) fn scope_cost_bytes(&self) -> u64 {
        (3 * self.space.page_bytes()).min(TABLE_GROWTH_BYTES)
    }

    fn book_slot(&self) -> Result<(), Shortage> {
        if !self.ledger.has_vacancy() {
            return Err(Shortage::of(Limit::Objects { count: self.ledger.capacity() }, 0));
        }
        if self.ledger.can_grant_in_place(1) {
            return Ok(());
        }
        let own =
            self.limit_bytes.map(|b| (self.own_limit(b), b.saturating_sub(self.used_bytes())));
        let mut limits = own.into_iter().chain([(Limit::Headroom, self.host.headroom_bytes())]);
        let bytes = self.scope_cost_bytes();
        let booked = limits.find(|(_, room)| *room < bytes).map_or_else(|| self.borrow(bytes), Err);
        booked.map_err(|(limit, room_bytes)| Shortage::of(limit, room_bytes))
    }

    pub(super) fn open_scope(&mut self, member: MemberId) -> Result<ObjectId, Shortage> {
        self.admit_scope()?;
        let scope = self.grant_slot(Block::new(0, 0, member, Payer::default()), false);
        scope.ok_or(Shortage::of(Limit::Kernel, 0))
    }

    /// Warm memory in the wrong places is given back, to be backed again in the right one.
    fn make_room(&mut self, wanted: u64, shortage: &Shortage) {
        if self.space.returning_bytes() == 0 && shortage.limit.is_on_memory() {
            self.punch_stuck();
            self.space.evict(wanted.saturating_sub(shortage.room_bytes), &mut self.to_punch);
            self.return_table_pages(0);
        }
    }
}

//! Granting blocks: from warm memory if possible, and from cold only within every limit.

use std::ops::Range;

use super::super::clearance::Clearances;
use super::super::host::{Host, Millis};
use super::super::ledger::Block;
use super::super::memory::Memory;
use super::super::objects::{Objects, YIELD_IDLE_MS};
use super::super::runs::size;
use super::super::tenancy::Tenancy;
use super::backing::Backings;
use crate::protocol::{Allocation, BLOCK_ALIGNMENT, Grant, Limit, Payer, Shortage};
use crate::sys::HUGE_PAGE_BYTES;
use crate::table::{MemberId, ObjectId};
use crate::units::{KIB, MIB, to_usize};

/// A store that holds less than this is not worth a huge page.
const HUGE_FROM_BYTES: u64 = 512 * KIB;
/// Bounds a batch, and with it the list of its cold pages.
const MAX_BATCH_BYTES: u64 = 4 * MIB;
const MAX_COLD_RANGES: usize = 1024;
/// The most that the table grows by for one grant.
const TABLE_GROWTH_BYTES: u64 = 32 * KIB;
const STUCK_PUNCH_MS: Millis = 20;

/// What is remembered from one grant to the next.
#[derive(Debug, Default)]
pub(in super::super) struct Admission {
    pub grants: u64,
    pub cold_granted_bytes: u64,
    pub peak_bytes: u64,
    pub backings: Backings,
    pub clearances: Clearances,
    first_payer: Option<Payer>,
    pub(super) has_several_payers: bool,
    next_stuck_punch: Millis,
}

/// The parts that one attempt to find room works on.
pub(in super::super) struct Grantor<'a, 't, H> {
    pub admission: &'a mut Admission,
    pub memory: &'a mut Memory<'t, H>,
    pub objects: &'a mut Objects,
    pub tenancy: &'a mut Tenancy,
}

impl<H: Host> Grantor<'_, '_, H> {
    /// The most that one block can add to what the store uses.
    pub(super) fn block_cost_bytes(&self, request: &Allocation) -> u64 {
        request.block_bytes.saturating_add(self.memory.space.page_bytes() + TABLE_GROWTH_BYTES)
    }

    /// Less than a grant leaves free, so that a job can join a store that is full of objects.
    pub(super) fn scope_cost_bytes(&self) -> u64 {
        (3 * self.memory.space.page_bytes()).min(TABLE_GROWTH_BYTES)
    }

    /// Tries ever more intrusive ways to find room. A shortage may end when a punch does.
    pub(super) fn allocate(
        &mut self,
        member: MemberId,
        request: &Allocation,
    ) -> Result<Grant, Shortage> {
        self.refuse_if_hopeless(request)?;
        self.note_payer(request.payer);
        let count = u64::from(request.count).min(MAX_BATCH_BYTES / request.block_bytes).max(1);
        self.memory.release_margins();
        if let Some(grant) = self.grant_warm(member, request, count) {
            return Ok(grant);
        }
        self.objects.sweep(self.memory);
        // For a batch of small blocks, slow producers would only keep taking each other's.
        if count == 1 {
            self.objects.take_idle(self.memory, YIELD_IDLE_MS);
        }
        // The rest of a huge page would otherwise go one block at a time.
        let warm = (0..=count.ilog2())
            .find_map(|halvings| self.grant_warm(member, request, count >> halvings));
        if let Some(grant) = warm.or_else(|| self.grant_cold(member, request, count).ok()) {
            return Ok(grant);
        }
        self.objects.collect_all(self.memory);
        if let Some(grant) = self.grant_warm(member, request, 1) {
            return Ok(grant);
        }
        self.grant_cold(member, request, 1)
            .inspect_err(|shortage| self.make_room(self.block_cost_bytes(request), shortage))
    }

    pub(super) fn note_payer(&mut self, payer: Payer) {
        let first_payer = *self.admission.first_payer.get_or_insert(payer);
        self.admission.has_several_payers |= first_payer != payer;
    }

    fn refuse_if_hopeless(&self, request: &Allocation) -> Result<(), Shortage> {
        let headroom = request.room.free_bytes.saturating_add(request.room.arena_backed_bytes);
        let arena_bytes = self.memory.space.arena_bytes();
        let less_table =
            |(limit, bytes): (_, u64)| (limit, bytes.saturating_sub(2 * TABLE_GROWTH_BYTES));
        let limits = [
            self.tenancy.own_limit().map(less_table),
            self.tenancy.share.as_ref().map(|share| share.limit()).map(less_table),
            Some((Limit::Headroom, headroom.max(self.memory.space.committed_bytes()))),
            Some((Limit::Arena { bytes: arena_bytes }, arena_bytes)),
        ];
        match limits.into_iter().flatten().find(|(_, bytes)| request.block_bytes > *bytes) {
            Some((limit, bytes)) => Err(Shortage { hopeless: true, ..Shortage::of(limit, bytes) }),
            None => Ok(()),
        }
    }

    /// The disk pins the huge pages that it works on, so in a store that spills a punch often
    /// frees nothing. What is left counts against every limit until it has gone.
    fn stuck_bytes(&self) -> u64 {
        if self.objects.spills.is_enabled { self.memory.excess_bytes() } else { 0 }
    }

    /// What is left of the headroom that the writer read.
    pub(super) fn headroom_bytes(&self, request: &Allocation) -> u64 {
        let committed = self.memory.space.committed_bytes() + self.stuck_bytes();
        let headroom = request.room.free_bytes.saturating_add(request.room.arena_backed_bytes);
        // What has been punched since the reading may have been another cgroup's.
        let most =
            if self.admission.has_several_payers { request.room.free_bytes } else { u64::MAX };
        headroom.saturating_sub(committed).min(most)
    }

    /// The nearer of the store's limit and the writer's headroom, and the room under it.
    fn room(&self, request: &Allocation) -> (Limit, u64) {
        let headroom = (Limit::Headroom, self.headroom_bytes(request));
        let Some((limit, bytes)) = self.tenancy.own_limit() else { return headroom };
        let left = bytes
            .saturating_sub(self.memory.used_bytes() + self.stuck_bytes() + TABLE_GROWTH_BYTES);
        if left <= headroom.1 { (limit, left) } else { headroom }
    }

    /// Whole pages are aligned to a page, so that a member can map them on their own.
    fn alignment(&self, request: &Allocation) -> u64 {
        let page_bytes = self.memory.space.page_bytes();
        if request.block_bytes.is_multiple_of(page_bytes) { page_bytes } else { BLOCK_ALIGNMENT }
    }

    fn check_vacancy(&self) -> Result<(), Shortage> {
        let ledger = &self.memory.ledger;
        let full = || Shortage::of(Limit::Objects { count: ledger.capacity() }, 0);
        ledger.has_vacancy().then_some(()).ok_or_else(full)
    }

    pub(super) fn grant_warm(
        &mut self,
        member: MemberId,
        request: &Allocation,
        count: u64,
    ) -> Option<Grant> {
        let (memory, bytes) = (&*self.memory, request.block_bytes * count);
        let start = memory.space.find_warm(bytes, self.alignment(request), request.payer)?;
        // Even warm blocks need slots, and the table counts towards the limit.
        let growth = if memory.ledger.can_grant_in_place(count) { 0 } else { TABLE_GROWTH_BYTES };
        let is_admitted =
            self.tenancy.limit_bytes.is_none_or(|limit| memory.used_bytes() + growth <= limit)
                && memory.ledger.has_vacancy()
                && self.tenancy.borrow(memory, growth).is_ok()
                && memory.back_next_slot();
        is_admitted.then(|| self.grant(member, request, start..start + bytes, start + bytes))
    }

    pub(super) fn grant_cold(
        &mut self,
        member: MemberId,
        request: &Allocation,
        count: u64,
    ) -> Result<Grant, Shortage> {
        self.check_vacancy()?;
        let (space, bytes) = (&self.memory.space, request.block_bytes * count);
        let start = space.find_free(bytes, self.alignment(request), request.payer);
        let start = start.ok_or(Shortage::of(Limit::Arena { bytes: space.arena_bytes() }, 0))?;
        let blocks = start..start + bytes;
        let (limit, room_bytes) = self.room(request);
        // The rest of a cold page is nobody else's until this writer has backed it.
        let last_cold = space.cold_pages(&blocks).pop();
        let paged = start..last_cold.map_or(blocks.end, |pages| pages.end.max(blocks.end));
        // Backing on to the end of a huge page makes the following blocks several times cheaper.
        let wants_huge = request.huge_pages && space.committed_bytes() + bytes >= HUGE_FROM_BYTES;
        let stretched =
            wants_huge.then(|| space.stretched_end(&paged, HUGE_PAGE_BYTES, request.payer));
        let admit = |end: u64| {
            let cold_bytes = space.cold_pages(&(start..end)).iter().map(size).sum::<u64>();
            if room_bytes == 0 || cold_bytes > room_bytes {
                return Err(Shortage::of(limit, room_bytes));
            }
            let less_table = |s: Shortage| {
                Shortage::of(s.limit, s.room_bytes.saturating_sub(TABLE_GROWTH_BYTES))
            };
            self.tenancy
                .borrow(self.memory, cold_bytes + TABLE_GROWTH_BYTES)
                .map(|()| end)
                .map_err(less_table)
        };
        let end = stretched.and_then(|end| admit(end).ok()).map_or_else(|| admit(paged.end), Ok)?;
        if !self.memory.back_next_slot() {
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
        let Self { admission, memory, tenancy, .. } = self;
        let mut cold = memory.space.take(memory.now, &(blocks.start..end));
        if let Some(inspection) = &mut tenancy.inspection {
            inspection.note_granted(&(blocks.start..end));
        }
        let cold_bytes = cold.iter().map(size).sum::<u64>();
        admission.grants += 1;
        admission.cold_granted_bytes += cold_bytes;
        admission.peak_bytes = admission.peak_bytes.max(memory.space.committed_bytes());
        if cold.len() > MAX_COLD_RANGES {
            let all = cold[0].start..cold[cold.len() - 1].end;
            cold = vec![all];
        }
        let ids: Vec<_> = (blocks.clone().step_by(to_usize(request.block_bytes)))
            .map_while(|offset| {
                let block = Block::new(offset, request.block_bytes, member, request.payer);
                memory.grant_slot(block, !cold.is_empty())
            })
            .collect();
        if let Some(first) =
            ids.first().filter(|_| cold_bytes > 0 && !memory.abilities.counts_pages)
        {
            admission.backings.note(first.slot(), cold_bytes);
        }
        let margin = blocks.start + ids.len() as u64 * request.block_bytes..end;
        match ids.first() {
            Some(first) if !margin.is_empty() => _ = memory.margins.insert(first.slot(), margin),
            _ => memory.space.give_back(margin, memory.now, request.payer),
        }
        Grant { blocks: ids, offset: blocks.start, cold }
    }

    /// Grants a slot with no block. That costs nothing unless the table has to grow.
    pub(super) fn open_scope(&mut self, member: MemberId) -> Result<ObjectId, Shortage> {
        if self.book_slot().is_err() {
            self.objects.collect_all(self.memory);
            self.book_slot().inspect_err(|short| self.make_room(self.scope_cost_bytes(), short))?;
        }
        let scope = self.memory.grant_slot(Block::new(0, 0, member, Payer::default()), false);
        scope.ok_or(Shortage::of(Limit::Kernel, 0))
    }

    fn book_slot(&self) -> Result<(), Shortage> {
        self.check_vacancy()?;
        let (memory, bytes) = (&*self.memory, self.scope_cost_bytes());
        if memory.ledger.can_grant_in_place(1) {
            return Ok(());
        }
        let left = |(limit, bytes): (_, u64)| (limit, bytes.saturating_sub(memory.used_bytes()));
        let headroom = (Limit::Headroom, memory.host.headroom_bytes());
        let mut limits = self.tenancy.own_limit().map(left).into_iter().chain([headroom]);
        match limits.find(|(_, room_bytes)| *room_bytes < bytes) {
            Some((limit, room_bytes)) => Err(Shortage::of(limit, room_bytes)),
            None => self.tenancy.borrow(memory, bytes),
        }
    }

    /// Warm memory in the wrong places is given back, to be backed again in the right one.
    fn make_room(&mut self, wanted_bytes: u64, shortage: &Shortage) {
        if self.memory.space.returning_bytes() > 0 || !shortage.limit.is_on_memory() {
            return;
        }
        if self.admission.next_stuck_punch <= self.memory.now && self.stuck_bytes() > 0 {
            self.admission.next_stuck_punch = self.memory.now + STUCK_PUNCH_MS;
            self.memory.punch_again();
        }
        self.memory.space.evict(wanted_bytes.saturating_sub(shortage.room_bytes));
        self.memory.return_table_pages(0);
    }
}

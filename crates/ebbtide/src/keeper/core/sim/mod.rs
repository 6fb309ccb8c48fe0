//! A keeper on a simulated kernel and clock, and the steps that real members take.
#![allow(clippy::unwrap_used)]
// The fuzzers use only a part.
#![cfg_attr(not(test), allow(dead_code))]

mod caching;
mod faults;
mod kernel;
pub(crate) mod mischief;

use std::ops::Range;

#[cfg(test)]
pub(super) use faults::{Call, Faults};
use kernel::Kernel;
#[cfg(test)]
pub(super) use kernel::owner;

use super::runs::size;
use super::{ClientId, Keeper, Millis};
use crate::keeper::Config;
use crate::protocol::{Allocation, Grant, Payer, Reply, Request, Room, Shortage, Stats};
use crate::table::{Hold, MemberId, ObjectId, Slot, Table, Word};
use crate::units::{GIB, to_usize};

pub(super) const PAGE: u64 = 4096;
pub(super) const SLOTS: u32 = 512;
pub(super) const ARENA_BYTES: u64 = 16 * GIB;
/// The table's header, member records and dirty bits.
pub(super) const HEADER_BYTES: u64 = 2 * PAGE;

/// A block as its producer knows it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Block {
    pub id: ObjectId,
    pub range: Range<u64>,
}

pub(super) struct Sim<'t> {
    pub keeper: Keeper<'t, Kernel<'t>>,
    pub table: Table<'t>,
    pub now: Millis,
    pub huge_pages: bool,
    /// Members take turns to be in each of this many.
    pub cgroups: u16,
    /// Every hole punched in the arena so far.
    pub holes: Vec<Range<u64>>,
    last_client: ClientId,
}

pub(super) fn blank_table() -> Vec<Word> {
    (0..Table::word_count(SLOTS)).map(|_| Word::new(0)).collect()
}

impl Sim<'static> {
    pub(super) fn new(config: Config) -> Self {
        Self::on(blank_table().leak(), config)
    }
}

impl<'t> Sim<'t> {
    pub(super) fn on(words: &'t [Word], config: Config) -> Self {
        let table = Table::new(words, SLOTS);
        let keeper = Keeper::new(Kernel::new(words), table, &config, ARENA_BYTES, PAGE);
        Self {
            keeper,
            table,
            now: 0,
            huge_pages: false,
            cgroups: 1,
            holes: Vec::new(),
            last_client: 0,
        }
    }

    pub(super) fn kernel(&mut self) -> &mut Kernel<'t> {
        &mut self.keeper.memory.host
    }

    pub(super) fn backed_bytes(&self) -> u64 {
        self.keeper.memory.host.arena_bytes()
    }

    pub(super) fn is_backed(&self, range: &Range<u64>) -> bool {
        self.keeper.memory.host.backed.gaps(range).next().is_none()
    }

    pub(super) fn slot(&self, id: ObjectId) -> Slot<'t> {
        self.table.slot(id.slot()).unwrap()
    }

    /// Returns whether there was a punch to finish.
    pub(super) fn finish_punch(&mut self) -> bool {
        let Some(mut punch) = self.kernel().punches.pop_front() else { return false };
        self.kernel().punch(&mut punch);
        self.holes.extend(punch.arena.iter().cloned());
        self.keeper.punched(self.now, punch);
        true
    }

    /// Returns whether there was such a transfer.
    pub(super) fn finish_transfer(&mut self, position: usize) -> bool {
        let Some(transfer) = self.kernel().transfers.remove(position) else { return false };
        let outcome = self.kernel().transfer(&transfer);
        self.keeper.transferred(self.now, transfer, outcome);
        true
    }

    /// Finishes the punches and transfers that are under way, but not those that follow from them.
    pub(super) fn finish_work(&mut self) {
        for _ in 0..self.keeper.memory.host.punches.len() {
            self.finish_punch();
        }
        for _ in 0..self.keeper.memory.host.transfers.len() {
            self.finish_transfer(0);
        }
    }

    pub(super) fn tick(&mut self) {
        self.keeper.tick(self.now);
        assert!(self.keeper.next_tick() > self.now, "the keeper would spin");
    }

    /// Lets time pass. A punch or a transfer ends just before the tick after the one that started it.
    pub(super) fn advance(&mut self, duration_ms: Millis) {
        let end = self.now + duration_ms;
        while let due = self.keeper.next_tick().max(self.now)
            && due <= end
        {
            self.now = due;
            self.finish_work();
            self.tick();
        }
        self.now = end;
    }

    /// Whatever the table says, each byte of the arena has exactly one place in the keeper's books.
    pub(super) fn check_books(&self) {
        let keeper = &self.keeper;
        let punches = keeper.memory.host.punches.iter().flat_map(|punch| &punch.arena);
        let others = punches
            .chain(keeper.memory.space.to_punch())
            .chain(keeper.memory.margins.values())
            .cloned();
        let blocks = keeper.memory.ledger.iter().map(|(_, block)| block.range());
        let free = keeper.memory.space.free().iter();
        let mut ranges: Vec<_> = blocks.chain(others).chain(free).filter(|r| size(r) > 0).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        let end = ranges.iter().fold(0, |at, range| {
            assert_eq!(at, range.start, "bytes are lost or used twice");
            range.end
        });
        assert_eq!(end, ARENA_BYTES);
    }

    pub(super) fn send(&mut self, request: Request) -> ClientId {
        self.last_client += 1;
        self.keeper.handle(self.now, self.last_client, request);
        self.last_client
    }

    pub(super) fn reply_to(&mut self, client: ClientId) -> Option<Reply> {
        let position = self.keeper.clients.replies.iter().position(|(to, _)| *to == client)?;
        Some(self.keeper.clients.replies.remove(position).1)
    }

    pub(super) fn call(&mut self, request: Request) -> Reply {
        let client = self.send(request);
        self.await_reply(client)
    }

    /// For a member that is interrupted as soon as it has to wait.
    pub(super) fn call_or_hang_up(&mut self, request: Request) -> Option<Reply> {
        let client = self.send(request);
        let reply = self.reply_to(client);
        if reply.is_none() {
            self.keeper.disconnected(client);
        }
        reply
    }

    pub(super) fn await_reply(&mut self, client: ClientId) -> Reply {
        for _ in 0..3_000 {
            if let Some(reply) = self.reply_to(client) {
                return reply;
            }
            if !self.finish_punch() && !self.finish_transfer(0) {
                self.advance(1);
            }
        }
        panic!("the keeper never replied");
    }

    pub(super) fn stats(&mut self) -> Stats {
        match self.call(Request::Stats) {
            Reply::Stats(stats) => stats,
            other => panic!("{other:?}"),
        }
    }

    pub(super) fn join(&mut self) -> MemberId {
        let member = self.table.free_members().next().unwrap();
        self.kernel().present.insert(member);
        assert!(self.table.enrol(member));
        member
    }

    /// Nothing tells the keeper, as when a child has inherited the connection.
    pub(super) fn kill(&mut self, member: MemberId) {
        self.kernel().present.remove(&member);
    }

    pub(super) fn payer(&self, member: MemberId) -> Payer {
        Payer((member.index() % self.cgroups).into())
    }

    pub(super) fn allocation(&self, member: MemberId, block_bytes: u64, count: u16) -> Allocation {
        let arena_backed_bytes = self.backed_bytes();
        let free_bytes = self.keeper.memory.host.capacity_bytes.saturating_sub(arena_backed_bytes);
        let (room, huge_pages) = (Room { arena_backed_bytes, free_bytes }, self.huge_pages);
        let payer = self.payer(member);
        Allocation {
            member: member.index(),
            block_bytes,
            count,
            wait_ms: 0,
            room,
            huge_pages,
            payer,
        }
    }

    pub(super) fn ask(
        &mut self,
        member: MemberId,
        bytes: u64,
        count: u16,
    ) -> Result<Grant, Shortage> {
        match self.call(Request::Allocate(self.allocation(member, bytes, count))) {
            Reply::Granted(grant) => Ok(grant),
            Reply::Short(shortage) => Err(shortage),
            other => panic!("{other:?}"),
        }
    }

    /// The draft that the block becomes, unless it is held or has been taken back.
    pub(super) fn claim(&mut self, member: MemberId, block: &Block) -> Option<Block> {
        let id = ObjectId::new(block.id.slot(), block.id.generation() + 1);
        let claimed = self.slot(id).claim(member, block.id.generation());
        if claimed && !block.range.is_empty() {
            self.kernel().contents.insert(block.range.clone(), id);
        }
        claimed.then(|| Block { id, range: block.range.clone() })
    }

    /// Stops at the first block that the keeper has taken back.
    pub(super) fn claim_all(&mut self, member: MemberId, grant: &Grant, bytes: u64) -> Vec<Block> {
        let starts = (grant.offset..).step_by(to_usize(bytes));
        let blocks = grant.blocks.iter().zip(starts);
        blocks
            .map_while(|(&id, start)| {
                self.claim(member, &Block { id, range: start..start + bytes })
            })
            .collect()
    }

    pub(super) fn back(&mut self, grant: &Grant) {
        grant.cold.iter().for_each(|pages| self.kernel().back(pages.clone()));
        grant.blocks.iter().for_each(|id| self.slot(*id).note_backed());
    }

    pub(super) fn draft(&mut self, member: MemberId, bytes: u64) -> Block {
        let grant = self.ask(member, bytes, 1).unwrap();
        let block = self.claim_all(member, &grant, bytes).remove(0);
        self.back(&grant);
        assert!(self.is_backed(&block.range), "{block:?} would be written before it is backed");
        block
    }

    /// Leaves the member with a ref only.
    pub(super) fn seal(&self, member: MemberId, draft: &Block, len: u64) {
        let slot = self.slot(draft.id);
        slot.set_len(len);
        slot.seal(member);
        slot.release(member, Hold::View);
    }

    pub(super) fn put(&mut self, member: MemberId, bytes: u64) -> Block {
        let block = self.draft(member, bytes);
        self.seal(member, &block, bytes);
        block
    }

    pub(super) fn release(&self, member: MemberId, block: &Block) {
        self.slot(block.id).release(member, Hold::Ref);
    }

    /// Puts `count` objects and drops them all. Returns how much had to be newly backed.
    pub(super) fn burst(&mut self, member: MemberId, bytes: u64, count: u64) -> u64 {
        let before = self.keeper.admission.cold_granted_bytes;
        let blocks: Vec<_> = (0..count).map(|_| self.put(member, bytes)).collect();
        blocks.iter().for_each(|block| self.release(member, block));
        self.keeper.admission.cold_granted_bytes - before
    }

    /// Asks for a spilled object as a reader with a view does, up to the request that it waits on.
    pub(super) fn start_restore(&mut self, member: MemberId, object: ObjectId) -> Option<ClientId> {
        let client = self.send(Request::Restore { object, into: None });
        let Some((_, Reply::Spilled { bytes, .. })) =
            self.keeper.clients.replies.iter().find(|(to, _)| *to == client).cloned()
        else {
            return Some(client);
        };
        self.reply_to(client);
        let grant = self.ask(member, bytes, 1).ok()?;
        let draft = self.claim_all(member, &grant, bytes).remove(0);
        self.back(&grant);
        let client = self.send(Request::Restore { object, into: Some(draft.id) });
        self.slot(draft.id).release(member, Hold::View);
        Some(client)
    }

    pub(super) fn open_scope(&mut self, member: MemberId) -> Option<Block> {
        let Reply::Object(Some(id)) =
            self.call_or_hang_up(Request::OpenScope { member: member.index() })?
        else {
            return None;
        };
        let scope = self.claim(member, &Block { id, range: 0..0 }).unwrap();
        self.seal(member, &scope, 0);
        Some(scope)
    }
}

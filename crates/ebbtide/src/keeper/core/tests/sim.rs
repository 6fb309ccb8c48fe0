//! A kernel that tracks backed pages, a clock, and the steps that real members take.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use rangemap::{RangeMap, RangeSet};

use crate::keeper::Config;
use crate::keeper::core::runs::size;
use crate::keeper::core::{ClientId, Host, Keeper, Millis, Punch, Transfer, Transferred};
use crate::protocol::{Allocation, DiskFault, Grant, Payer, Reply, Request, Room, Shortage, Stats};
use crate::sys::process::ProcessId;
use crate::table::{GROUP_SLOTS, Hold, MemberId, ObjectId, Shared, Slot, Table, Word};
use crate::units::GIB;

pub(super) const PAGE: u64 = 4096;
pub(super) const SLOTS: u32 = 512;
pub(super) const ARENA_BYTES: u64 = 16 * GIB;
/// The table's header, member records and dirty bits.
pub(super) const HEADER_BYTES: u64 = 2 * PAGE;

pub(super) struct Kernel<'t> {
    table: Table<'t>,
    pub backed: RangeSet<u64>,
    /// Pages that a punch does not free.
    pub pinned: RangeSet<u64>,
    /// Allocated and never touched, which a search for pages does not find.
    pub hidden_bytes: u64,
    pub punches: VecDeque<Punch>,
    pub transfers: VecDeque<Transfer>,
    /// Whose bytes are in the arena, and in the spill file.
    pub contents: RangeMap<u64, ObjectId>,
    pub file: RangeMap<u64, ObjectId>,
    pub written_bytes: u64,
    /// What all transfers fail with.
    pub disk_fault: Option<DiskFault>,
    pub present: BTreeSet<MemberId>,
    pub running: BTreeSet<u32>,
    /// What the cgroup allows the arena, once the processes' own heaps are taken off.
    pub capacity_bytes: u64,
    pub headroom_reads: Cell<u64>,
}

impl Host for Kernel<'_> {
    fn is_present(&self, member: MemberId) -> bool {
        self.present.contains(&member)
    }

    fn can_watch(&self, process: ProcessId) -> bool {
        self.is_running(process)
    }

    fn is_running(&self, process: ProcessId) -> bool {
        self.running.contains(&process.pid)
    }

    fn arena_backed_bytes(&self) -> u64 {
        self.backed.iter().map(size).sum::<u64>() + self.hidden_bytes
    }

    /// A group's first slot is granted first, and keeps its generation until it is punched.
    fn table_backed_bytes(&self) -> u64 {
        let firsts = (0..SLOTS).step_by(GROUP_SLOTS as usize).filter_map(|i| self.table.slot(i));
        HEADER_BYTES + PAGE * firsts.filter(|slot| slot.state().generation() != 0).count() as u64
    }

    fn has_pages_in(&self, range: &Range<u64>) -> bool {
        self.backed.overlaps(range)
    }

    fn headroom_bytes(&self) -> u64 {
        self.headroom_reads.set(self.headroom_reads.get() + 1);
        self.capacity_bytes.saturating_sub(self.arena_backed_bytes())
    }

    fn pid(&self) -> u32 {
        1
    }

    fn start_punch(&mut self, punch: Punch) {
        for hole in &punch.arena {
            assert!(hole.start % PAGE == 0 && hole.end % PAGE == 0, "{hole:?} splits a page");
        }
        self.punches.push_back(punch);
    }

    fn start_transfer(&mut self, transfer: Transfer) {
        self.transfers.push_back(transfer);
    }
}

/// A block as its producer knows it.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Block {
    pub id: ObjectId,
    pub range: Range<u64>,
}

pub(super) struct Sim<'t> {
    pub keeper: Keeper<'t, Kernel<'t>>,
    pub words: &'t [Word],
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
        let kernel = Kernel {
            table,
            backed: RangeSet::new(),
            pinned: RangeSet::new(),
            hidden_bytes: 0,
            punches: VecDeque::new(),
            transfers: VecDeque::new(),
            contents: RangeMap::new(),
            file: RangeMap::new(),
            written_bytes: 0,
            disk_fault: None,
            present: BTreeSet::new(),
            running: BTreeSet::new(),
            capacity_bytes: 8 * GIB,
            headroom_reads: Cell::new(0),
        };
        let keeper = Keeper::new(kernel, table, &config, ARENA_BYTES, PAGE);
        Self {
            keeper,
            words,
            table,
            now: 0,
            huge_pages: false,
            cgroups: 1,
            holes: Vec::new(),
            last_client: 0,
        }
    }

    pub(super) fn kernel(&mut self) -> &mut Kernel<'t> {
        &mut self.keeper.host
    }

    pub(super) fn backed_bytes(&self) -> u64 {
        self.keeper.host.arena_backed_bytes()
    }

    pub(super) fn is_backed(&self, range: &Range<u64>) -> bool {
        self.keeper.host.backed.gaps(range).next().is_none()
    }

    pub(super) fn slot(&self, id: ObjectId) -> Slot<'t> {
        self.table.slot(id.slot()).unwrap()
    }

    /// Returns whether there was a punch to finish.
    pub(super) fn finish_punch(&mut self) -> bool {
        let kernel = &mut self.keeper.host;
        let Some(punch) = kernel.punches.pop_front() else { return false };
        for hole in &punch.arena {
            kernel.pinned.gaps(hole).for_each(|pages| kernel.backed.remove(pages));
            kernel.contents.remove(hole.clone());
            self.holes.push(hole.clone());
        }
        for hole in &punch.table {
            self.words[hole.start as usize / 8..hole.end as usize / 8]
                .iter()
                .for_each(|word| word.write(0));
        }
        self.keeper.punched(self.now, punch);
        true
    }

    /// Returns whether there was such a transfer. An object's id stands for its checksum.
    pub(super) fn finish_transfer(&mut self, position: usize) -> bool {
        let kernel = &mut self.keeper.host;
        let Some(transfer) = kernel.transfers.remove(position) else { return false };
        let whose = |map: &RangeMap<u64, ObjectId>, range: &Range<u64>| {
            let found = map.get_key_value(&range.start).filter(|(run, _)| run.end >= range.end);
            found.map_or(ObjectId(0), |(_, id)| *id)
        };
        let outcome = match &transfer {
            Transfer::Write { memory, file_offset, known, .. } => {
                let id = whose(&kernel.contents, memory);
                let fault = kernel.disk_fault.filter(|_| *known != Some(id.0));
                if *known != Some(id.0) {
                    let written = if fault.is_some() { ObjectId(0) } else { id };
                    kernel.file.insert(*file_offset..file_offset + size(memory), written);
                    kernel.written_bytes += size(memory);
                }
                fault.map_or(Ok(id.0), Err)
            }
            Transfer::Read { memory, file_offset, .. } => {
                let id = whose(&kernel.file, &(*file_offset..file_offset + size(memory)));
                kernel.contents.insert(memory.clone(), id);
                kernel.disk_fault.map_or(Ok(id.0), Err)
            }
            Transfer::Peek { .. } => Ok(0),
            Transfer::Punch(holes) => {
                holes.iter().for_each(|hole| kernel.file.remove(hole.clone()));
                Ok(0)
            }
        };
        let outcome = outcome.map(|checksum| Transferred { checksum, bytes: Vec::new() });
        self.keeper.transferred(self.now, transfer, outcome);
        true
    }

    /// Lets time pass. A punch or a transfer ends just before the tick after the one that started it.
    pub(super) fn advance(&mut self, duration_ms: Millis) {
        let end = self.now + duration_ms;
        while let due = self.keeper.next_tick().max(self.now)
            && due <= end
        {
            self.now = due;
            for _ in 0..self.keeper.host.punches.len() {
                self.finish_punch();
            }
            for _ in 0..self.keeper.host.transfers.len() {
                self.finish_transfer(0);
            }
            self.keeper.tick(due);
            assert!(self.keeper.next_tick() > due, "the keeper would spin");
        }
        self.now = end;
    }

    pub(super) fn send(&mut self, request: Request) -> ClientId {
        self.last_client += 1;
        self.keeper.handle(self.now, self.last_client, request);
        self.last_client
    }

    pub(super) fn reply_to(&mut self, client: ClientId) -> Option<Reply> {
        let position = self.keeper.replies.iter().position(|(to, _)| *to == client)?;
        Some(self.keeper.replies.remove(position).1)
    }

    pub(super) fn call(&mut self, request: Request) -> Reply {
        let client = self.send(request);
        self.await_reply(client)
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
        let free_bytes = self.keeper.host.capacity_bytes.saturating_sub(arena_backed_bytes);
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
        let starts = (grant.offset..).step_by(bytes as usize);
        let blocks = grant.blocks.iter().zip(starts);
        blocks
            .map_while(|(&id, start)| {
                self.claim(member, &Block { id, range: start..start + bytes })
            })
            .collect()
    }

    pub(super) fn back(&mut self, grant: &Grant) {
        self.kernel().backed.extend(grant.cold.iter().cloned());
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
        let before = self.keeper.cold_granted_bytes;
        let blocks: Vec<_> = (0..count).map(|_| self.put(member, bytes)).collect();
        blocks.iter().for_each(|block| self.release(member, block));
        self.keeper.cold_granted_bytes - before
    }

    /// Asks for a spilled object as a reader with a view does, up to the request that it waits on.
    pub(super) fn start_restore(&mut self, member: MemberId, object: ObjectId) -> Option<ClientId> {
        let client = self.send(Request::Restore { object, into: None });
        let Some((_, Reply::Spilled { bytes, .. })) =
            self.keeper.replies.iter().find(|(to, _)| *to == client).cloned()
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
        let Reply::Object(Some(id)) = self.call(Request::OpenScope { member: member.index() })
        else {
            return None;
        };
        let scope = self.claim(member, &Block { id, range: 0..0 }).unwrap();
        self.seal(member, &scope, 0);
        Some(scope)
    }
}

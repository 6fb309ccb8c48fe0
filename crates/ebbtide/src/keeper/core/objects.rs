//! Finding blocks that nobody holds, and taking them back.
//!
//! A released block is first left to its producer, which can recycle it without asking. The
//! keeper takes it once it has been idle for a while, or sooner if someone needs the space.

use std::collections::VecDeque;
use std::ops::Range;

use super::caches::{Among, Caches};
use super::custody::Custody;
use super::host::{Host, Millis};
use super::members::Members;
use super::memory::Memory;
use super::names::Names;
use super::origins::Origins;
use super::pins::Pins;
use super::runs::size;
use super::spilling::Spills;
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::Payer;
use crate::table::{GROUP_SLOTS, ObjectId, Phase, Slot, State};

/// How long a producer has to reuse a block, when nobody else wants the space.
const LEAVE_IDLE_MS: Millis = 1_000;
/// The same, when the alternative is cold memory. Any shorter, and busy producers would take
/// each other's blocks and never stop asking.
pub(super) const YIELD_IDLE_MS: Millis = 100;
/// Time for a member to claim what it was just granted.
const CLAIM_MS: Millis = 100;

/// Slots to come back to, oldest first. An entry is void if its object has changed since.
type Agenda = VecDeque<(Millis, ObjectId)>;

/// Freed ranges, gathered so that neighbours enter the extent map as one.
#[derive(Default)]
struct Freed {
    ranges: Vec<(Range<u64>, Millis, Payer)>,
    ended_a_scope: bool,
    has_abandoned: bool,
}

impl Freed {
    /// Returns whether anything was freed.
    fn settle(mut self, memory: &mut Memory<'_, impl Host>) -> bool {
        if self.ended_a_scope {
            let ticketed = memory.granted_slots().filter(|(_, slot)| slot.has_ticket());
            ticketed.for_each(|(index, _)| memory.table.mark_dirty(index));
        }
        self.ranges.sort_unstable_by_key(|(range, ..)| range.start);
        self.ranges.dedup_by(|(next, next_time, next_payer), (last, last_time, last_payer)| {
            let continues =
                (last.end, last_time, last_payer) == (next.start, next_time, next_payer);
            last.end = if continues { next.end } else { last.end };
            continues
        });
        let any = !self.ranges.is_empty() || self.has_abandoned;
        for (range, used_at, payer) in self.ranges {
            memory.space.give_back(range, used_at, payer);
        }
        any
    }
}

/// All that keeps an object or its block, and so has a say in taking it back.
pub(super) struct Objects {
    pub members: Members,
    pub caches: Caches,
    pub custody: Custody,
    pub names: Names,
    pub origins: Origins,
    pub pins: Pins,
    pub spills: Spills,
    idle: Agenda,
    oversized: Agenda,
}

impl Objects {
    pub(super) fn new(page_bytes: u64) -> Self {
        let (members, caches, custody, names, origins, pins, idle, oversized) = Default::default();
        let spills = Spills::new(None, page_bytes);
        Self { members, caches, custody, names, origins, pins, spills, idle, oversized }
    }

    pub(super) fn has_idle(&self) -> bool {
        !self.idle.is_empty()
    }

    /// Stands for the size of the keeper's heap. All other collections go with these, or are small.
    pub(super) fn record_count(&self, memory: &Memory<'_, impl Host>) -> u64 {
        let queued = self.idle.len() + self.oversized.len() + self.caches.record_count();
        let listed = memory.ledger.len() + memory.space.piece_count() + queued;
        listed as u64 + self.custody.len() + self.names.weight()
    }

    /// An object's length, be it in memory or on disk.
    pub(super) fn bytes_in(&self, memory: &Memory<'_, impl Host>, index: u32) -> u64 {
        match self.spills.record(index).zip(memory.table.slot(index)) {
            Some((record, slot)) => slot.len().min(record.bytes),
            None => memory.live_bytes_in(index),
        }
    }

    /// Finds out which members and jobs have ended.
    pub(super) fn probe(&mut self, memory: &mut Memory<'_, impl Host>) {
        if Guard::Reaping.is_on() {
            self.members.bury_dead(memory, &mut self.pins);
        }
        self.custody.release_ended_jobs(memory);
    }

    /// For a routine tick: makes warm what its producer has had time to reuse.
    pub(super) fn collect(&mut self, memory: &mut Memory<'_, impl Host>) {
        if self.members.is_probe_due(memory.now, memory.table.members().count()) {
            self.probe(memory);
        }
        self.sweep(memory);
        self.take_idle(memory, LEAVE_IDLE_MS.min(memory.space.base_retention_ms()));
        self.cut_slack(memory, LEAVE_IDLE_MS);
    }

    /// Makes warm all that could be.
    pub(super) fn collect_all(&mut self, memory: &mut Memory<'_, impl Host>) {
        if !self.members.was_just_probed(memory.now) {
            self.probe(memory);
        }
        self.sweep(memory);
        self.take_idle(memory, 0);
        self.cut_slack(memory, 0);
    }

    /// Has caches give back at least `bytes` if they hold that much, and returns how much.
    pub(super) fn shed(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        among: Among,
        bytes: u64,
    ) -> u64 {
        let shed_bytes = self.caches.shed(memory, &mut self.custody, among, bytes);
        if shed_bytes > 0 {
            self.sweep(memory);
        }
        shed_bytes
    }

    /// Looks at whatever has changed, until freeing one object has freed no other.
    pub(super) fn sweep(&mut self, memory: &mut Memory<'_, impl Host>) {
        memory.release_margins();
        loop {
            let mut freed = Freed::default();
            for group in memory.table.take_dirty(memory.ledger.group_count()) {
                for slot in group * GROUP_SLOTS..(group + 1) * GROUP_SLOTS {
                    self.examine(memory, slot, &mut freed);
                }
            }
            if !freed.settle(memory) {
                return;
            }
        }
    }

    fn examine(&mut self, memory: &mut Memory<'_, impl Host>, index: u32, freed: &mut Freed) {
        let Some(slot) = memory.granted_slot(index) else { return };
        if Guard::TicketsEnd.is_on() {
            slot.void_ticket_unless_open(|scope| memory.scope_in(scope));
        }
        self.spills.rank(memory, &self.pins, index, slot);
        let (state, is_held) = (slot.state(), slot.is_held());
        // A cache keeps its chunks without a hold, so that a member can give one up.
        let is_held = is_held || state.phase() == Phase::Sealed && self.caches.keeps(index);
        let has_slack = is_held && self.slack(memory, index, slot, state).is_some();
        // Generations that change at every look could otherwise make an agenda grow without end.
        let max_entries = 2 * memory.ledger.capacity() as usize;
        let Some(block) = memory.ledger.get_mut(index) else { return };
        let id = ObjectId::new(index, state.generation());
        if is_held {
            block.idle = None;
            if block.seen.0 != id.generation() {
                block.seen = (id.generation(), memory.now);
            }
            if has_slack && block.oversized != id.generation() && self.oversized.len() < max_entries
            {
                block.oversized = id.generation();
                self.oversized.push_back((memory.now, id));
            }
        } else if (block.orphaned || state.is_adopted()) && state.phase() != Phase::Granted
            || self.idle.len() >= max_entries
        {
            let used_at = block.idle.map_or(memory.now, |(_, since)| since);
            self.take_back(memory, id, used_at, freed);
        } else if block.idle.is_none_or(|(generation, _)| generation != id.generation()) {
            block.idle = Some((id.generation(), memory.now));
            self.idle.push_back((memory.now, id));
        }
    }

    /// Takes back the blocks that have been idle for `idle_ms`.
    pub(super) fn take_idle(&mut self, memory: &mut Memory<'_, impl Host>, idle_ms: Millis) {
        if idle_ms == 0 {
            self.pins.recall_idle(memory);
        }
        let mut freed = Freed::default();
        let mut unclaimed = Vec::new();
        while let Some((since, id)) = pop_due(&mut self.idle, memory.now, idle_ms) {
            if memory.ledger.get(id.slot()).is_none_or(|b| b.idle != Some((id.generation(), since)))
            {
                continue;
            }
            let is_fresh = |slot: Slot<'_>| slot.state().phase() == Phase::Granted;
            if memory.now < since + CLAIM_MS && memory.table.slot(id.slot()).is_some_and(is_fresh) {
                unclaimed.push((since, id));
            } else {
                self.take_back(memory, id, since, &mut freed);
            }
        }
        unclaimed.into_iter().rev().for_each(|entry| self.idle.push_front(entry));
        if freed.settle(memory) {
            self.sweep(memory);
        }
    }

    fn take_back(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        id: ObjectId,
        used_at: Millis,
        freed: &mut Freed,
    ) {
        let Some(slot) = memory.granted_slot(id.slot()) else { return };
        let state = slot.state();
        if self.pins.contains(id.slot()) {
            // Short of a need for room, it stays for as long as its producer could use it.
            if state.is_adopted() || memory.ledger.get(id.slot()).is_some_and(|b| b.orphaned) {
                self.pins.recall(memory, id.slot());
            }
            return;
        }
        let is_cached = state.phase() == Phase::Sealed && self.caches.keeps(id.slot());
        let is_due = !is_cached
            && state.generation() == id.generation()
            && !self.spills.is_in_transfer(id.slot());
        if !is_due || !slot.vacate(state) {
            if let Some(block) = memory.ledger.get_mut(id.slot()) {
                block.idle = None;
            }
            // Losing to another's mark is followed by no release that would bring us back.
            memory.table.mark_dirty(id.slot());
            return;
        }
        let Some(block) = memory.ledger.vacate(memory.now, id) else { return };
        self.custody.release_dependants(memory.table, id, block.is_scope);
        self.origins.forget(id.slot());
        freed.ended_a_scope |= block.is_scope;
        if block.is_scope {
            self.caches.end(memory, &mut self.custody, id.slot());
        } else if block.is_chunk {
            self.caches.forget(memory.table, &mut self.custody, id.slot());
        }
        self.spills.forget(memory.now, id.slot(), block.spill_rank);
        for range in [Some(block.range()), memory.margins.remove(&id.slot())].into_iter().flatten()
        {
            // A chunk goes because its memory is wanted, and a member may have punched it already.
            if state.is_unbacked() || block.is_chunk {
                freed.has_abandoned = true;
                memory.space.abandon(range, block.payer);
            } else {
                freed.ranges.push((range, used_at, block.payer));
            }
        }
    }

    /// The whole pages that a sealed object leaves unused at the end of its block.
    fn slack(
        &self,
        memory: &Memory<'_, impl Host>,
        index: u32,
        slot: Slot<'_>,
        state: State,
    ) -> Option<Range<u64>> {
        let block =
            memory.ledger.get(index).filter(|b| b.bytes > PAGED_FROM_BYTES && !b.is_chunk)?;
        let used_bytes =
            slot.len().clamp(1, block.bytes).next_multiple_of(memory.space.page_bytes());
        let slack = block.offset + used_bytes..block.range().end;
        (state.phase() == Phase::Sealed && !slack.is_empty() && !self.pins.contains(index))
            .then_some(slack)
    }

    /// Shrinks the recycled blocks that have had a smaller object in them for `age_ms`.
    fn cut_slack(&mut self, memory: &mut Memory<'_, impl Host>, age_ms: Millis) {
        while let Some((since, id)) = pop_due(&mut self.oversized, memory.now, age_ms) {
            let Some(slot) = memory.granted_slot(id.slot()) else { continue };
            if slot.adopt_if(|state| state.is_sealed(id.generation()))
                && let Some(slack) = self.slack(memory, id.slot(), slot, slot.state())
                && let Some(block) = memory.ledger.get_mut(id.slot())
            {
                block.bytes -= size(&slack);
                memory.space.give_back(slack, since, block.payer);
            }
        }
    }
}

fn pop_due(agenda: &mut Agenda, now: Millis, age_ms: Millis) -> Option<(Millis, ObjectId)> {
    if agenda.front()?.0.saturating_add(age_ms) > now {
        return None;
    }
    let entry = agenda.pop_front();
    if agenda.len() < agenda.capacity() / 4 {
        agenda.shrink_to(1024.max(2 * agenda.len()));
    }
    entry
}

//! Finding blocks that nobody holds, and taking them back.
//!
//! A released block is first left to its producer, which can recycle it without asking. The
//! keeper takes it once it has been idle for a while, or sooner if someone needs the space.

use std::collections::VecDeque;
use std::ops::Range;

use super::runs::size;
use super::{Host, Keeper, Millis};
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::Payer;
use crate::table::{GROUP_SLOTS, MemberId, ObjectId, Phase, Slot, State};

/// How long a producer has to reuse a block, when nobody else wants the space.
pub(super) const LEAVE_IDLE_MS: Millis = 1_000;
/// The same, when the alternative is cold memory. Any shorter, and busy producers would take
/// each other's blocks and never stop asking.
pub(super) const YIELD_IDLE_MS: Millis = 100;
/// Time for a member to claim what it was just granted.
const CLAIM_MS: Millis = 100;

/// Slots to come back to, oldest first. An entry is void if its object has changed since.
pub(super) type Agenda = VecDeque<(Millis, ObjectId)>;

/// Freed ranges, gathered so that neighbours enter the extent map as one.
#[derive(Default)]
struct Freed {
    ranges: Vec<(Range<u64>, Millis, Payer)>,
    ended_a_scope: bool,
}

impl<'t, H: Host> Keeper<'t, H> {
    /// Looks at whatever has changed, until freeing one object has freed no other.
    pub(super) fn sweep(&mut self) {
        self.release_margins();
        loop {
            let mut freed = Freed::default();
            for group in self.table.take_dirty(self.ledger.group_count()) {
                for slot in group * GROUP_SLOTS..(group + 1) * GROUP_SLOTS {
                    self.examine(slot, &mut freed);
                }
            }
            if !self.settle(freed) {
                return;
            }
        }
    }

    fn examine(&mut self, index: u32, freed: &mut Freed) {
        let Some(slot) = self.granted_slot(index) else { return };
        if Guard::TicketsEnd.is_on() {
            slot.void_ticket_unless_open(|scope| self.scope_in(scope));
        }
        self.rank(index, slot);
        let (state, is_held) = (slot.state(), slot.is_held());
        let has_slack = is_held && self.slack(index, slot, state).is_some();
        // Generations that change at every look could otherwise make an agenda grow without end.
        let max_entries = 2 * self.ledger.capacity() as usize;
        let Some(block) = self.ledger.get_mut(index) else { return };
        let id = ObjectId::new(index, state.generation());
        if is_held {
            block.idle = None;
            if block.seen.0 != id.generation() {
                block.seen = (id.generation(), self.now);
            }
            if has_slack && block.oversized != id.generation() && self.oversized.len() < max_entries
            {
                block.oversized = id.generation();
                self.oversized.push_back((self.now, id));
            }
        } else if (block.orphaned || state.is_adopted()) && state.phase() != Phase::Granted
            || self.idle.len() >= max_entries
        {
            let used_at = block.idle.map_or(self.now, |(_, since)| since);
            self.take_back(id, used_at, freed);
        } else if block.idle.is_none_or(|(generation, _)| generation != id.generation()) {
            block.idle = Some((id.generation(), self.now));
            self.idle.push_back((self.now, id));
        }
    }

    /// Takes back the blocks that have been idle for `idle_ms`.
    pub(super) fn take_idle(&mut self, idle_ms: Millis) {
        if idle_ms == 0 {
            self.recall_idle_pins();
        }
        let mut freed = Freed::default();
        let mut unclaimed = Vec::new();
        while let Some((since, id)) = pop_due(&mut self.idle, self.now, idle_ms) {
            if self.ledger.get(id.slot()).is_none_or(|b| b.idle != Some((id.generation(), since))) {
                continue;
            }
            let is_fresh = |slot: Slot<'_>| slot.state().phase() == Phase::Granted;
            if self.now < since + CLAIM_MS && self.table.slot(id.slot()).is_some_and(is_fresh) {
                unclaimed.push((since, id));
            } else {
                self.take_back(id, since, &mut freed);
            }
        }
        unclaimed.into_iter().rev().for_each(|entry| self.idle.push_front(entry));
        if self.settle(freed) {
            self.sweep();
        }
    }

    fn take_back(&mut self, id: ObjectId, used_at: Millis, freed: &mut Freed) {
        let Some(slot) = self.granted_slot(id.slot()) else { return };
        let state = slot.state();
        if self.is_pinned(id.slot()) {
            // Short of a need for room, it stays for as long as its producer could use it.
            if state.is_adopted() || self.ledger.get(id.slot()).is_some_and(|b| b.orphaned) {
                self.recall(id.slot());
            }
            return;
        }
        let is_due = state.generation() == id.generation() && !self.is_in_transfer(id.slot());
        if !is_due || !slot.vacate(state) {
            if let Some(block) = self.ledger.get_mut(id.slot()) {
                block.idle = None;
            }
            // Losing to another's mark is followed by no release that would bring us back.
            self.table.mark_dirty(id.slot());
            return;
        }
        let Some(block) = self.ledger.vacate(self.now, id) else { return };
        self.custody.release_dependants(self.table, id, block.is_scope);
        self.origins.forget(id.slot());
        freed.ended_a_scope |= block.is_scope;
        self.forget_spill(id.slot(), block.turn);
        for range in [Some(block.range()), self.margins.remove(&id.slot())].into_iter().flatten() {
            if state.is_unbacked() {
                self.space.abandon(range, block.payer, &mut self.to_punch);
            } else {
                freed.ranges.push((range, used_at, block.payer));
            }
        }
    }

    /// Returns whether anything was freed.
    fn settle(&mut self, mut freed: Freed) -> bool {
        if freed.ended_a_scope {
            let ticketed = self.granted_slots().filter(|(_, slot)| slot.has_ticket());
            ticketed.for_each(|(index, _)| self.table.mark_dirty(index));
        }
        freed.ranges.sort_unstable_by_key(|(range, ..)| range.start);
        freed.ranges.dedup_by(|(next, next_time, next_payer), (last, last_time, last_payer)| {
            let continues =
                (last.end, last_time, last_payer) == (next.start, next_time, next_payer);
            last.end = if continues { next.end } else { last.end };
            continues
        });
        let any = !freed.ranges.is_empty();
        for (range, used_at, payer) in freed.ranges {
            self.space.give_back(range, used_at, payer);
        }
        any
    }

    /// The whole pages that a sealed object leaves unused at the end of its block.
    fn slack(&self, index: u32, slot: Slot<'_>, state: State) -> Option<Range<u64>> {
        let block = self.ledger.get(index).filter(|block| block.bytes > PAGED_FROM_BYTES)?;
        let used_bytes = slot.len().clamp(1, block.bytes).next_multiple_of(self.space.page_bytes());
        let slack = block.offset + used_bytes..block.range().end;
        (state.phase() == Phase::Sealed && !slack.is_empty() && !self.is_pinned(index))
            .then_some(slack)
    }

    /// Shrinks the recycled blocks that have had a smaller object in them for `age_ms`.
    pub(super) fn cut_slack(&mut self, age_ms: Millis) {
        while let Some((since, id)) = pop_due(&mut self.oversized, self.now, age_ms) {
            let Some(slot) = self.granted_slot(id.slot()) else { continue };
            if slot.adopt_if(|state| state.is_sealed(id.generation()))
                && let Some(slack) = self.slack(id.slot(), slot, slot.state())
                && let Some(block) = self.ledger.get_mut(id.slot())
            {
                block.bytes -= size(&slack);
                self.space.give_back(slack, since, block.payer);
            }
        }
    }

    /// Frees for others the pages that writers have backed beyond their own blocks.
    pub(super) fn release_margins(&mut self) {
        self.margins.retain(|index, margin| {
            let is_pending = self.table.slot(*index).is_some_and(|slot| slot.state().is_unbacked());
            if !is_pending && let Some(block) = self.ledger.get(*index) {
                self.space.give_back(margin.clone(), self.now, block.payer);
            }
            is_pending
        });
    }

    /// Discards the holds of members that have died.
    pub(super) fn bury_dead(&mut self) {
        self.probed_at = self.now;
        let dead: Vec<MemberId> =
            self.table.members().filter(|m| !self.host.is_present(*m)).collect();
        self.members_at_probe = self.member_count().saturating_sub(dead.len());
        if dead.is_empty() {
            return;
        }
        for (index, block) in self.ledger.iter_mut() {
            let Some(slot) = self.table.slot(index) else { continue };
            dead.iter().for_each(|member| slot.discard_holds(*member));
            block.orphaned |= dead.contains(&block.producer);
            // Any slot, because one may have died between a release and reporting it.
            self.table.mark_dirty(index);
        }
        self.discard_pins(&dead);
        let can_dismiss = |m: &MemberId| self.table.back_last_reached(*m, |w| self.host.back(w));
        dead.into_iter().filter(can_dismiss).for_each(|member| self.table.dismiss(member));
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

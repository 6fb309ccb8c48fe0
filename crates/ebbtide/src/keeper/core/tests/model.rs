//! What should be alive, worked out the slow and obvious way, and checked against the keeper.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rangemap::RangeSet;

use super::sim::{Block, HEADER_BYTES, PAGE, Sim};
use crate::format::PAGED_FROM_BYTES;
use crate::keeper::core::runs::{outer, overlap};
use crate::keeper::core::{Host, Millis};
use crate::table::{Hold, MemberId, ObjectId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// Claimed, and perhaps not backed.
    Claimed,
    Draft,
    Sealed,
    Scope,
}

#[derive(Debug)]
pub(super) struct Object {
    pub block: Range<u64>,
    pub len: u64,
    pub stage: Stage,
    pub producer: MemberId,
    pub holds: Vec<(MemberId, Hold)>,
    pub children: Vec<ObjectId>,
    /// Whether a view has found it in memory, where it must then stay.
    pub is_read: bool,
}

impl Object {
    /// What its holders may touch.
    fn extent(&self) -> Range<u64> {
        match self.stage {
            Stage::Sealed => self.block.start..self.block.start + self.len,
            _ => self.block.clone(),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    pub object: ObjectId,
    pub scope: ObjectId,
    pub serial: u64,
    pub is_in_slot: bool,
}

#[derive(Debug, Default)]
pub(super) struct Model {
    /// Also those that have ended, whose ids are stale.
    pub objects: BTreeMap<ObjectId, Object>,
    pub names: BTreeMap<String, (ObjectId, Millis)>,
    pub tickets: Vec<Ticket>,
    ids: BTreeSet<ObjectId>,
}

impl Model {
    pub(super) fn note_id(&mut self, id: ObjectId) {
        assert!(self.ids.insert(id), "{id:?} has been used before");
    }

    /// Records a claim, which gives its member a view and the right to write the whole block.
    pub(super) fn add(&mut self, producer: MemberId, block: &Block, stage: Stage) {
        self.note_id(block.id);
        let hold = if stage == Stage::Scope { Hold::Ref } else { Hold::View };
        let (holds, children) = (vec![(producer, hold)], Vec::new());
        let object = Object {
            block: block.range.clone(),
            len: 0,
            stage,
            producer,
            holds,
            children,
            is_read: false,
        };
        self.objects.insert(block.id, object);
    }

    pub(super) fn object(&mut self, id: ObjectId) -> &mut Object {
        self.objects.get_mut(&id).unwrap()
    }

    pub(super) fn alive(&self) -> BTreeSet<ObjectId> {
        let held = self.objects.iter().filter(|(_, object)| !object.holds.is_empty());
        let mut found: Vec<_> = held.map(|(id, _)| *id).collect();
        found.extend(self.names.values().map(|(id, _)| *id));
        found.extend(self.tickets.iter().map(|ticket| ticket.object));
        let mut alive = BTreeSet::new();
        while let Some(id) = found.pop() {
            if alive.insert(id) {
                found.extend(&self.objects[&id].children);
            }
        }
        alive
    }

    /// P1 and P2, which hold after every step.
    pub(super) fn check(&mut self, sim: &mut Sim<'_>) {
        self.names.retain(|_, (_, expires_at)| *expires_at > sim.now);
        self.tickets.retain(|ticket| !self.objects[&ticket.scope].holds.is_empty());
        let kernel = &sim.keeper.host;
        for id in self.alive() {
            let (object, slot) = (self.object(id), sim.slot(id));
            object.is_read &= object.holds.iter().any(|(_, hold)| *hold == Hold::View);
            let (is_spilled, block) =
                (slot.state().is_spilled(), sim.keeper.ledger.get(id.slot()).unwrap());
            assert!(!(is_spilled && object.is_read), "{object:?} was spilled under its reader");
            let record = sim.keeper.spill_record(id.slot());
            if record.is_some() && !object.is_read {
                object.block = block.range();
            }
            object.is_read |=
                !is_spilled && object.holds.iter().any(|(_, hold)| *hold == Hold::View);
            if let Some(record) = record.filter(|record| record.checksum.is_some()) {
                assert_eq!(kernel.file.get(&record.extent.start), Some(&id), "{object:?} is lost");
                if is_spilled {
                    continue;
                }
            }
            let extent = object.extent();
            assert!(slot.is_held() && slot.state().generation() == id.generation(), "{object:?}");
            if extent.is_empty() {
                continue;
            }
            assert_eq!(slot.offset(), extent.start);
            let is_intact = kernel
                .contents
                .get_key_value(&extent.start)
                .is_some_and(|(written, writer)| *writer == id && written.end >= extent.end);
            assert!(is_intact, "{object:?} was overwritten or punched");
            let mut holes = kernel.punches.iter().flat_map(|punch| &punch.arena);
            assert!(holes.all(|hole| overlap(hole, &extent).is_empty()), "punching {object:?}");
            assert!(object.stage == Stage::Claimed || sim.is_backed(&extent), "{object:?} is cold");
        }
        let backed_bytes = kernel.arena_backed_bytes() + kernel.table_backed_bytes();
        assert!(sim.keeper.limit_bytes.is_none_or(|limit| backed_bytes <= limit));
        assert!(kernel.arena_backed_bytes() <= kernel.capacity_bytes);
        assert_eq!(sim.keeper.trespass, None);
    }

    /// P4: one look at the table frees all that has ended.
    pub(super) fn check_stats(&self, sim: &mut Sim<'_>) {
        let stats = sim.stats();
        let lens: Vec<u64> = self.alive().iter().map(|id| self.objects[id].len).collect();
        assert_eq!(stats.live_bytes + stats.spilled_bytes, lens.iter().sum::<u64>());
        assert_eq!(stats.objects, lens.iter().filter(|len| **len > 0).count() as u64);
        assert_eq!(stats.names, self.names.len() as u64);
        assert_eq!(stats.members, sim.keeper.host.present.len() as u64);
    }

    /// P5, when no writer is backing pages and no punch is running.
    pub(super) fn check_balance(&self, sim: &mut Sim<'_>) {
        let stats = sim.stats();
        let parts = stats.live_bytes + stats.slack_bytes + stats.warm_bytes;
        assert_eq!(stats.backed_bytes, parts + stats.bookkeeping_bytes, "{stats:?}");
        assert_eq!(stats.returning_bytes, 0);
    }

    /// P3, once retention is over.
    pub(super) fn check_only_live_pages_stay(&self, sim: &Sim<'_>) {
        let alive = self.alive();
        let touched = alive.iter().map(|id| &self.objects[id]).map(|object| {
            let is_paged = object.block.end - object.block.start > PAGED_FROM_BYTES;
            if is_paged { object.extent() } else { object.block.clone() }
        });
        let pages: RangeSet<u64> =
            touched.filter(|range| !range.is_empty()).map(|range| outer(&range, PAGE)).collect();
        assert_eq!(sim.keeper.host.backed, pages);
        if alive.is_empty() {
            assert_eq!(sim.keeper.host.table_backed_bytes(), HEADER_BYTES);
            assert!(sim.keeper.host.file.is_empty());
        }
    }
}

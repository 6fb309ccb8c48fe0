//! What should be alive, worked out the slow and obvious way.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::keeper::core::Millis;
use crate::keeper::core::sim::{Block, Sim};
use crate::protocol::Pinner;
use crate::table::{Hold, MemberId, ObjectId};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Stage {
    /// Claimed, and perhaps not backed.
    Claimed,
    Draft,
    Sealed,
    Scope,
    /// A cache's scope.
    Cache,
    /// Sealed, and alive for a cache also without a hold.
    Chunk,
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
    pub(super) fn extent(&self) -> Range<u64> {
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

#[derive(Debug)]
pub(super) struct Pin {
    pub slot: u32,
    pub pinner: Pinner,
    pub block: Range<u64>,
}

#[derive(Debug)]
pub(super) struct Death {
    pub member: MemberId,
    pub incarnation: Option<u64>,
    pub at: Millis,
}

#[derive(Debug, Default)]
pub(super) struct Model {
    /// Also those that have ended, whose ids are stale.
    pub objects: BTreeMap<ObjectId, Object>,
    pub names: BTreeMap<String, (ObjectId, Millis)>,
    pub tickets: Vec<Ticket>,
    pub pins: Vec<Pin>,
    /// Those that the keeper has yet to notice.
    pub deaths: Vec<Death>,
    /// How often it had failed to look for them, when last checked.
    pub failed_looks: u64,
    ids: BTreeSet<ObjectId>,
}

impl Model {
    pub(super) fn note_id(&mut self, id: ObjectId) {
        assert!(self.ids.insert(id), "{id:?} has been used before");
    }

    /// Records a claim, which gives its member a view and the right to write the whole block.
    pub(super) fn add(&mut self, producer: MemberId, block: &Block, stage: Stage) {
        self.note_id(block.id);
        let hold =
            if matches!(stage, Stage::Scope | Stage::Cache) { Hold::Ref } else { Hold::View };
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
        self.alive_with(Vec::new())
    }

    pub(super) fn alive_with(&self, mut found: Vec<ObjectId>) -> BTreeSet<ObjectId> {
        let held = self.objects.iter().filter(|(_, object)| !object.holds.is_empty());
        found.extend(held.map(|(id, _)| *id));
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

    pub(super) fn drop_holds_of(&mut self, member: MemberId) {
        for object in self.objects.values_mut() {
            object.holds.retain(|(holder, _)| *holder != member);
        }
    }

    pub(super) fn note_death(&mut self, sim: &Sim<'_>, member: MemberId) {
        self.drop_holds_of(member);
        self.pins.retain(|pin| pin.pinner.member != member.index());
        self.deaths.push(Death { member, incarnation: sim.table.incarnation(member), at: sim.now });
    }

    /// Forgets the names whose time is up, and the tickets whose scope has ended.
    pub(super) fn expire(&mut self, now: Millis) {
        self.names.retain(|_, (_, expires_at)| *expires_at > now);
        self.tickets.retain(|ticket| !self.objects[&ticket.scope].holds.is_empty());
    }
}

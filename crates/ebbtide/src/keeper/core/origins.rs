//! The line of code that created each object, for members that choose to say.

use std::collections::BTreeMap;

use super::host::{Host, Millis};
use super::memory::Memory;
use crate::protocol::Inventory;
use crate::table::ObjectId;

const MAX_ORIGINS: usize = if cfg!(test) { 4 } else { 1 << 16 };
const PRUNE_INTERVAL_MS: Millis = 1_000;

/// By slot, so that a block's next object replaces its last.
#[derive(Debug, Default)]
pub(super) struct Origins {
    by_slot: BTreeMap<u32, (ObjectId, Box<str>)>,
    next_prune: Millis,
}

impl Origins {
    pub(super) fn forget(&mut self, slot: u32) {
        self.by_slot.remove(&slot);
    }

    pub(super) fn of(&self, object: ObjectId) -> Option<String> {
        let (noted, origin) = self.by_slot.get(&object.slot())?;
        (*noted == object).then(|| origin.to_string())
    }

    /// Whether it was noted. An origin is only a hint, so one too many is dropped.
    pub(super) fn set(
        &mut self,
        memory: &Memory<'_, impl Host>,
        object: ObjectId,
        origin: String,
    ) -> bool {
        let is_live = |id: ObjectId| {
            let slot = memory.granted_slot(id.slot());
            slot.is_some_and(|slot| slot.state().generation() == id.generation() && slot.is_held())
        };
        if self.by_slot.len() >= MAX_ORIGINS && self.next_prune <= memory.now {
            self.by_slot.retain(|_, (id, _)| is_live(*id));
            self.next_prune = memory.now + PRUNE_INTERVAL_MS;
        }
        let has_room =
            self.by_slot.len() < MAX_ORIGINS || self.by_slot.contains_key(&object.slot());
        let is_noted = has_room && origin.len() <= Inventory::MAX_ORIGIN_BYTES && is_live(object);
        if is_noted {
            self.by_slot.insert(object.slot(), (object, origin.into()));
        }
        is_noted
    }
}

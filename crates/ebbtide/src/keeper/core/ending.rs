//! The last steps of a store whose members may live on, and keep its files alive.
//!
//! Without a keeper, a member can still read its views and receive what is in transit. Those
//! objects stay, with all that is nested in them. Everything else goes back.

use super::caches::Among;
use super::host::Host;
use super::memory::Memory;
use super::objects::Objects;
use crate::table::ObjectId;

/// Makes warm the block of every object that is out of reach.
pub(super) fn revoke_all(memory: &mut Memory<'_, impl Host>, objects: &mut Objects) {
    objects.names.delete_all(memory.table, &mut objects.custody);
    objects.shed(memory, Among::All, u64::MAX);
    objects.probe(memory);
    objects.collect_all(memory);
    let mut due: Vec<u32> = memory.ledger.iter().map(|(index, _)| index).collect();
    while let Some(index) = due.pop() {
        revoke(memory, objects, index, &mut due);
    }
}

/// Adds to `due` what was nested in the object, and so may have lost its last hold.
fn revoke(
    memory: &mut Memory<'_, impl Host>,
    objects: &mut Objects,
    index: u32,
    due: &mut Vec<u32>,
) {
    let Some(slot) = memory.granted_slot(index) else { return };
    let is_needed = memory.scope_in(index).is_some()
        || objects.spills.is_in_transfer(index)
        || objects.custody.holds_any_in(index);
    if is_needed || !slot.revoke() {
        return;
    }
    due.extend(objects.custody.nested_in(index).iter().map(|child| child.slot()));
    objects.custody.release_dependants(memory.table, ObjectId::new(index, 0), false);
    // The slot itself stays granted while members' refs can still touch it.
    let Some(block) = memory.ledger.get_mut(index) else { return };
    for range in std::iter::once(block.take_range()).chain(memory.margins.remove(&index)) {
        memory.space.give_back(range, memory.now, block.payer);
    }
    memory.table.mark_dirty(index);
}

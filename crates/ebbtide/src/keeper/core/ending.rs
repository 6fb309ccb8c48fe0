//! The last steps of a store whose members may live on, and keep its files alive.
//!
//! Without a keeper, a member can still read its views and receive what is in transit. Those
//! objects stay, with all that is nested in them. Everything else goes back.

use super::{Host, Keeper};

impl<H: Host> Keeper<'_, H> {
    /// The first step. [`Self::wind_up`] follows once the disk has finished.
    pub(crate) fn stop_serving(&mut self) {
        self.waiters.clear();
        self.stop_spilling();
    }

    pub(crate) fn wind_up(&mut self) {
        self.delete_all_names();
        self.probe();
        self.gather();
        let mut due: Vec<u32> = self.ledger.iter().map(|(index, _)| index).collect();
        while let Some(index) = due.pop() {
            self.revoke(index, &mut due);
        }
        self.trim();
        self.arena_reach = self.space.arena_bytes();
        self.punch_again();
        self.flush_punches();
    }

    /// Adds to `due` what was nested in the object, and so may have lost its last hold.
    fn revoke(&mut self, index: u32, due: &mut Vec<u32>) {
        let Some(slot) = self.granted_slot(index) else { return };
        let is_needed = self.scope_in(index).is_some()
            || self.is_in_transfer(index)
            || self.custody.holds_any_in(index);
        if is_needed || !slot.revoke() {
            return;
        }
        due.extend(self.custody.nested_in(index).iter().map(|child| child.slot()));
        self.custody.release_dependants(self.table, crate::table::ObjectId::new(index, 0), false);
        // The slot itself stays granted while members' refs can still touch it.
        let Some(block) = self.ledger.get_mut(index) else { return };
        let (range, payer) = (block.take_range(), block.payer);
        for range in std::iter::once(range).chain(self.margins.remove(&index)) {
            self.space.give_back(range, self.now, payer);
        }
        self.table.mark_dirty(index);
    }

    /// Whether the host has yet to report back on a punch or a transfer.
    pub(crate) fn awaits_host(&self) -> bool {
        self.punches_running > 0 || self.is_transferring()
    }
}

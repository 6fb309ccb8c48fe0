//! The promises, checked against one store's model, keeper and kernel.

use std::collections::BTreeSet;
use std::ops::Range;

use rangemap::RangeSet;

use super::model::Stage;
use super::steps::Run;
use crate::format::PAGED_FROM_BYTES;
use crate::keeper::core::runs::{outer, overlap, size};
use crate::keeper::core::sim::{Call, HEADER_BYTES, PAGE, owner};
use crate::protocol::Stats;
use crate::table::{Hold, ObjectId};
use crate::units::MIB;

fn total_bytes(ranges: &RangeSet<u64>) -> u64 {
    ranges.iter().map(size).sum()
}

impl Run<'_> {
    /// Changes whenever the keeper does something that a member could notice.
    pub(super) fn activity(&self) -> [u64; 6] {
        let keeper = &self.sim.keeper;
        [
            keeper.memory.punches_started,
            keeper.memory.punches_running,
            keeper.memory.host.transfers.len() as u64,
            keeper.memory.host.written_bytes,
            keeper.clients.replies.len() as u64,
            keeper.memory.space.free().bytes(),
        ]
    }

    /// The kernel's figure, but for the pages that it has refused to free.
    pub(super) fn charged_bytes(&self) -> u64 {
        let kernel = &self.sim.keeper.memory.host;
        kernel.arena_bytes() + kernel.table_bytes() - total_bytes(&kernel.stuck)
    }

    /// Acts on the replies that have come, and checks what must hold after every step.
    pub(super) fn check(&mut self) {
        loop {
            self.model.expire(self.sim.now);
            self.model.alive().into_iter().for_each(|id| self.check_object(id));
            if !self.take_reply() {
                break;
            }
        }
        let (keeper, kernel) = (&self.sim.keeper, &self.sim.keeper.memory.host);
        for pin in &self.model.pins {
            assert_eq!(
                keeper.memory.ledger.get(pin.slot).map(|b| b.range()),
                Some(pin.block.clone())
            );
            self.check_stays_backed(&pin.block);
        }
        self.check_chunks();
        self.sim.check_books();
        assert!(
            keeper.tenancy.limit_bytes.is_none_or(|limit| self.charged_bytes() <= limit),
            "overdrawn"
        );
        assert!(self.charged_bytes() - kernel.table_bytes() <= kernel.capacity_bytes);
        assert_eq!(keeper.trespass_bytes, None);
    }

    /// P1 and P2: a live object's bytes are in backed memory, or else on disk and not in view.
    fn check_object(&mut self, id: ObjectId) {
        let (sim, object) = (&self.sim, self.model.object(id));
        let (slot, kernel) = (sim.slot(id), &sim.keeper.memory.host);
        assert!(slot.is_held() && slot.state().generation() == id.generation(), "{object:?}");
        let is_viewed = object.holds.iter().any(|(_, hold)| *hold == Hold::View);
        let (is_spilled, record) =
            (slot.state().is_spilled(), sim.keeper.objects.spills.record(id.slot()));
        object.is_read &= is_viewed;
        assert!(!(is_spilled && object.is_read), "{object:?} was spilled under its reader");
        if record.is_some() && !object.is_read {
            object.block = sim.keeper.memory.ledger.get(id.slot()).unwrap().range();
        }
        object.is_read |= is_viewed && !is_spilled;
        if let Some(record) = record.filter(|record| record.checksum.is_some()) {
            let copy = record.extent.start..record.extent.start + object.len;
            assert_eq!(owner(&kernel.file, &copy), id, "{object:?} is lost");
            if is_spilled {
                return;
            }
        }
        let extent = object.extent();
        if !extent.is_empty() {
            assert_eq!(slot.offset(), extent.start);
            assert_eq!(owner(&kernel.contents, &extent), id, "{object:?} is overwritten");
            if object.stage != Stage::Claimed {
                self.check_stays_backed(&extent);
            }
        }
    }

    pub(super) fn check_stays_backed(&self, range: &Range<u64>) {
        let mut holes = self.sim.keeper.memory.host.punches.iter().flat_map(|punch| &punch.arena);
        assert!(holes.all(|hole| overlap(hole, range).is_empty()), "{range:?} is being punched");
        assert!(self.sim.is_backed(range), "{range:?} is cold");
    }

    /// P4: a death is noticed within a second of the kernel's telling it, and nobody waits for ever.
    pub(super) fn check_deadlines(&mut self) {
        let (sim, model) = (&self.sim, &mut self.model);
        let failed_looks = sim.keeper.memory.host.faults.failures(Call::Presence);
        if std::mem::replace(&mut model.failed_looks, failed_looks) != failed_looks {
            model.deaths.iter_mut().for_each(|death| death.at = sim.now);
        }
        model.deaths.retain(|death| sim.table.incarnation(death.member) == death.incarnation);
        assert!(model.deaths.iter().all(|death| sim.now < death.at + 1_000), "{:?}", model.deaths);
        self.check_replies_come();
    }

    fn true_stats(&mut self) -> Stats {
        let were_suspended = self.sim.kernel().faults.are_suspended.replace(true);
        let stats = self.sim.stats();
        self.sim.kernel().faults.are_suspended.set(were_suspended);
        stats
    }

    /// An object that has ended keeps those inside it while a pin or the disk has its block.
    fn kept(&self) -> BTreeSet<ObjectId> {
        let keeper = &self.sim.keeper;
        let lingers = |id: &ObjectId| {
            (keeper.objects.pins.contains(id.slot())
                || keeper.objects.spills.is_in_transfer(id.slot()))
                && self.sim.slot(*id).state().generation() == id.generation()
        };
        let lingering = self.model.objects.iter().filter(|(id, _)| lingers(id));
        self.model.alive_with(lingering.flat_map(|(_, object)| object.children.clone()).collect())
    }

    /// P4: one look at the table frees all that has ended.
    pub(super) fn check_stats(&mut self) {
        let (stats, model) = (self.true_stats(), &self.model);
        let caches = &self.sim.keeper.objects.caches;
        let uncached = self.kept().into_iter().filter(|id| !caches.keeps(id.slot()));
        let lens: Vec<u64> = uncached.map(|id| model.objects[&id].len).collect();
        assert_eq!(stats.live_bytes + stats.spilled_bytes, lens.iter().sum::<u64>());
        assert_eq!(stats.objects, lens.iter().filter(|len| **len > 0).count() as u64);
        assert_eq!(stats.names, model.names.len() as u64);
        assert_eq!(stats.members, self.sim.keeper.memory.host.present.len() as u64);
        let pinned = model.pins.iter().map(|pin| pin.block.clone()).collect();
        assert_eq!(stats.pinned_bytes, total_bytes(&pinned));
    }

    /// P5, once no writer is backing pages.
    pub(super) fn check_balance(&mut self) {
        self.check();
        self.check_stats();
        while self.sim.finish_punch() || self.sim.finish_transfer(0) {}
        self.check();
        let stats = self.true_stats();
        let parts = stats.live_bytes + stats.slack_bytes + stats.warm_bytes + stats.cached_bytes;
        assert_eq!(stats.cached_bytes, self.cached().map(|chunk| size(&chunk.range)).sum::<u64>());
        let stuck_bytes = total_bytes(&self.sim.keeper.memory.host.stuck);
        assert_eq!(stats.returning_bytes, stuck_bytes, "{stats:?}");
        assert_eq!(stats.backed_bytes, parts + stats.bookkeeping_bytes + stuck_bytes, "{stats:?}");
    }

    /// The pages that live objects and pins touch.
    fn needed_pages(&self) -> RangeSet<u64> {
        let alive = self.kept();
        let touched = alive.iter().map(|id| &self.model.objects[id]).map(|object| {
            let is_paged = size(&object.block) > PAGED_FROM_BYTES;
            if is_paged { object.extent() } else { object.block.clone() }
        });
        let touched = touched.chain(self.model.pins.iter().map(|pin| pin.block.clone()));
        touched.filter(|range| !range.is_empty()).map(|range| outer(&range, PAGE)).collect()
    }

    /// What neither a limit nor another tenant can deny the store.
    pub(super) fn assured_bytes(&self) -> u64 {
        let (keeper, kernel) = (&self.sim.keeper, &self.sim.keeper.memory.host);
        let reserve_bytes = keeper.tenancy.share.as_ref().map(|_| keeper.tenancy.reserve_bytes);
        let limits = [reserve_bytes, keeper.tenancy.limit_bytes, Some(kernel.capacity_bytes)];
        let taken_bytes = total_bytes(&self.needed_pages()) + total_bytes(&kernel.stuck);
        limits.into_iter().flatten().min().unwrap().saturating_sub(taken_bytes)
    }

    /// P3: something that the store has yet to give back.
    pub(super) fn surplus(&self) -> Option<String> {
        let (kernel, mut extra) =
            (&self.sim.keeper.memory.host, self.sim.keeper.memory.host.backed.clone());
        self.needed_pages().into_iter().for_each(|pages| extra.remove(pages));
        self.cached().for_each(|chunk| extra.remove(chunk.range));
        // The keeper does not go after a little that a punch has silently left.
        let is_tolerated = kernel.faults.failures(Call::Split) > 0 && total_bytes(&extra) <= MIB;
        let is_empty = self.model.alive().is_empty() && self.cached().next().is_none();
        if !extra.is_empty() && (extra != kernel.stuck || !is_tolerated) {
            Some(format!("the arena's {extra:?}"))
        } else if is_empty && kernel.table_bytes() > HEADER_BYTES {
            Some("the table".into())
        } else if is_empty && !kernel.file.is_empty() {
            Some(format!("the disk's {:?}", kernel.file))
        } else {
            None
        }
    }
}

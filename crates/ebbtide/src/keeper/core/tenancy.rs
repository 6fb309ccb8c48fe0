//! A store's limit, and what it owes as one tenant among several: it stays within its quota, and
//! gives way to those who wait.

use super::budget::{Debt, Share};
use super::caches::Among;
use super::custody::MAX_HOLDS;
use super::host::Host;
use super::inspection::Inspection;
use super::memory::Memory;
use super::objects::Objects;
use crate::protocol::{Limit, Quota, Shortage};
use crate::table::Phase;
use crate::units::MIB;

const LIMIT_BYTES_PER_OBJECT: u64 = 512;
const MIN_OBJECTS: u64 = 4096;

pub(super) struct Tenancy {
    pub name: String,
    pub limit_bytes: Option<u64>,
    pub reserve_bytes: u64,
    /// Its account with the node. `None`, as is `inspection`, for a store that is on its own.
    pub share: Option<Share>,
    pub inspection: Option<Inspection>,
    debt: Debt,
}

impl Tenancy {
    pub(super) fn alone(limit_bytes: Option<u64>) -> Self {
        let (name, debt) = ("default".into(), Debt::default());
        Self { name, limit_bytes, reserve_bytes: 0, share: None, inspection: None, debt }
    }

    pub(super) fn join_node(&mut self, name: &str, share: Share, page_bytes: u64) {
        (self.name, self.share) = (name.into(), Some(share));
        self.inspection = Some(Inspection::new(page_bytes));
    }

    pub(super) fn set_quota(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        objects: &mut Objects,
        quota: Quota,
    ) {
        self.share.as_ref().inspect(|share| share.set_reserve(quota.reserve_bytes));
        (self.reserve_bytes, self.limit_bytes) = (quota.reserve_bytes, Some(quota.limit_bytes));
        // Tenants share the keeper's heap, so each gets a part of it that goes with its limit.
        let count = (quota.limit_bytes / LIMIT_BYTES_PER_OBJECT).max(MIN_OBJECTS);
        let slots = u32::try_from(count).unwrap_or(u32::MAX);
        memory.ledger.set_capacity(slots.min(memory.table.slot_count()));
        objects.custody.max_holds = Some(count.min(MAX_HOLDS));
        objects.names.max_bytes = Some((quota.limit_bytes / 8).max(MIB));
    }

    /// The configured limit, as a shortage names it and in bytes.
    pub(super) fn own_limit(&self) -> Option<(Limit, u64)> {
        let bytes = self.limit_bytes?;
        let limit =
            if self.share.is_some() { Limit::Tenant { bytes } } else { Limit::Store { bytes } };
        Some((limit, bytes))
    }

    /// Books `bytes` more with the node.
    pub(super) fn borrow(
        &self,
        memory: &Memory<'_, impl Host>,
        bytes: u64,
    ) -> Result<(), Shortage> {
        let Some(share) = &self.share else { return Ok(()) };
        let used_bytes = memory.used_bytes();
        let short =
            |ceiling: u64| Shortage::of(share.limit().0, ceiling.saturating_sub(used_bytes));
        share.charge(memory.now, used_bytes + bytes).map_err(short)
    }

    pub(super) fn is_in_debt(&self) -> bool {
        self.debt.bytes > 0
    }

    /// Gives up the warm and cached memory that others wait for, or that a lowered limit forbids.
    pub(super) fn give_way(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        objects: &mut Objects,
        is_routine: bool,
    ) {
        let Some(share) = &self.share else { return };
        let over_bytes = memory.used_bytes().saturating_sub(self.limit_bytes.unwrap_or(u64::MAX));
        let debt = share.debt(memory.now);
        let (bytes, unfair_bytes) = (debt.bytes.max(over_bytes), debt.unfair_bytes.max(over_bytes));
        self.debt = Debt { bytes, unfair_bytes, ..debt };
        let owed_bytes = bytes.saturating_sub(memory.space.returning_bytes());
        if memory.space.aging_bytes() < owed_bytes {
            objects.collect_all(memory);
        }
        memory.space.evict(owed_bytes);
        objects.shed(memory, Among::All, bytes.saturating_sub(memory.space.returning_bytes()));
        if unfair_bytes > 0 {
            objects.spills.spill(memory, &objects.pins, unfair_bytes);
        }
        if is_routine && unfair_bytes > memory.space.returning_bytes() {
            stop_recycling(memory);
        }
    }

    pub(super) fn report_use(&self, memory: &Memory<'_, impl Host>, objects: &Objects) {
        let (Some(share), debt) = (&self.share, self.debt) else { return };
        let is_spilling = debt.unfair_bytes > 0 && objects.spills.is_writing();
        let is_coming = is_spilling || objects.caches.is_making_room(memory.now);
        let has_answered = debt.bytes == 0 || (memory.space.returning_bytes() == 0 && !is_coming);
        share.report(
            memory.used_bytes() + memory.excess_bytes(),
            has_answered.then_some(debt.appeal),
        );
    }
}

/// A producer that recycles its blocks never asks, and so could keep any share for ever.
fn stop_recycling(memory: &Memory<'_, impl Host>) {
    for (_, slot) in memory.granted_slots().filter(|(_, slot)| slot.is_held()) {
        slot.adopt_if(|state| {
            matches!(state.phase(), Phase::Draft | Phase::Sealed) && !state.is_adopted()
        });
    }
}

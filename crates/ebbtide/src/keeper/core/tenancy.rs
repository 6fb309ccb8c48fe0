//! What a keeper does as one tenant among several: it stays within its quota, gives way to those
//! who wait, and looks for pages that its members took without asking.

use std::ops::Range;

use super::budget::{Debt, Quota, Share};
use super::runs::{Runs, inner, outer};
use super::{Host, Keeper, Millis};
use crate::protocol::Limit;
use crate::table::{MAX_SLOTS, Phase, Table};
use crate::units::MIB;
use crate::{Retain, Size};

const INSPECTION_MS: Millis = 400;
/// The kernel may be slow to let go of pages, so being over the limit counts only if it lasts.
const STRIKES: u32 = 3;
const OVERDRAFT_BYTES: u64 = 16 * MIB;
const LIMIT_BYTES_PER_OBJECT: u64 = 512;
const MIN_OBJECTS: u64 = 4096;

/// Bounds on the keeper's own memory, whatever members ask for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bounds {
    pub objects: u32,
    /// For names, refs inside objects and second tickets.
    pub holds: u64,
    pub name_bytes: u64,
}

impl Bounds {
    pub(super) const WIDEST: Self =
        Self { objects: MAX_SLOTS, holds: 4 * MAX_SLOTS as u64, name_bytes: u64::MAX };

    /// Tenants share the keeper's process, so each gets a part that goes with its limit.
    fn within(limit_bytes: u64) -> Self {
        let objects = (limit_bytes / LIMIT_BYTES_PER_OBJECT).max(MIN_OBJECTS);
        Self {
            objects: objects.min(MAX_SLOTS.into()) as u32,
            holds: objects.min(Self::WIDEST.holds),
            name_bytes: (limit_bytes / 8).max(MIB),
        }
    }
}

pub(super) struct Tenancy {
    pub share: Share,
    pub reserve_bytes: u64,
    pub debt: Debt,
    /// The huge pages that a grant has reached since they were last punched whole. Nothing but a
    /// trespass can have backed any other.
    reached: Runs,
    inspected_at: Millis,
    strikes: u32,
}

impl<H: Host> Keeper<'_, H> {
    /// For a new keeper, which is then given its terms.
    pub(crate) fn become_tenant(&mut self, name: &str, share: Share) {
        self.tenant = name.into();
        self.tenancy = Some(Tenancy {
            share,
            reserve_bytes: 0,
            debt: Debt::default(),
            reached: Runs::default(),
            inspected_at: 0,
            strikes: 0,
        });
    }

    pub(crate) fn set_terms(&mut self, quota: Quota, retain: Retain) {
        let Some(tenancy) = &mut self.tenancy else { return };
        tenancy.share.set_reserve(quota.reserve_bytes);
        tenancy.reserve_bytes = quota.reserve_bytes;
        self.limit_bytes = Some(quota.limit_bytes);
        self.bounds = Bounds::within(quota.limit_bytes);
        self.ledger.set_capacity(self.bounds.objects.min(self.table.slot_count()));
        self.space.set_retain(retain);
    }

    /// How to name the configured limit in a shortage.
    pub(super) fn own_limit(&self, bytes: u64) -> Limit {
        if self.tenancy.is_some() { Limit::Tenant { bytes } } else { Limit::Store { bytes } }
    }

    pub(crate) fn used_bytes(&self) -> u64 {
        self.space.committed_bytes() + self.table_backed_bytes()
    }

    /// Books `bytes` more with the node, or else returns the limit and the room under it.
    pub(super) fn borrow(&self, bytes: u64) -> Result<(), (Limit, u64)> {
        let Some(Tenancy { share, .. }) = &self.tenancy else { return Ok(()) };
        let used_bytes = self.used_bytes();
        let short = |ceiling: u64| (share.limit().0, ceiling.saturating_sub(used_bytes));
        share.charge(self.now, used_bytes + bytes).map_err(short)
    }

    /// Gives up the warm memory that others wait for, or that a lowered limit no longer allows.
    pub(super) fn give_way(&mut self, is_routine: bool) {
        if self.tenancy.is_none() {
            return;
        }
        let over_bytes = self.used_bytes().saturating_sub(self.limit_bytes.unwrap_or(u64::MAX));
        let Some(tenancy) = &mut self.tenancy else { return };
        let mut debt = tenancy.share.debt(self.now);
        debt.bytes = debt.bytes.max(over_bytes);
        debt.unfair_bytes = debt.unfair_bytes.max(over_bytes);
        tenancy.debt = debt;
        let returning_bytes = self.space.returning_bytes();
        let owed_bytes = debt.bytes.saturating_sub(returning_bytes);
        if self.space.aging_bytes() < owed_bytes {
            self.gather();
        }
        self.space.evict(owed_bytes, &mut self.to_punch);
        if debt.unfair_bytes > 0 {
            self.spill_until(debt.unfair_bytes, 0);
        }
        if is_routine && debt.unfair_bytes > self.space.returning_bytes() {
            self.stop_recycling();
        }
    }

    /// A producer that recycles its blocks never asks, and so could keep any share for ever.
    fn stop_recycling(&self) {
        for (_, slot) in self.granted_slots().filter(|(_, slot)| slot.is_held()) {
            slot.adopt_if(|state| {
                matches!(state.phase(), Phase::Draft | Phase::Sealed) && !state.is_adopted()
            });
        }
    }

    pub(super) fn report_use(&self) {
        let Some(Tenancy { share, debt, .. }) = &self.tenancy else { return };
        let is_spilling = debt.unfair_bytes > 0 && self.leaving_bytes() > 0;
        let has_answered = debt.bytes == 0 || (self.space.returning_bytes() == 0 && !is_spilling);
        share.report(self.used_bytes() + self.excess_bytes(), has_answered.then_some(debt.appeal));
    }

    /// The most that the kernel backs for one touch: what a page of page table entries maps.
    fn huge_page_bytes(&self) -> u64 {
        self.space.page_bytes() * (self.space.page_bytes() / 8)
    }

    pub(super) fn note_granted(&mut self, range: &Range<u64>) {
        let pages = outer(range, self.huge_page_bytes());
        if let Some(Tenancy { reached, .. }) = &mut self.tenancy {
            reached.gaps(&pages).into_iter().for_each(|gap| reached.insert(gap));
        }
    }

    pub(super) fn note_punched(&mut self, range: &Range<u64>) {
        let pages = inner(range, self.huge_page_bytes());
        if let Some(tenancy) = &mut self.tenancy {
            tenancy.reached.remove(&pages);
        }
    }

    /// Sets `trespass` if the store's files hold what no grant accounts for.
    pub(super) fn inspect(&mut self) {
        let Some(tenancy) = self.tenancy.as_ref() else { return };
        if self.now < tenancy.inspected_at + INSPECTION_MS {
            return;
        }
        let excess_bytes = self.excess_bytes();
        let has_strays = excess_bytes > 0 && {
            let unreached = tenancy.reached.gaps(&(0..self.space.arena_bytes()));
            unreached.iter().any(|range| self.host.has_pages_in(range))
        };
        let overdraft_bytes = self.overdraft_bytes();
        let strikes = if overdraft_bytes > 0 { tenancy.strikes + 1 } else { 0 };
        if has_strays || strikes == STRIKES {
            let bytes = Size(excess_bytes.max(overdraft_bytes));
            self.trespass = Some(format!("it touched {bytes} that it was not granted"));
        } else if strikes > 0 {
            self.punch_again();
        }
        if let Some(tenancy) = &mut self.tenancy {
            (tenancy.inspected_at, tenancy.strikes) = (self.now, strikes);
        }
    }

    /// How far the kernel's figure is beyond both the limit and the books, if that is far.
    fn overdraft_bytes(&self) -> u64 {
        let table_bytes = self.table_backed_bytes();
        let fullest_table_bytes = Table::word_count(self.ledger.reach()) as u64 * 8;
        let booked_bytes = self.space.committed_bytes() + table_bytes.min(fullest_table_bytes);
        let allowed_bytes = self.limit_bytes.unwrap_or(u64::MAX).max(booked_bytes);
        let bytes = (self.arena_backed_bytes() + table_bytes).saturating_sub(allowed_bytes);
        if bytes > OVERDRAFT_BYTES.max(allowed_bytes / 8) { bytes } else { 0 }
    }
}

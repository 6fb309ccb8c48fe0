//! The room that caches leave to others, under each limit.
//!
//! A cache grows until only the margin is free, and shrinks back to that once a quarter of the
//! margin has gone. So whoever needs memory finds it there, and need not wait for a punch.

use std::collections::BTreeMap;

use super::caches::Among;
use super::host::{Host, Millis};
use super::memory::Memory;
use super::objects::Objects;
use super::tenancy::Tenancy;
use crate::protocol::{LEAST_CACHE_MARGIN_BYTES, Payer, cache_margin_bytes};
use crate::units::MIB;

/// About the fastest that a few processes can touch new memory.
const HEAP_BYTES_PER_MS: u64 = 8 * MIB;
const SHORTEST_PAUSE_MS: Millis = 5;
/// A store's own limit is reached only by asking the keeper, so it needs a smaller margin.
const PARTS_OF_LIMIT: u64 = 8;

/// The room under one limit.
#[derive(Clone, Copy, Debug)]
pub(super) struct Clearance {
    pub free_bytes: u64,
    pub margin_bytes: u64,
}

impl Clearance {
    fn under(limit_bytes: u64, used_bytes: u64) -> Self {
        let free_bytes = limit_bytes.saturating_sub(used_bytes);
        Self { free_bytes, margin_bytes: limit_bytes / PARTS_OF_LIMIT }
    }

    /// How much has to go before `bytes` more can be cached.
    pub(super) fn lack_bytes(self, bytes: u64) -> u64 {
        self.margin_bytes.saturating_add(bytes).saturating_sub(self.free_bytes)
    }

    fn restore(self, memory: &mut Memory<'_, impl Host>, objects: &mut Objects, among: Among) {
        let lack_bytes = self.lack_bytes(0).saturating_sub(memory.space.returning_bytes());
        if lack_bytes > self.margin_bytes / 4 && memory.abilities.punches_holes {
            let before = memory.space.returning_bytes();
            memory.space.evict(lack_bytes);
            let warm_bytes = memory.space.returning_bytes() - before;
            objects.shed(memory, among, lack_bytes.saturating_sub(warm_bytes));
        }
    }
}

#[derive(Debug)]
pub(super) struct Clearances {
    pub least_bytes: u64,
    /// A process in each cgroup that pays for chunks, through which its headroom can be read.
    witnesses: BTreeMap<Payer, u32>,
    searches: usize,
    next_look: Millis,
}

impl Default for Clearances {
    fn default() -> Self {
        let least_bytes = LEAST_CACHE_MARGIN_BYTES;
        Self { least_bytes, witnesses: BTreeMap::new(), searches: 0, next_look: 0 }
    }
}

impl Clearances {
    /// Under a cgroup's limit or the machine's, which leaves `free_bytes`.
    pub(super) fn of_headroom(&self, memory: &Memory<'_, impl Host>, free_bytes: u64) -> Clearance {
        let reach_bytes = free_bytes.saturating_add(memory.space.committed_bytes());
        Clearance { free_bytes, margin_bytes: cache_margin_bytes(reach_bytes, self.least_bytes) }
    }

    /// Under the store's limit, and under what other tenants leave it.
    pub(super) fn of_limits(
        memory: &Memory<'_, impl Host>,
        tenancy: &Tenancy,
    ) -> Option<Clearance> {
        let of_node = tenancy.share.as_ref().map(|share| share.unwanted_bytes(memory.now));
        let limit_bytes = tenancy.limit_bytes.into_iter().chain(of_node).min()?;
        Some(Clearance::under(limit_bytes, memory.used_bytes()))
    }

    /// For a member that has been granted a chunk.
    pub(super) fn note_witness(&mut self, payer: Payer, pid: u32) {
        self.witnesses.entry(payer).or_insert(pid);
    }

    pub(super) fn next_look(&self, objects: &Objects) -> Millis {
        if objects.caches.is_empty() { Millis::MAX } else { self.next_look }
    }

    /// Gives back warm memory, and then cached, wherever a margin has worn thin.
    pub(super) fn keep(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        objects: &mut Objects,
        tenancy: &Tenancy,
        is_routine: bool,
    ) {
        if objects.caches.is_empty() || !(is_routine || self.next_look <= memory.now) {
            return;
        }
        if let Some(clearance) = Self::of_limits(memory, tenancy) {
            clearance.restore(memory, objects, Among::All);
        }
        let payers: Vec<_> = objects.caches.payers().collect();
        self.witnesses.retain(|payer, _| payers.binary_search(payer).is_ok());
        self.searches = self.searches.wrapping_add(1);
        let mut least_bytes = u64::MAX;
        for payer in payers {
            let free_bytes = self.read_headroom(memory, payer);
            least_bytes = least_bytes.min(free_bytes);
            self.of_headroom(memory, free_bytes).restore(memory, objects, Among::ChargedTo(payer));
        }
        self.next_look = memory.now + (least_bytes / HEAP_BYTES_PER_MS).max(SHORTEST_PAUSE_MS);
    }

    /// Without a witness it tries one member, and another the next time.
    fn read_headroom(&mut self, memory: &Memory<'_, impl Host>, payer: Payer) -> u64 {
        let pid = self.witnesses.remove(&payer).unwrap_or_else(|| {
            let turn = self.searches % memory.table.members().count().max(1);
            memory.table.members().nth(turn).map_or(0, |member| memory.table.pid(member))
        });
        let seen = memory.host.headroom_bytes_of(payer, pid);
        self.witnesses.extend(seen.map(|_| (payer, pid)));
        seen.unwrap_or_else(|| memory.host.machine_headroom_bytes())
    }
}

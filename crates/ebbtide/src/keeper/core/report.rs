//! Statistics, and who holds the most.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::admission::Admission;
use super::host::Host;
use super::memory::Memory;
use super::objects::Objects;
use super::tenancy::Tenancy;
use super::waiting::Clients;
use crate::HolderKind;
use crate::protocol::{Holder, Inventory, InventoryPage, ListedMember, ListedObject, Stats};
use crate::table::{MemberId, ObjectId, Slot};

const HOLDERS_NAMED: usize = 3;
/// Slots in a page of the inventory: a few milliseconds' work.
const INVENTORY_SLOTS: u32 = if cfg!(test) { 128 } else { 1 << 16 };

/// The parts that figures are read from.
pub(super) struct Report<'a, 't, H> {
    pub memory: &'a Memory<'t, H>,
    pub objects: &'a Objects,
}

impl<H: Host> Report<'_, '_, H> {
    fn uncached_slots(&self) -> impl Iterator<Item = (u32, Slot<'_>)> {
        self.memory.granted_slots().filter(|(index, _)| !self.objects.caches.keeps(*index))
    }

    pub(super) fn stats(
        &self,
        tenancy: &Tenancy,
        admission: &Admission,
        clients: &Clients,
    ) -> Stats {
        let (mut objects, mut live_bytes, mut spilled_bytes) = (0, 0, 0);
        let mut warm_bytes = self.memory.space.warm_page_bytes();
        let caches = &self.objects.caches;
        let (cached_bytes, [cache_hits, cache_misses]) =
            (caches.bytes(), caches.lookups(self.memory.table));
        for (index, slot) in self.uncached_slots() {
            if slot.is_held() {
                let in_memory = self.memory.live_bytes_in(index);
                let bytes = if in_memory > 0 {
                    in_memory
                } else {
                    self.objects.bytes_in(self.memory, index)
                };
                live_bytes += in_memory;
                spilled_bytes += bytes - in_memory;
                objects += u64::from(bytes > 0);
            } else {
                warm_bytes += self.memory.ledger.get(index).map_or(0, |block| block.bytes);
            }
        }
        let (arena_bytes, table_bytes) =
            (self.memory.arena_backed_bytes(), self.memory.table_backed_bytes());
        let kept_bytes = self.memory.space.committed_bytes() - self.memory.space.returning_bytes();
        let backed_bytes = arena_bytes + table_bytes;
        let could_grow_to = || {
            backed_bytes
                .saturating_add(self.memory.host.headroom_bytes())
                .min(self.memory.space.arena_bytes())
        };
        Stats {
            limit_bytes: tenancy.limit_bytes.unwrap_or_else(could_grow_to),
            reserve_bytes: tenancy.reserve_bytes,
            backed_bytes,
            live_bytes,
            slack_bytes: kept_bytes - live_bytes - warm_bytes - cached_bytes,
            warm_bytes,
            cached_bytes,
            bookkeeping_bytes: table_bytes,
            returning_bytes: arena_bytes.saturating_sub(kept_bytes),
            spilled_bytes,
            pinned_bytes: self.objects.pins.bytes(self.memory),
            peak_bytes: admission.peak_bytes,
            cached_peak_bytes: caches.peak_bytes,
            cache_hits,
            cache_misses,
            objects,
            names: self.objects.names.len() as u64,
            members: self.memory.table.members().count() as u64,
            grants: admission.grants,
            cold_granted_bytes: admission.cold_granted_bytes,
            waiters: clients.count_waiting_for_room() as u64,
            refusals: clients.refusals,
            spill_errors: self.objects.spills.errors,
            is_measured: self.memory.abilities.counts_pages,
            returns_memory: self.memory.abilities.punches_holes,
            keeper_pid: self.memory.host.pid(),
            tenant: tenancy.name.clone(),
        }
    }

    pub(super) fn inventory(&self, from_slot: u32, largest: usize) -> InventoryPage {
        let listed =
            |member| ListedMember { pid: self.memory.table.pid(member), ..Default::default() };
        let mut members: BTreeMap<_, _> =
            self.memory.table.members().map(|member| (member.index(), listed(member))).collect();
        let reach = self.memory.ledger.reach();
        let end = from_slot.saturating_add(INVENTORY_SLOTS).min(reach);
        let (mut held, mut looks_left) = (Vec::new(), INVENTORY_SLOTS);
        for index in (from_slot..end).filter(|index| !self.objects.caches.keeps(*index)) {
            let bytes = self.objects.bytes_in(self.memory, index);
            let Some(slot) =
                self.memory.granted_slot(index).filter(|slot| bytes > 0 && slot.is_held())
            else {
                continue;
            };
            let id = ObjectId::new(index, slot.state().generation());
            let has_name = self.objects.names.first_of(id).is_some();
            let is_kept_otherwise =
                slot.has_ticket() || self.objects.custody.count(id) > has_name.into();
            let frees_bytes =
                if is_kept_otherwise { 0 } else { self.bytes_freed_with(index, &mut looks_left) };
            held.push((Reverse(bytes.max(frees_bytes)), index, frees_bytes));
            let has_one_holder = slot.holders().count() == 1;
            for holder in slot.holders() {
                if let Some(member) = members.get_mut(&holder.index()) {
                    member.bytes += bytes;
                    member.objects += 1;
                    member.sole_bytes += if has_one_holder { frees_bytes } else { 0 };
                }
            }
        }
        held.sort_unstable();
        held.truncate(largest.min(Inventory::MAX_OBJECTS));
        let objects = held.iter().filter_map(|&(_, index, frees)| self.list_object(index, frees));
        InventoryPage {
            members,
            objects: objects.collect(),
            next_slot: (end < reach).then_some(end),
            retains_long: self.memory.space.retains_long(),
        }
    }

    /// An object's memory, and that of all that only it keeps, as far as `looks_left` allows.
    fn bytes_freed_with(&self, index: u32, looks_left: &mut u32) -> u64 {
        let is_only_nested = |child: ObjectId| {
            self.objects.custody.count(child) == 1
                && self.memory.table.slot(child.slot()).is_some_and(|slot| {
                    !slot.has_ticket() && slot.holders().all(|holder| holder == MemberId::KEEPER)
                })
        };
        let (mut bytes, mut pending, mut next) = (0, Vec::new(), Some(index));
        while let Some(index) = next {
            bytes += self.memory.live_bytes_in(index);
            for child in self.objects.custody.nested_in(index).iter().take(*looks_left as usize) {
                *looks_left -= 1;
                pending.extend(is_only_nested(*child).then(|| child.slot()));
            }
            next = pending.pop();
        }
        bytes
    }

    fn list_object(&self, index: u32, frees_bytes: u64) -> Option<ListedObject> {
        let (block, slot) = (self.memory.ledger.get(index)?, self.memory.table.slot(index)?);
        let id = ObjectId::new(index, slot.state().generation());
        let (seen_generation, seen_at) = block.seen;
        let age_ms = if seen_generation == id.generation() { self.memory.now - seen_at } else { 0 };
        let cut = |name: &str| {
            let mut ends = (0..=Inventory::MAX_NAME_BYTES).rev();
            ends.find_map(|end| name.get(..end)).map(String::from)
        };
        let holders = || slot.holders().filter(|holder| *holder != MemberId::KEEPER);
        let name = self.objects.names.first_of(id);
        Some(ListedObject {
            id,
            name: name.and_then(cut),
            is_name_cut: name.is_some_and(|name| name.len() > Inventory::MAX_NAME_BYTES),
            has_name: name.is_some(),
            bytes: self.objects.bytes_in(self.memory, index),
            is_spilled: self.memory.live_bytes_in(index) == 0,
            frees_bytes,
            has_more_holders: holders().count() > Inventory::MAX_HOLDERS,
            age: Duration::from_millis(age_ms),
            creator_pid: block.producer_pid,
            origin: self.objects.origins.of(id),
            holder_pids: holders()
                .take(Inventory::MAX_HOLDERS)
                .map(|m| self.memory.table.pid(m))
                .collect(),
        })
    }

    /// An object with several holders counts for each.
    pub(super) fn largest_holders(&self) -> Vec<Holder> {
        let mut totals = BTreeMap::<Option<MemberId>, (u64, u64)>::new();
        for (index, slot) in self.uncached_slots() {
            let bytes = self.memory.live_bytes_in(index);
            let in_transit = slot.has_ticket().then_some(None);
            for holder in slot.holders().map(Some).chain(in_transit).filter(|_| bytes > 0) {
                let total = totals.entry(holder).or_default();
                *total = (total.0 + bytes, total.1 + 1);
            }
        }
        let mut totals: Vec<_> = totals.into_iter().collect();
        totals.sort_by_key(|(_, total)| Reverse(*total));
        let describe = |holder| match holder {
            None => HolderKind::InTransit,
            Some(MemberId::KEEPER) => HolderKind::Stored,
            Some(member) => {
                let (pid, label) = self.memory.table.description(member);
                HolderKind::Process { pid, label }
            }
        };
        let largest = totals.into_iter().take(HOLDERS_NAMED);
        largest
            .map(|(holder, (bytes, objects))| Holder { kind: describe(holder), bytes, objects })
            .collect()
    }
}

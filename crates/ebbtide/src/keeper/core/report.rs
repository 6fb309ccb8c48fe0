//! Statistics, and who holds the most.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::{Host, Keeper};
use crate::HolderKind;
use crate::protocol::{Holder, Inventory, InventoryPage, ListedMember, ListedObject, Stats};
use crate::table::{MemberId, ObjectId};

const HOLDERS_NAMED: usize = 3;
/// Slots in a page of the inventory: a few milliseconds' work.
const INVENTORY_SLOTS: u32 = if cfg!(test) { 128 } else { 1 << 16 };

impl<H: Host> Keeper<'_, H> {
    /// The length that a member wrote, as far as it can be true.
    fn live_bytes_in(&self, index: u32) -> u64 {
        let both = self.ledger.get(index).zip(self.table.slot(index));
        both.map_or(0, |(block, slot)| slot.len().min(block.bytes))
    }

    /// The same, be the object in memory or on disk.
    pub(super) fn object_bytes_in(&self, index: u32) -> u64 {
        let spilled = self.spill_record(index).zip(self.table.slot(index));
        spilled.map_or_else(
            || self.live_bytes_in(index),
            |(record, slot)| slot.len().min(record.bytes),
        )
    }

    pub(super) fn stats(&self) -> Stats {
        let (mut objects, mut live_bytes, mut spilled_bytes) = (0, 0, 0);
        let mut warm_bytes = self.space.warm_page_bytes();
        for (index, slot) in self.granted_slots() {
            if slot.is_held() {
                let in_memory = self.live_bytes_in(index);
                let bytes = if in_memory > 0 { in_memory } else { self.object_bytes_in(index) };
                live_bytes += in_memory;
                spilled_bytes += bytes - in_memory;
                objects += u64::from(bytes > 0);
            } else {
                warm_bytes += self.ledger.get(index).map_or(0, |block| block.bytes);
            }
        }
        let (arena_bytes, table_bytes) = (self.arena_backed_bytes(), self.table_backed_bytes());
        let kept_bytes = self.space.committed_bytes() - self.space.returning_bytes();
        let backed_bytes = arena_bytes + table_bytes;
        let could_grow_to = || {
            backed_bytes.saturating_add(self.host.headroom_bytes()).min(self.space.arena_bytes())
        };
        Stats {
            limit_bytes: self.limit_bytes.unwrap_or_else(could_grow_to),
            reserve_bytes: self.tenancy.as_ref().map_or(0, |tenancy| tenancy.reserve_bytes),
            backed_bytes,
            live_bytes,
            slack_bytes: kept_bytes - live_bytes - warm_bytes,
            warm_bytes,
            bookkeeping_bytes: table_bytes,
            returning_bytes: arena_bytes.saturating_sub(kept_bytes),
            spilled_bytes,
            pinned_bytes: self.pinned_bytes(),
            peak_bytes: self.peak_bytes,
            objects,
            names: self.names.len() as u64,
            members: self.table.members().count() as u64,
            grants: self.grants,
            cold_granted_bytes: self.cold_granted_bytes,
            is_measured: self.abilities.counts_pages,
            returns_memory: self.abilities.punches_holes,
            keeper_pid: self.host.pid(),
            tenant: self.tenant.clone(),
        }
    }

    pub(super) fn inventory(&self, from_slot: u32, largest: usize) -> InventoryPage {
        let listed = |member| ListedMember { pid: self.table.pid(member), ..Default::default() };
        let mut members: BTreeMap<_, _> =
            self.table.members().map(|member| (member.index(), listed(member))).collect();
        let reach = self.ledger.reach();
        let end = from_slot.saturating_add(INVENTORY_SLOTS).min(reach);
        let (mut held, mut looks_left) = (Vec::new(), INVENTORY_SLOTS);
        for index in from_slot..end {
            let bytes = self.object_bytes_in(index);
            let Some(slot) = self.granted_slot(index).filter(|slot| bytes > 0 && slot.is_held())
            else {
                continue;
            };
            let id = ObjectId::new(index, slot.state().generation());
            let has_name = self.names.first_of(id).is_some();
            let is_kept_otherwise = slot.has_ticket() || self.custody.count(id) > has_name.into();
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
            retains_long: self.space.retains_long(),
        }
    }

    /// An object's memory, and that of all that only it keeps, as far as `looks_left` allows.
    fn bytes_freed_with(&self, index: u32, looks_left: &mut u32) -> u64 {
        let is_only_nested = |child: ObjectId| {
            self.custody.count(child) == 1
                && self.table.slot(child.slot()).is_some_and(|slot| {
                    !slot.has_ticket() && slot.holders().all(|holder| holder == MemberId::KEEPER)
                })
        };
        let (mut bytes, mut pending, mut next) = (0, Vec::new(), Some(index));
        while let Some(index) = next {
            bytes += self.live_bytes_in(index);
            for child in self.custody.nested_in(index).iter().take(*looks_left as usize) {
                *looks_left -= 1;
                pending.extend(is_only_nested(*child).then(|| child.slot()));
            }
            next = pending.pop();
        }
        bytes
    }

    fn list_object(&self, index: u32, frees_bytes: u64) -> Option<ListedObject> {
        let (block, slot) = (self.ledger.get(index)?, self.table.slot(index)?);
        let id = ObjectId::new(index, slot.state().generation());
        let (seen_generation, seen_at) = block.seen;
        let age_ms = if seen_generation == id.generation() { self.now - seen_at } else { 0 };
        let cut = |name: &str| {
            let mut ends = (0..=Inventory::MAX_NAME_BYTES).rev();
            ends.find_map(|end| name.get(..end)).map(String::from)
        };
        let holders = || slot.holders().filter(|holder| *holder != MemberId::KEEPER);
        let name = self.names.first_of(id);
        Some(ListedObject {
            id,
            name: name.and_then(cut),
            is_name_cut: name.is_some_and(|name| name.len() > Inventory::MAX_NAME_BYTES),
            has_name: name.is_some(),
            bytes: self.object_bytes_in(index),
            is_spilled: self.live_bytes_in(index) == 0,
            frees_bytes,
            has_more_holders: holders().count() > Inventory::MAX_HOLDERS,
            age: Duration::from_millis(age_ms),
            creator_pid: block.producer_pid,
            origin: self.origins.of(id),
            holder_pids: holders()
                .take(Inventory::MAX_HOLDERS)
                .map(|m| self.table.pid(m))
                .collect(),
        })
    }

    /// An object with several holders counts for each.
    pub(super) fn largest_holders(&self) -> Vec<Holder> {
        let mut totals = BTreeMap::<Option<MemberId>, (u64, u64)>::new();
        for (index, slot) in self.granted_slots() {
            let bytes = self.live_bytes_in(index);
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
                let (pid, label) = self.table.description(member);
                HolderKind::Process { pid, label }
            }
        };
        let largest = totals.into_iter().take(HOLDERS_NAMED);
        largest
            .map(|(holder, (bytes, objects))| Holder { kind: describe(holder), bytes, objects })
            .collect()
    }
}

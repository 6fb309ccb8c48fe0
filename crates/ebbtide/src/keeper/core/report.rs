//! Statistics, and who holds the most.

use std::collections::BTreeMap;

use super::{Host, Keeper};
use crate::protocol::{Holder, Stats};
use crate::table::MemberId;

const HOLDERS_NAMED: usize = 3;

impl<H: Host> Keeper<'_, H> {
    /// The length that a member wrote, as far as it can be true.
    pub(super) fn live_bytes_in(&self, index: u32) -> u64 {
        let both = self.ledger.get(index).zip(self.table.slot(index));
        both.map_or(0, |(block, slot)| slot.len().min(block.bytes))
    }

    pub(super) fn stats(&self) -> Stats {
        let (mut objects, mut live_bytes) = (0, 0);
        let mut warm_bytes = self.space.warm_page_bytes();
        for (index, slot) in self.granted_slots() {
            if slot.is_held() {
                let bytes = self.live_bytes_in(index);
                live_bytes += bytes;
                objects += u64::from(bytes > 0);
            } else {
                warm_bytes += self.ledger.get(index).map_or(0, |block| block.bytes);
            }
        }
        let (arena_bytes, table_bytes) =
            (self.host.arena_backed_bytes(), self.host.table_backed_bytes());
        let kept_bytes = self.space.committed_bytes() - self.space.returning_bytes();
        let backed_bytes = arena_bytes + table_bytes;
        let could_grow_to = || {
            backed_bytes.saturating_add(self.host.headroom_bytes()).min(self.space.arena_bytes())
        };
        Stats {
            limit_bytes: self.limit_bytes.unwrap_or_else(could_grow_to),
            backed_bytes,
            live_bytes,
            slack_bytes: kept_bytes - live_bytes - warm_bytes,
            warm_bytes,
            bookkeeping_bytes: table_bytes,
            returning_bytes: arena_bytes.saturating_sub(kept_bytes),
            spilled_bytes: 0,
            objects,
            names: self.names.len() as u64,
            members: self.table.members().count() as u64,
            grants: self.grants,
            cold_granted_bytes: self.cold_granted_bytes,
            keeper_pid: self.host.pid(),
        }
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
        totals.sort_by_key(|(_, total)| std::cmp::Reverse(*total));
        let describe = |holder| match holder {
            None => "in transit".into(),
            Some(MemberId::KEEPER) => "named or inside other objects".into(),
            Some(member) => {
                let (pid, label) = self.table.description(member);
                format!("pid {pid} ({label})")
            }
        };
        let largest = totals.into_iter().take(HOLDERS_NAMED);
        largest
            .map(|(holder, (bytes, objects))| Holder { who: describe(holder), bytes, objects })
            .collect()
    }
}

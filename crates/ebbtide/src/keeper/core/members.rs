//! Finding out which members have died, and discarding what they held.

use super::host::{Host, Millis};
use super::memory::Memory;
use super::pins::Pins;
use crate::table::MemberId;

const ROUTINE_PROBE_MS: Millis = 250;
/// A death is noticed within a second, even if the probe comes an idle tick late.
const LONGEST_PROBE_MS: Millis = 700;
const URGENT_PROBE_MS: Millis = 10;
/// Children can be forked, and die, faster than routine probes would free their records.
const NEWCOMERS_PER_PROBE: usize = 64;

#[derive(Debug, Default)]
pub(super) struct Members {
    /// Whether the next routine tick is to probe, whenever the last probe was.
    pub wants_probe: bool,
    probed_at: Millis,
    count_at_probe: usize,
}

impl Members {
    /// For a routine tick. A probe costs more with each member, so with hundreds it is made less
    /// often. Whoever needs room or figures gets a fresh one.
    pub(super) fn is_probe_due(&mut self, now: Millis, count: usize) -> bool {
        let interval_ms = (ROUTINE_PROBE_MS + 3 * count as Millis).min(LONGEST_PROBE_MS);
        let is_crowding = count >= self.count_at_probe + NEWCOMERS_PER_PROBE;
        // Probing again at the next tick keeps pace for as long as the crowd grows.
        let was_wanted = std::mem::replace(&mut self.wants_probe, is_crowding);
        was_wanted || is_crowding || self.probed_at + interval_ms <= now
    }

    pub(super) fn was_just_probed(&self, now: Millis) -> bool {
        now < self.probed_at + URGENT_PROBE_MS
    }

    pub(super) fn bury_dead(&mut self, memory: &mut Memory<'_, impl Host>, pins: &mut Pins) {
        let table = memory.table;
        self.probed_at = memory.now;
        let dead: Vec<MemberId> = table.members().filter(|m| !memory.host.is_present(*m)).collect();
        self.count_at_probe = table.members().count().saturating_sub(dead.len());
        if dead.is_empty() {
            return;
        }
        for (index, block) in memory.ledger.iter_mut() {
            let Some(slot) = table.slot(index) else { continue };
            dead.iter().for_each(|member| slot.discard_holds(*member));
            block.orphaned |= dead.contains(&block.producer);
            // Any slot, because one may have died between a release and reporting it.
            table.mark_dirty(index);
        }
        pins.discard(memory, &dead);
        let can_dismiss = |m: &MemberId| table.back_last_reached(*m, |word| memory.host.back(word));
        dead.into_iter().filter(can_dismiss).for_each(|member| table.dismiss(member));
    }
}

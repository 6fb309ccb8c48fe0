//! The keeper's decisions, as a state machine with no system call.
//!
//! The driver feeds it requests, ticks and finished punches, each with the time, and collects
//! its replies. Everything that it reads from the shared table is untrusted.

mod admission;
mod ages;
mod budget;
mod custody;
mod disk;
mod ending;
mod estimates;
mod heap;
mod ledger;
mod names;
mod origins;
mod pins;
mod reclaim;
mod report;
mod restoring;
mod retention;
mod returning;
mod runs;
#[cfg(any(test, fuzzing))]
pub(crate) mod sim;
mod space;
mod spilling;
mod tenancy;
#[cfg(test)]
mod tests;
mod waiting;
mod warm;

use std::collections::BTreeMap;
use std::ops::Range;

pub use budget::Quota;
pub(crate) use budget::{Budget, Share};
use custody::Custody;
pub(crate) use disk::{Transfer, Transferred};
use estimates::Backing;
use heap::Heap;
use ledger::Ledger;
use names::Names;
use origins::Origins;
use pins::Pins;
use reclaim::{Agenda, LEAVE_IDLE_MS};
use returning::Audit;
pub(crate) use returning::Punch;
use space::Space;
use spilling::Spills;
use tenancy::{Bounds, Tenancy};
use waiting::{Awaited, Need, Waiter};

use super::Config;
use crate::guards::Guard;
use crate::protocol::{Payer, Refusal, Reply, Request};
use crate::sys::Abilities;
use crate::sys::process::ProcessId;
use crate::table::{MemberId, Slot, Table, Word};

/// Milliseconds since the keeper started.
pub(crate) type Millis = u64;
/// Names a connection.
pub(crate) type ClientId = u64;

const OWING_TICK_MS: Millis = 5;
const BUSY_TICK_MS: Millis = 100;
const IDLE_TICK_MS: Millis = 250;
const URGENT_PROBE_MS: Millis = 10;
/// A death is noticed within a second, even if the probe comes an idle tick late.
const LONGEST_PROBE_MS: Millis = 700;
/// Children can be forked, and die, faster than routine probes would free their records.
const NEWCOMERS_PER_PROBE: usize = 64;

/// All that the keeper needs from the kernel.
pub(crate) trait Host {
    fn is_present(&self, member: MemberId) -> bool;
    fn can_watch(&self, process: ProcessId) -> bool;
    fn is_running(&self, process: ProcessId) -> bool;
    fn arena_backed_bytes(&self) -> u64;
    fn table_backed_bytes(&self) -> u64;
    /// Whether any page of this part of the arena is backed.
    fn has_pages_in(&self, range: &Range<u64>) -> bool;
    /// Of the keeper's own cgroup and the machine.
    fn headroom_bytes(&self) -> u64;
    fn pid(&self) -> u32;
    /// Backs the page of a word of the table, unless the kernel refuses.
    fn back(&self, word: &Word) -> bool;
    /// Gives the keeper's own free memory back.
    fn trim_heap(&mut self);
    /// Must not block. The driver hands `punch` back to [`Keeper::punched`].
    fn start_punch(&mut self, punch: Punch);
    /// Must not block either.
    fn start_transfer(&mut self, transfer: Transfer);
}

pub(crate) struct Keeper<'t, H> {
    pub(crate) host: H,
    /// For the driver to send.
    pub(crate) replies: Vec<(ClientId, Reply)>,
    /// Why the driver is to end this store, once it has broken the rules.
    pub(crate) trespass: Option<String>,
    tenant: String,
    tenancy: Option<Tenancy>,
    spills: Option<Spills>,
    bounds: Bounds,
    first_payer: Option<Payer>,
    has_several_payers: bool,
    table: Table<'t>,
    now: Millis,
    limit_bytes: Option<u64>,
    space: Space,
    ledger: Ledger,
    custody: Custody,
    names: Names,
    origins: Origins,
    pins: Pins,
    idle: Agenda,
    oversized: Agenda,
    /// Pages that a block's writer is backing beyond the block, by slot.
    margins: BTreeMap<u32, Range<u64>>,
    waiters: Vec<Waiter>,
    to_punch: Vec<Range<u64>>,
    punches_started: u64,
    punches_running: u64,
    audit: Audit,
    heap: Heap,
    abilities: Abilities,
    backings: Vec<Backing>,
    /// Nothing beyond this offset has ever been granted.
    arena_reach: u64,
    ticked_at: Millis,
    probed_at: Millis,
    probe_soon: bool,
    members_at_probe: usize,
    peak_bytes: u64,
    grants: u64,
    cold_granted_bytes: u64,
}

impl<'t, H: Host> Keeper<'t, H> {
    pub(crate) fn new(
        host: H,
        table: Table<'t>,
        config: &Config,
        arena_bytes: u64,
        page_bytes: u64,
    ) -> Self {
        Self {
            host,
            replies: Vec::new(),
            trespass: None,
            tenant: "default".into(),
            tenancy: None,
            spills: None,
            bounds: Bounds::WIDEST,
            first_payer: None,
            has_several_payers: false,
            table,
            now: 0,
            limit_bytes: config.limit_bytes,
            space: Space::new(arena_bytes, page_bytes, config.retain),
            ledger: Ledger::new(table.slot_count()),
            custody: Custody::default(),
            names: Names::default(),
            origins: Origins::default(),
            pins: Pins::new(),
            idle: Agenda::new(),
            oversized: Agenda::new(),
            margins: BTreeMap::new(),
            waiters: Vec::new(),
            to_punch: Vec::new(),
            punches_started: 0,
            punches_running: 0,
            audit: Audit::default(),
            heap: Heap::default(),
            abilities: Abilities::ALL,
            backings: Vec::new(),
            arena_reach: 0,
            ticked_at: 0,
            probed_at: 0,
            probe_soon: false,
            members_at_probe: 0,
            peak_bytes: 0,
            grants: 0,
            cold_granted_bytes: 0,
        }
    }

    /// Each request gets one reply, now or after a later call.
    pub(crate) fn handle(&mut self, now: Millis, client: ClientId, request: Request) {
        self.now = now;
        self.heap.note(self.record_count());
        self.expire_names();
        let names_something = matches!(request, Request::SetName { .. });
        match self.answer(client, request) {
            Ok(reply) => self.replies.extend(reply.map(|reply| (client, reply))),
            Err(refusal) => self.replies.push((client, Reply::Refused(refusal))),
        }
        if names_something {
            self.serve_waiters();
        }
        self.flush_punches();
        self.report_use();
    }

    fn answer(&mut self, client: ClientId, request: Request) -> Result<Option<Reply>, Refusal> {
        Ok(Some(match request {
            Request::Allocate(mut request) => {
                if !self.abilities.counts_pages {
                    request.room.arena_backed_bytes = self.settled_bytes();
                }
                // Another cgroup's warm memory could never become cold for this one.
                if !self.abilities.punches_holes {
                    request.payer = Payer::default();
                }
                let (member, wait_ms) = (admission::check(&request)?, request.wait_ms);
                let room =
                    Awaited::Room { need: Need::Blocks(member, request), has_appealed: false };
                return Ok(self.wait(client, room, wait_ms));
            }
            Request::Lookup { name, wait_ms } => {
                return Ok(self.wait(client, Awaited::Name(name), wait_ms));
            }
            Request::Trim => {
                let trim = self.start_trim();
                let awaited = if self.is_recalling() { Awaited::Recalls } else { trim };
                return Ok(self.wait(client, awaited, u16::MAX));
            }
            Request::Pin { object, pinner } => Reply::Pinned(self.pin(object, pinner)),
            Request::Unpin { slot, pinner } => Reply::Done(self.unpin(slot, pinner)),
            Request::OpenScope { member } => {
                let need = Need::Scope(MemberId::new(member).unwrap_or(MemberId::KEEPER));
                return Ok(self.wait(client, Awaited::Room { need, has_appealed: false }, 0));
            }
            Request::JobScope { job, root } => {
                let need = Need::JobScope(job, root);
                return Ok(self.wait(client, Awaited::Room { need, has_appealed: false }, 0));
            }
            Request::Nest { parent, children } => {
                self.nest(parent, &children).map(|()| Reply::Done(true))?
            }
            Request::IssueTicket { object, scope } => {
                Reply::Serial(self.issue_ticket(object, scope)?)
            }
            Request::RedeemTicket { scope, serial } => {
                Reply::Done(self.redeem_ticket(scope, serial))
            }
            Request::Restore { object, into } => {
                let reply = self.restore(object, into);
                return Ok(reply.or_else(|| self.wait(client, Awaited::Restore(object), u16::MAX)));
            }
            Request::ReadSpilled { object, at } => match self.start_peek(object, at) {
                Some(serial) => return Ok(self.wait(client, Awaited::Peek(serial), 0)),
                None => Reply::Done(false),
            },
            Request::SetName { name, object, ttl_ms } => {
                self.set_name(&name, object, ttl_ms).map(|()| Reply::Done(true))?
            }
            Request::SetOrigin { object, origin } => Reply::Done(self.set_origin(object, origin)),
            Request::Delete { name } => Reply::Done(self.delete_name(&name)),
            Request::List { after } => Reply::Names(self.list_names(&after)),
            Request::Stats => {
                self.probe();
                self.sweep();
                Reply::Stats(self.stats())
            }
            Request::Inventory { from_slot, largest } => {
                if from_slot == 0 {
                    self.probe();
                    self.sweep();
                }
                Reply::Inventory(self.inventory(from_slot, largest.into()))
            }
            Request::Probe => {
                self.probe();
                Reply::Done(true)
            }
            Request::Holders => Reply::Holders(self.largest_holders()),
            Request::Hello { .. } | Request::Join { .. } => {
                return Err(Refusal::Protocol("the handshake is already over".into()));
            }
        }))
    }

    /// A closed connection often means a death, but only the member's lock can tell.
    pub(crate) fn disconnected(&mut self, client: ClientId) {
        self.waiters.retain(|waiter| waiter.client != client);
        self.probe_soon = true;
    }

    pub(crate) fn next_tick(&self) -> Millis {
        let is_busy = self.probe_soon || !self.idle.is_empty() || self.space.aging_bytes() > 0;
        let is_owing = self.tenancy.as_ref().is_some_and(|tenancy| tenancy.debt.bytes > 0);
        let pause_ms = match is_owing && self.space.committed_bytes() > 0 {
            true => OWING_TICK_MS,
            false if is_busy => BUSY_TICK_MS,
            false => IDLE_TICK_MS,
        };
        let looks = self.waiters.iter().map(|waiter| waiter.next_look(self.ticked_at));
        looks.fold(self.ticked_at + pause_ms, Millis::min)
    }

    pub(crate) fn tick(&mut self, now: Millis) {
        let is_routine = now / BUSY_TICK_MS != self.ticked_at / BUSY_TICK_MS;
        (self.now, self.ticked_at) = (now, now);
        self.heap.note(self.record_count());
        self.expire_names();
        if is_routine {
            // A probe costs more with each member, so with hundreds it is made less often.
            // Whoever needs room or figures gets a fresh one.
            let probe_interval_ms =
                (IDLE_TICK_MS + 3 * self.member_count() as Millis).min(LONGEST_PROBE_MS);
            let is_crowding = self.member_count() >= self.members_at_probe + NEWCOMERS_PER_PROBE;
            // Probing again at the next tick keeps pace for as long as the crowd grows.
            let was_asked = std::mem::replace(&mut self.probe_soon, is_crowding);
            if was_asked || is_crowding || self.probed_at + probe_interval_ms <= now {
                self.probe();
            }
            self.sweep();
            let leave_ms = LEAVE_IDLE_MS.min(self.space.base_retention_ms());
            self.take_idle(leave_ms);
            self.cut_slack(LEAVE_IDLE_MS);
            self.return_expired();
            self.yield_to_pressure();
            self.inspect();
            self.audit();
            self.settled_bytes();
            if self.heap.is_due_for_trim(now, self.record_count()) {
                self.host.trim_heap();
            }
        }
        self.give_way(is_routine);
        self.serve_waiters();
    }

    /// Stands for the size of the heap. All other collections go with one of these, or are small.
    fn record_count(&self) -> u64 {
        let queued = self.idle.len() + self.oversized.len();
        let listed = self.ledger.len() + self.space.piece_count() + queued;
        listed as u64 + self.custody.len() + self.names.weight()
    }

    pub(crate) fn member_count(&self) -> usize {
        self.table.members().count()
    }

    /// Finds out which members and jobs have ended.
    pub(crate) fn probe(&mut self) {
        if Guard::Reaping.is_on() {
            self.bury_dead();
        }
        self.release_ended_jobs();
    }

    /// Makes warm all that could be.
    fn gather(&mut self) {
        if self.probed_at + URGENT_PROBE_MS <= self.now {
            self.probe();
        }
        self.sweep();
        self.take_idle(0);
        self.cut_slack(0);
    }

    /// Only granted slots are ever read, because reading a punched one would back its page.
    fn granted_slot(&self, index: u32) -> Option<Slot<'t>> {
        self.ledger.get(index).and(self.table.slot(index))
    }

    fn granted_slots(&self) -> impl Iterator<Item = (u32, Slot<'t>)> {
        self.ledger.iter().filter_map(|(index, _)| Some((index, self.table.slot(index)?)))
    }
}

//! Holds that the keeper takes as member 0, for names, containers, tickets and jobs.

use std::collections::BTreeMap;

use super::host::{Host, Millis};
use super::memory::Memory;
use crate::protocol::{Limit, Nonce, Refusal, Shortage};
use crate::sys::process::ProcessId;
use crate::table::{Hold, MAX_SLOTS, MemberId, ObjectId, Phase, State, Table};

/// How long a job's scope waits for the member that asked to take its own hold.
const JOB_GRACE_MS: Millis = 2_000;
pub(super) const MAX_HOLDS: u64 = 4 * MAX_SLOTS as u64;

#[derive(Debug)]
struct JobScope {
    scope: ObjectId,
    root: Option<ProcessId>,
    /// Until then, or until the root exits, the keeper holds the scope itself.
    held_until: Option<Millis>,
}

#[derive(Debug, Default)]
pub(super) struct Custody {
    /// A tenant's bound, in place of [`MAX_HOLDS`].
    pub max_holds: Option<u64>,
    counts: BTreeMap<ObjectId, u64>,
    total: u64,
    /// By the container's slot.
    nested: BTreeMap<u32, Vec<ObjectId>>,
    /// By scope and serial number.
    tickets: BTreeMap<(ObjectId, u64), ObjectId>,
    last_serial: u64,
    jobs: BTreeMap<Nonce, JobScope>,
}

impl Custody {
    /// How many names, containers and tickets it holds `object` for.
    pub(super) fn count(&self, object: ObjectId) -> u64 {
        self.counts.get(&object).copied().unwrap_or(0)
    }

    pub(super) fn nested_in(&self, container_slot: u32) -> &[ObjectId] {
        self.nested.get(&container_slot).map_or(&[], Vec::as_slice)
    }

    pub(super) fn len(&self) -> u64 {
        self.total
    }

    pub(super) fn release(&mut self, table: Table<'_>, object: ObjectId) {
        let Some(count) = self.counts.get_mut(&object) else { return };
        *count -= 1;
        self.total -= 1;
        if *count == 0 {
            self.counts.remove(&object);
            table.slot(object.slot()).inspect(|slot| slot.release(MemberId::KEEPER, Hold::Ref));
        }
    }

    pub(super) fn holds_any_in(&self, slot: u32) -> bool {
        self.counts.range(ObjectId::new(slot, 0)..ObjectId::new(slot + 1, 0)).next().is_some()
    }

    /// Lets go of all that was held on behalf of an object that has just been freed.
    pub(super) fn release_dependants(&mut self, table: Table<'_>, freed: ObjectId, is_scope: bool) {
        let mut dependants = self.nested.remove(&freed.slot()).unwrap_or_default();
        if is_scope {
            let first = ObjectId::new(freed.slot(), 0);
            let tickets = self.tickets.range((first, 0)..=(freed, u64::MAX));
            let keys: Vec<_> = tickets.map(|(key, _)| *key).collect();
            dependants.extend(keys.iter().filter_map(|key| self.tickets.remove(key)));
            self.jobs.retain(|_, job| job.scope.slot() != freed.slot());
        }
        dependants.into_iter().for_each(|object| self.release(table, object));
    }

    pub(super) fn hold(
        &mut self,
        memory: &Memory<'_, impl Host>,
        object: ObjectId,
    ) -> Result<(), Refusal> {
        let most = self.max_holds.unwrap_or(MAX_HOLDS);
        if self.total >= most {
            return Err(Refusal::Full(Shortage::of(Limit::Holds { count: most }, 0)));
        }
        let is_held = self.counts.contains_key(&object)
            || memory
                .granted_slot(object.slot())
                .is_some_and(|slot| slot.take(MemberId::KEEPER, Hold::Ref, object.generation()));
        if !is_held {
            return Err(Refusal::ObjectGone);
        }
        *self.counts.entry(object).or_default() += 1;
        self.total += 1;
        Ok(())
    }

    pub(super) fn nest(
        &mut self,
        memory: &Memory<'_, impl Host>,
        parent: ObjectId,
        children: &[ObjectId],
    ) -> Result<(), Refusal> {
        let slot = memory.granted_slot(parent.slot()).ok_or(Refusal::ObjectGone)?;
        // Only a draft, so that no cycle can form. Adopted, so that we see the moment it ends.
        let is_draft = |state: State| {
            state.phase() == Phase::Draft && state.generation() == parent.generation()
        };
        if !slot.adopt_if(is_draft) {
            return Err(Refusal::ObjectGone);
        }
        for child in children {
            self.hold(memory, *child)?;
            self.nested.entry(parent.slot()).or_default().push(*child);
        }
        Ok(())
    }

    pub(super) fn issue_ticket(
        &mut self,
        memory: &Memory<'_, impl Host>,
        object: ObjectId,
        scope: ObjectId,
    ) -> Result<u64, Refusal> {
        if memory.scope_in(scope.slot()) != Some(scope) {
            return Err(Refusal::ObjectGone);
        }
        self.hold(memory, object)?;
        self.last_serial += 1;
        self.tickets.insert((scope, self.last_serial), object);
        Ok(self.last_serial)
    }

    pub(super) fn redeem_ticket(&mut self, table: Table<'_>, scope: ObjectId, serial: u64) -> bool {
        let object = self.tickets.remove(&(scope, serial));
        object.inspect(|object| self.release(table, *object)).is_some()
    }

    /// The job's scope, if it is open.
    pub(super) fn job_scope(&self, table: Table<'_>, job: Nonce) -> Option<ObjectId> {
        let scope = self.jobs.get(&job)?.scope;
        table.slot(scope.slot())?.state().is_sealed(scope.generation()).then_some(scope)
    }

    /// Makes a slot that has been granted to the keeper into the job's scope. That fails while the
    /// taker of a stale id has its bit on the slot.
    pub(super) fn open_job_scope(
        &mut self,
        memory: &Memory<'_, impl Host>,
        granted: ObjectId,
        job: Nonce,
        root: ProcessId,
    ) -> Option<ObjectId> {
        let slot = memory.granted_slot(granted.slot())?;
        slot.claim(MemberId::KEEPER, granted.generation()).then_some(())?;
        slot.seal(MemberId::KEEPER);
        slot.release(MemberId::KEEPER, Hold::View);
        let scope = ObjectId::new(granted.slot(), granted.generation() + 1);
        self.counts.insert(scope, 1);
        self.total += 1;
        // A root in another PID namespace cannot be watched; the job's members then decide.
        let root = memory.host.can_watch(root).then_some(root);
        self.jobs
            .insert(job, JobScope { scope, root, held_until: Some(memory.now + JOB_GRACE_MS) });
        Some(scope)
    }

    pub(super) fn release_ended_jobs(&mut self, memory: &Memory<'_, impl Host>) {
        let mut ended = Vec::new();
        for job in self.jobs.values_mut() {
            let has_ended = |until| match job.root {
                Some(root) => !memory.host.is_running(root),
                None => until <= memory.now,
            };
            if job.held_until.is_some_and(has_ended) {
                job.held_until = None;
                ended.push(job.scope);
            }
        }
        ended.into_iter().for_each(|scope| self.release(memory.table, scope));
    }
}

//! The keeper itself: which part gets a request, and what a tick does.

use super::admission::{Admission, Grantor, Need};
use super::budget::Share;
use super::ending;
use super::heap::Heap;
use super::host::{Host, Millis, Punch, Transfer, Transferred};
use super::memory::Memory;
use super::objects::Objects;
use super::report::Report;
use super::returning::{self, Audit, Trim};
use super::space::Space;
use super::spilling::Spills;
use super::tenancy::Tenancy;
use super::waiting::{Awaited, ClientId, Clients, Waiter};
use crate::Retain;
use crate::keeper::Config;
use crate::protocol::{DiskFault, Quota, Refusal, Reply, Request};
use crate::sys::Abilities;
use crate::table::{MemberId, Table};

const OWING_TICK_MS: Millis = 5;
const BUSY_TICK_MS: Millis = 100;
const IDLE_TICK_MS: Millis = 250;

pub(crate) struct Keeper<'t, H> {
    pub(super) memory: Memory<'t, H>,
    pub(super) objects: Objects,
    pub(super) tenancy: Tenancy,
    pub(super) admission: Admission,
    pub(super) clients: Clients,
    audit: Audit,
    heap: Heap,
    pub(super) ticked_at: Millis,
    /// The bytes that its members have taken without asking. The driver then ends the store.
    pub(crate) trespass_bytes: Option<u64>,
}

enum Answer {
    Now(Reply),
    /// Once it has come, or after at most this many milliseconds.
    Later(Awaited, u16),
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
            memory: Memory::new(host, table, Space::new(arena_bytes, page_bytes, config.retain)),
            objects: Objects::new(page_bytes),
            tenancy: Tenancy::alone(config.limit_bytes),
            admission: Admission::default(),
            clients: Clients::default(),
            audit: Audit::default(),
            heap: Heap::default(),
            ticked_at: 0,
            trespass_bytes: None,
        }
    }

    /// For a new keeper, as are the next two.
    pub(crate) fn adapt_to(&mut self, abilities: Abilities) {
        self.memory.abilities = abilities;
        if !abilities.punches_holes {
            self.memory.space.keep_all();
        }
    }

    pub(crate) fn enable_spilling(&mut self, file_bytes: u64) {
        self.objects.spills = Spills::new(Some(file_bytes), self.memory.space.page_bytes());
    }

    pub(crate) fn become_tenant(&mut self, name: &str, share: Share) {
        self.tenancy.join_node(name, share, self.memory.space.page_bytes());
    }

    pub(crate) fn set_terms(&mut self, quota: Quota, retain: Retain) {
        self.tenancy.set_quota(&mut self.memory, &mut self.objects, quota);
        self.memory.space.set_retain(retain);
    }

    pub(crate) fn set_spill_limit(&mut self, limit_bytes: Option<u64>) {
        self.objects.spills.set_limit(limit_bytes);
    }

    pub(crate) fn host(&self) -> &H {
        &self.memory.host
    }

    /// For the driver to send.
    pub(crate) fn replies(&mut self) -> &mut Vec<(ClientId, Reply)> {
        &mut self.clients.replies
    }

    /// Counts a client that the driver has turned away.
    pub(crate) fn note_refusal(&mut self) {
        self.clients.refusals += 1;
    }

    /// How many members are alive now.
    pub(crate) fn count_members(&mut self) -> usize {
        self.objects.probe(&mut self.memory);
        self.memory.table.members().count()
    }

    /// Each request gets one reply, now or after a later call.
    pub(crate) fn handle(&mut self, now: Millis, client: ClientId, request: Request) {
        self.advance_to(now);
        let names_something = matches!(request, Request::SetName { .. });
        match self.answer(request) {
            Ok(Answer::Now(reply)) => self.clients.reply(client, reply),
            Ok(Answer::Later(awaited, wait_ms)) => {
                self.serve(Waiter::new(client, awaited, now, wait_ms))
            }
            Err(refusal) => self.clients.reply(client, Reply::Refused(refusal)),
        }
        if names_something {
            self.serve_waiters();
        }
        self.flush();
    }

    fn answer(&mut self, request: Request) -> Result<Answer, Refusal> {
        let Self { memory, objects, tenancy, admission, clients, .. } = self;
        let Objects { caches, custody, names, origins, pins, spills, .. } = objects;
        let done = |()| Reply::Done(true);
        Ok(Answer::Now(match request {
            Request::Allocate(request) => {
                let wait_ms = request.wait_ms;
                let (member, request) = admission.accept(memory, request)?;
                return Ok(Answer::Later(Need::Blocks(member, request).into(), wait_ms));
            }
            Request::OpenCache { key, root, is_named } => {
                return Ok(Answer::Later(Need::Cache { key, root, is_named }.into(), 0));
            }
            Request::AllocateChunk(request, order) => {
                let (member, request) = admission.accept(memory, request)?;
                let grantor = Grantor { admission, memory, objects, tenancy };
                // What is free then is another's.
                if clients.count_waiting_for_room() > 0 {
                    Reply::NotYet
                } else {
                    grantor.answer_for_chunk(member, &request, &order)
                }
            }
            Request::MeasureCache(scope) => {
                objects.sweep(memory);
                Reply::CacheSize(objects.caches.size(memory.table, scope))
            }
            Request::ClearCache(scope) => {
                let is_open = caches.clear(memory, custody, scope);
                objects.sweep(memory);
                Reply::Done(is_open)
            }
            Request::OpenScope { member } => {
                let member = MemberId::new(member).unwrap_or(MemberId::KEEPER);
                return Ok(Answer::Later(Need::Scope(member).into(), 0));
            }
            Request::JobScope { job, root } => {
                return Ok(Answer::Later(Need::JobScope(job, root).into(), 0));
            }
            Request::Lookup { name, wait_ms } => {
                return Ok(Answer::Later(Awaited::Name(name), wait_ms));
            }
            Request::Trim => {
                let trim = Awaited::Trim(Trim::start(memory, objects));
                let awaited =
                    if objects.pins.is_recalling(memory.now) { Awaited::Recalls } else { trim };
                return Ok(Answer::Later(awaited, u16::MAX));
            }
            Request::Restore { object, into } => match spills.restore(memory, pins, object, into) {
                Some(reply) => reply,
                None => return Ok(Answer::Later(Awaited::Restore(object), u16::MAX)),
            },
            Request::ReadSpilled { object, at } => {
                match spills.start_peek(&mut memory.host, object, at) {
                    Some(serial) => return Ok(Answer::Later(Awaited::Peek(serial), 0)),
                    None => Reply::Done(false),
                }
            }
            Request::Pin { object, pinner } => Reply::Pinned(pins.pin(memory, object, pinner)),
            Request::Unpin { slot, pinner } => Reply::Done(pins.unpin(memory, slot, pinner)),
            Request::Nest { parent, children } => {
                custody.nest(memory, parent, &children).map(done)?
            }
            Request::IssueTicket { object, scope } => {
                Reply::Serial(custody.issue_ticket(memory, object, scope)?)
            }
            Request::RedeemTicket { scope, serial } => {
                Reply::Done(custody.redeem_ticket(memory.table, scope, serial))
            }
            Request::SetName { name, object, ttl_ms } => {
                names.set(memory, custody, &name, object, ttl_ms).map(done)?
            }
            Request::SetOrigin { object, origin } => {
                Reply::Done(origins.set(memory, object, origin))
            }
            Request::Delete { name } => Reply::Done(names.delete(memory.table, custody, &name)),
            Request::List { after } => {
                let bytes_in = |slot| objects.bytes_in(memory, slot);
                Reply::Names(objects.names.list(memory.now, &after, bytes_in))
            }
            Request::Stats => {
                objects.probe(memory);
                objects.sweep(memory);
                Reply::Stats(Report { memory, objects }.stats(tenancy, admission, clients))
            }
            Request::Inventory { from_slot, largest } => {
                if from_slot == 0 {
                    objects.probe(memory);
                    objects.sweep(memory);
                }
                Reply::Inventory(Report { memory, objects }.inventory(from_slot, largest.into()))
            }
            Request::Holders => Reply::Holders(Report { memory, objects }.largest_holders()),
            Request::Probe => {
                objects.probe(memory);
                Reply::Done(true)
            }
            // The driver answers for a node itself.
            Request::Node => Reply::Node(None),
            Request::Hello { .. } | Request::Join { .. } => {
                return Err(Refusal::Protocol("the handshake is already over".into()));
            }
        }))
    }

    fn serve_waiters(&mut self) {
        std::mem::take(&mut self.clients.waiters).into_iter().for_each(|waiter| self.serve(waiter));
    }

    /// Replies, or has it go on waiting.
    fn serve(&mut self, mut waiter: Waiter) {
        let Self { memory, objects, tenancy, admission, .. } = self;
        let is_due = waiter.deadline <= memory.now;
        if matches!(waiter.awaited, Awaited::Recalls)
            && (is_due || !objects.pins.is_recalling(memory.now))
        {
            waiter.awaited = Awaited::Trim(Trim::start(memory, objects));
        }
        let reply = match &mut waiter.awaited {
            Awaited::Room(wait) => {
                Grantor { admission, memory, objects, tenancy }.serve(wait, waiter.deadline)
            }
            Awaited::Name(name) => {
                let object = objects.names.lookup(name);
                (object.is_some() || is_due).then_some(Reply::Object(object))
            }
            Awaited::Trim(trim) => trim.has_ended(memory).then_some(Reply::Done(true)),
            Awaited::Restore(object) => {
                let reply = objects.spills.restore(memory, &mut objects.pins, *object, None);
                reply.or(is_due.then_some(Reply::Done(false)))
            }
            Awaited::Recalls | Awaited::Peek(_) => None,
        };
        match reply {
            Some(reply) => self.clients.reply(waiter.client, reply),
            None => self.clients.waiters.push(waiter),
        }
    }

    /// A closed connection often means a death, but only the member's lock can tell.
    pub(crate) fn disconnected(&mut self, client: ClientId) {
        self.clients.waiters.retain(|waiter| waiter.client != client);
        self.objects.members.wants_probe = true;
    }

    pub(crate) fn next_tick(&self) -> Millis {
        let (space, objects) = (&self.memory.space, &self.objects);
        let is_busy = objects.members.wants_probe || objects.has_idle() || space.aging_bytes() > 0;
        let pause_ms = match self.tenancy.is_in_debt() && space.committed_bytes() > 0 {
            true => OWING_TICK_MS,
            false if is_busy => BUSY_TICK_MS,
            false => IDLE_TICK_MS,
        };
        let next_look = self.admission.clearances.next_look(objects).max(self.ticked_at + 1);
        self.clients.next_look(self.ticked_at).min(self.ticked_at + pause_ms).min(next_look)
    }

    pub(crate) fn tick(&mut self, now: Millis) {
        let is_routine = now / BUSY_TICK_MS != self.ticked_at / BUSY_TICK_MS;
        self.ticked_at = now;
        self.advance_to(now);
        let Self { memory, objects, tenancy, .. } = self;
        if is_routine {
            objects.collect(memory);
            returning::return_expired(memory, objects);
            returning::yield_to_pressure(memory, objects);
            if let Some(inspection) = &mut tenancy.inspection {
                let found =
                    inspection.find_trespass(memory, tenancy.limit_bytes.unwrap_or(u64::MAX));
                self.trespass_bytes = found.or(self.trespass_bytes);
            }
            self.audit.run_if_due(memory);
            self.admission.backings.forget_seen(memory);
            if self.heap.is_due_for_trim(now, objects.record_count(memory)) {
                memory.host.trim_heap();
            }
        }
        tenancy.give_way(memory, objects, is_routine);
        self.admission.clearances.keep(memory, objects, tenancy, is_routine);
        self.serve_waiters();
        self.flush();
    }

    pub(crate) fn punched(&mut self, now: Millis, punch: Punch) {
        self.memory.now = now;
        self.audit.has_failed |= punch.has_failed;
        if let Some(inspection) = self.tenancy.inspection.as_mut().filter(|_| !punch.has_failed) {
            punch.arena.iter().for_each(|pages| inspection.note_punched(pages));
        }
        self.memory.punched(punch);
        self.serve_waiters();
        self.flush();
    }

    /// Returns the disk's failure, if there was one.
    pub(crate) fn transferred(
        &mut self,
        now: Millis,
        transfer: Transfer,
        outcome: Result<Transferred, DiskFault>,
    ) -> Option<DiskFault> {
        let Self { memory, objects, clients, .. } = self;
        let (spills, mut fault) = (&mut objects.spills, outcome.as_ref().err().copied());
        let unreadable = |fault| Reply::Refused(Refusal::Unreadable(fault));
        memory.now = now;
        match transfer {
            Transfer::Write { slot, known, .. } => {
                spills.written(memory, slot, known, outcome.map(|done| done.checksum));
            }
            Transfer::Read { slot, .. } => {
                fault = spills.read_back(memory, slot, outcome.map(|done| done.checksum)).err();
                let is_for_it = |awaited: &Awaited| matches!(awaited, Awaited::Restore(id) if id.slot() == slot);
                fault.inspect(|fault| clients.reply_to_all(is_for_it, &unreadable(*fault)));
            }
            Transfer::Peek { serial, .. } => {
                spills.peeked();
                let reply = outcome.map_or_else(unreadable, |done| Reply::Bytes(done.bytes));
                clients.reply_to_all(
                    |awaited| matches!(awaited, Awaited::Peek(own) if *own == serial),
                    &reply,
                );
            }
            Transfer::Punch(holes) => spills.punched(now, holes, fault.is_some()),
        }
        spills.errors += u64::from(fault.is_some());
        self.tenancy.give_way(memory, objects, false);
        self.serve_waiters();
        self.flush();
        fault
    }

    fn advance_to(&mut self, now: Millis) {
        self.memory.now = now;
        self.heap.note(self.objects.record_count(&self.memory));
        self.objects.names.expire(self.memory.table, &mut self.objects.custody, now);
    }

    /// Ends each call: starts the punches that it has set aside, and tells the node of its use.
    fn flush(&mut self) {
        self.objects.spills.flush_punches(&mut self.memory.host);
        self.memory.flush_punches();
        self.tenancy.report_use(&self.memory, &self.objects);
    }

    /// The first step of ending. [`Self::wind_up`] follows once the disk has finished.
    pub(crate) fn stop_serving(&mut self) {
        self.clients.waiters.clear();
        self.objects.spills.stop(&self.memory);
    }

    /// Gives back all that members cannot reach without a keeper, and returns the size of the rest.
    pub(crate) fn wind_up(&mut self) -> u64 {
        let Self { memory, objects, .. } = self;
        ending::revoke_all(memory, objects);
        Trim::start(memory, objects);
        memory.space.fence_cold(memory.space.arena_bytes());
        self.flush();
        self.memory.space.committed_bytes() - self.memory.space.returning_bytes()
    }

    /// Whether the host has yet to report back on a punch or a transfer.
    pub(crate) fn awaits_host(&self) -> bool {
        self.memory.punches_running > 0 || self.objects.spills.is_transferring()
    }
}

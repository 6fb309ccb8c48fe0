//! What the members of one store do, in the table and in the model alike.

use std::collections::BTreeSet;

use proptest::sample::Index;
use rangemap::RangeMap;

use super::Tally;
use super::calls::{Open, Pending, Purpose, Question};
use super::model::{Model, Object, Pin, Stage, Ticket};
use super::plan::Step;
use crate::format::PAGED_FROM_BYTES;
use crate::keeper::core::runs::size;
use crate::keeper::core::sim::{Block, PAGE, Sim};
use crate::keeper::core::{ClientId, Millis};
use crate::protocol::{Payer, Pinner, Refusal, Reply, Request, Shortage};
use crate::sys::process::ProcessId;
use crate::table::{Hold, MemberId, ObjectId};
use crate::units::to_usize;

/// In the model, what stands for a process that is dead, or that is no member.
pub(super) const NOBODY: MemberId = MemberId::KEEPER;

pub(super) struct Run<'t> {
    pub sim: Sim<'t>,
    pub model: Model,
    pub tally: &'t Tally,
    pub open: Vec<Open>,
    /// The requests about an object whose sender has since let go of its view.
    pub unviewed: BTreeSet<ClientId>,
    pub pending: Vec<Pending>,
    pub last_shortage: Option<Shortage>,
    /// Who was granted each page when it was cold.
    pub payers: RangeMap<u64, Payer>,
    /// The producers' pools.
    notes: Vec<(MemberId, Block)>,
    /// Also the pid of the current job's first process.
    job: u32,
}

fn pick<T>(index: Index, items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    (!items.is_empty()).then(|| items.swap_remove(index.index(items.len())))
}

impl<'t> Run<'t> {
    pub(super) fn new(sim: Sim<'t>, tally: &'t Tally) -> Self {
        Self {
            sim,
            tally,
            model: Model::default(),
            open: Vec::new(),
            unviewed: BTreeSet::new(),
            pending: Vec::new(),
            last_shortage: None,
            payers: RangeMap::new(),
            notes: Vec::new(),
            job: 0,
        }
    }

    pub(super) fn any_member(&mut self, index: Index) -> MemberId {
        let member = pick(index, self.sim.keeper.memory.host.present.iter().copied());
        member.unwrap_or_else(|| self.sim.join())
    }

    /// `None` if there is nothing to do the step to.
    pub(super) fn apply(&mut self, step: Step, member: MemberId, a: Index, b: Index) -> Option<()> {
        let name = format!("name {}", b.index(4));
        match step {
            Step::Ask { bytes, count, wait_ms } => {
                self.ask(member, bytes, count, wait_ms, Purpose::Later);
            }
            Step::Accept => self.accept(pick(a, 0..self.pending.len())?),
            Step::Seal => self.seal_part(self.own_draft(a)?, b),
            Step::Take(hold) => _ = self.take(member, self.any_sealed(a)?, hold),
            Step::Release => {
                let (id, member, hold) = pick(a, self.releasable())?;
                self.release(id, member, hold);
            }
            Step::ReleaseAll => {
                let own = self.releasable().into_iter().filter(|(_, holder, _)| *holder == member);
                own.for_each(|(id, member, hold)| self.release(id, member, hold));
            }
            Step::Recycle => _ = self.recycle(pick(a, 0..self.notes.len())?),
            Step::Retire => {
                let id = self.any_sealed(a)?;
                self.sim.slot(id).retire(member, id.generation());
            }
            Step::Nest => {
                let (parent, child) = (self.own_draft(a)?, self.held(b, Stage::Sealed)?);
                let reply = self.sim.call(Request::Nest { parent, children: vec![child] });
                assert_eq!(reply, Reply::Done(true));
                self.model.object(parent).children.push(child);
            }
            Step::OpenScope => {
                let scope = self.sim.open_scope(member)?;
                self.model.add(member, &scope, Stage::Scope);
            }
            Step::Issue => self.issue(self.held(a, Stage::Sealed)?, self.held(b, Stage::Scope)?),
            Step::Redeem => self.redeem(member, pick(a, 0..self.model.tickets.len())?),
            Step::Name { ttl_ms } => self.name(name, self.any_sealed(a)?, ttl_ms),
            Step::Delete => {
                let existed = self.model.names.remove(&name).is_some();
                assert_eq!(self.sim.call(Request::Delete { name }), Reply::Done(existed));
            }
            Step::AddChunk { bytes } => self.add_chunk(member, bytes, a, b)?,
            Step::ViewChunk => assert!(self.take(member, pick(a, self.cached())?.id, Hold::View)),
            Step::GiveBackChunk => self.give_back(member, &pick(a, self.cached())?),
            Step::ClearCaches => self.clear_caches(),
            Step::JoinJob => self.join_job(member),
            Step::EndJob => self.end_job(),
            Step::Pin => self.pin(member, self.held(a, Stage::Sealed)?, b.index(2) == 0),
            Step::Unpin => self.unpin(pick(a, 0..self.model.pins.len())?),
            Step::Restore => {
                let object = self.view_spilled(member, a)?;
                self.restore(member, object, None);
            }
            Step::Peek => {
                let object = self.view_spilled(member, a)?;
                let at = b.index(to_usize(self.model.object(object).len)) as u64;
                self.start(member, Request::ReadSpilled { object, at }, Question::Peek(object));
            }
            Step::StopViewing => self.stop_viewing(b),
            Step::Join => _ = self.sim.join(),
            Step::Fork => self.fork(member),
            Step::Die => self.kill(member),
            Step::HangUp => self.hang_up(pick(a, 0..self.open.len())?),
            Step::Trim => self.start(member, Request::Trim, Question::Trim),
            Step::Stats => self.check_stats(),
            Step::FinishPunch => _ = self.sim.finish_punch(),
            Step::FinishTransfer => {
                self.sim.finish_transfer(pick(a, 0..self.sim.keeper.memory.host.transfers.len())?);
            }
            other => unreachable!("{other:?} is the node's to take"),
        }
        Some(())
    }

    fn find(&self, index: Index, wanted: impl Fn(&Object) -> bool) -> Option<ObjectId> {
        pick(index, self.model.objects.iter().filter(|(_, o)| wanted(o)).map(|(id, _)| *id))
    }

    fn any_sealed(&self, index: Index) -> Option<ObjectId> {
        self.find(index, |object| object.stage == Stage::Sealed)
    }

    pub(super) fn held(&self, index: Index, stage: Stage) -> Option<ObjectId> {
        self.find(index, |object| object.stage == stage && !object.holds.is_empty())
    }

    fn own_draft(&self, index: Index) -> Option<ObjectId> {
        self.find(index, |o| o.stage == Stage::Draft && o.holds.contains(&(o.producer, Hold::View)))
    }

    fn releasable(&self) -> Vec<(ObjectId, MemberId, Hold)> {
        let accepted = self.model.objects.iter().filter(|(_, o)| o.stage != Stage::Claimed);
        let holds = accepted.flat_map(|(id, o)| o.holds.iter().map(|(m, hold)| (*id, *m, *hold)));
        holds.filter(|(_, holder, _)| *holder != NOBODY).collect()
    }

    fn seal_part(&mut self, id: ObjectId, len: Index) {
        let bytes = size(&self.model.object(id).block);
        self.seal(id, bytes - len.index(to_usize(bytes) / 2) as u64);
    }

    /// The producer keeps its view, as it does while an array still refers to the draft.
    pub(super) fn seal(&mut self, id: ObjectId, len: u64) {
        let (object, slot) = (self.model.object(id), self.sim.slot(id));
        object.len = len;
        object.stage = Stage::Sealed;
        object.holds.push((object.producer, Hold::Ref));
        slot.set_len(object.len);
        slot.seal(object.producer);
    }

    pub(super) fn take(&mut self, member: MemberId, id: ObjectId, hold: Hold) -> bool {
        if self.model.object(id).holds.contains(&(member, hold)) {
            return true;
        }
        let is_taken = self.sim.slot(id).take(member, hold, id.generation());
        assert!(is_taken || !self.model.alive().contains(&id));
        self.model.object(id).holds.extend(is_taken.then_some((member, hold)));
        is_taken
    }

    fn view_spilled(&mut self, member: MemberId, index: Index) -> Option<ObjectId> {
        let alive = self.model.alive().into_iter();
        let id = pick(index, alive.filter(|id| self.sim.slot(*id).state().is_spilled()))?;
        assert!(self.take(member, id, Hold::View));
        Some(id)
    }

    pub(super) fn release(&mut self, id: ObjectId, member: MemberId, hold: Hold) {
        if hold == Hold::View {
            self.note_unviewed(member, id);
        }
        self.sim.slot(id).release(member, hold);
        let object = self.model.object(id);
        object.holds.retain(|held| *held != (member, hold));
        if object.producer == member && matches!(object.stage, Stage::Draft | Stage::Sealed) {
            self.notes.push((member, Block { id, range: object.block.clone() }));
        }
    }

    fn stop_viewing(&mut self, len: Index) {
        while let Some(id) = self.own_draft(len) {
            self.seal_part(id, len);
        }
        for (id, member, hold) in self.releasable() {
            if hold == Hold::View && self.model.object(id).stage == Stage::Sealed {
                assert!(self.take(member, id, Hold::Ref));
                self.release(id, member, hold);
            }
        }
    }

    fn recycle(&mut self, position: usize) -> Option<ObjectId> {
        let (member, block) = self.notes.swap_remove(position);
        let draft = self.sim.claim(member, &block)?;
        self.sim.slot(draft.id).set_len(0);
        self.model.add(member, &draft, Stage::Draft);
        Some(draft.id)
    }

    /// A draft in a block that the member's pool would choose for `bytes`.
    pub(super) fn recycle_fitting(&mut self, member: MemberId, bytes: u64) -> Option<ObjectId> {
        let most_bytes = if bytes > PAGED_FROM_BYTES { 2 * bytes } else { bytes };
        let fits = |(producer, block): &(MemberId, Block)| {
            let is_paged = (block.range.start | block.range.end).is_multiple_of(PAGE);
            *producer == member && is_paged && (bytes..=most_bytes).contains(&size(&block.range))
        };
        self.recycle(self.notes.iter().rposition(fits)?)
    }

    pub(super) fn job_root(&mut self) -> ProcessId {
        self.sim.kernel().running.insert(self.job);
        ProcessId { pid: self.job, start_ticks: 0, realm: 0 }
    }

    /// The keeper holds a job's scope for its first process.
    fn join_job(&mut self, member: MemberId) {
        let root = self.job_root();
        let request = Request::JobScope { job: u128::from(self.job).to_le_bytes(), root };
        let id = match self.sim.call_or_hang_up(request) {
            Some(Reply::Object(Some(id))) => id,
            Some(Reply::Refused(Refusal::Full(_))) | None => return,
            other => panic!("{other:?}"),
        };
        if !self.model.objects.contains_key(&id) {
            self.model.add(NOBODY, &Block { id, range: 0..0 }, Stage::Scope);
        }
        assert!(self.take(member, id, Hold::Ref));
    }

    fn end_job(&mut self) {
        self.sim.kernel().running.clear();
        self.job += 1;
        self.model.drop_holds_of(NOBODY);
    }

    fn pin(&mut self, member: MemberId, object: ObjectId, is_writable: bool) {
        assert!(self.take(member, object, Hold::View));
        let (slot, pinner) = (object.slot(), Pinner { member: member.index(), is_writable });
        match self.sim.call(Request::Pin { object, pinner }) {
            Reply::Pinned(Some(block)) => {
                self.model.pins.retain(|pin| (pin.slot, pin.pinner) != (slot, pinner));
                self.model.pins.push(Pin { slot, pinner, block });
                self.tally.add("pins", 1);
            }
            reply => assert_eq!(reply, Reply::Pinned(None)),
        }
    }

    fn unpin(&mut self, position: usize) {
        let Pin { slot, pinner, .. } = self.model.pins.swap_remove(position);
        assert_eq!(self.sim.call(Request::Unpin { slot, pinner }), Reply::Done(true));
    }

    pub(super) fn unpin_all(&mut self) {
        (0..self.model.pins.len()).for_each(|_| self.unpin(0));
    }

    fn issue(&mut self, object: ObjectId, scope: ObjectId) {
        let in_slot = self.sim.slot(object).issue_ticket(scope);
        let serial = in_slot.unwrap_or_else(|| {
            match self.sim.call(Request::IssueTicket { object, scope }) {
                Reply::Serial(serial) => serial,
                other => panic!("{other:?}"),
            }
        });
        self.model.tickets.push(Ticket { object, scope, serial, is_in_slot: in_slot.is_some() });
    }

    fn redeem(&mut self, member: MemberId, position: usize) {
        let Ticket { object, scope, serial, is_in_slot } = self.model.tickets[position];
        assert!(self.take(member, object, Hold::Ref));
        for is_first in [true, false] {
            let redeemed = match is_in_slot {
                true => Reply::Done(self.sim.slot(object).redeem_ticket(serial)),
                false => self.sim.call(Request::RedeemTicket { scope, serial }),
            };
            assert_eq!(redeemed, Reply::Done(is_first));
        }
        self.model.tickets.remove(position);
    }

    fn name(&mut self, name: String, object: ObjectId, ttl_ms: Option<u64>) {
        let expires_at = ttl_ms.map_or(Millis::MAX, |ttl_ms| self.sim.now + ttl_ms);
        match self.sim.call(Request::SetName { name: name.clone(), object, ttl_ms }) {
            Reply::Done(true) => _ = self.model.names.insert(name.clone(), (object, expires_at)),
            Reply::Refused(Refusal::ObjectGone) => assert!(!self.model.alive().contains(&object)),
            other => panic!("{other:?}"),
        }
        self.check();
        let expected = self.model.names.get(&name).map(|(id, _)| *id);
        assert_eq!(self.sim.call(Request::Lookup { name, wait_ms: 0 }), Reply::Object(expected));
    }

    fn fork(&mut self, parent: MemberId) {
        let child = self.sim.join();
        for (id, _, hold) in self.releasable().into_iter().filter(|held| held.1 == parent) {
            self.sim.slot(id).share(child, hold);
            self.model.object(id).holds.push((child, hold));
        }
    }

    /// A child may have inherited its connections, so they stay open.
    pub(super) fn kill(&mut self, member: MemberId) {
        self.tally.add("deaths", 1);
        self.sim.kill(member);
        self.open.iter_mut().filter(|open| open.member == member).for_each(|o| o.member = NOBODY);
        self.pending.retain(|pending| pending.member != member);
        self.notes.retain(|(producer, _)| *producer != member);
        self.model.note_death(&self.sim, member);
        let made = self.model.objects.values_mut().filter(|object| object.producer == member);
        made.for_each(|object| object.producer = NOBODY);
    }

    /// Ends every process, deletes every name and clears every cache.
    pub(super) fn abandon(&mut self) {
        self.sim
            .keeper
            .memory
            .host
            .present
            .clone()
            .into_iter()
            .for_each(|member| self.kill(member));
        self.end_job();
        self.clear_caches();
        for name in std::mem::take(&mut self.model.names).into_keys() {
            assert_eq!(self.sim.call(Request::Delete { name }), Reply::Done(true));
        }
    }
}

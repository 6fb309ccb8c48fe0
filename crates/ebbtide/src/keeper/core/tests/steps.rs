//! Members that keep the rules, but are slow or die at any point, against the model.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use rangemap::RangeMap;

use super::model::{Model, Stage, Ticket};
use super::sim::{Block, PAGE, Sim, blank_table};
use crate::keeper::Config;
use crate::keeper::core::runs::size;
use crate::keeper::core::{Budget, Millis, Quota};
use crate::protocol::{DiskFault, Grant, Payer, Refusal, Reply, Request};
use crate::table::{Hold, MemberId, ObjectId};
use crate::units::{KIB, MIB};
use crate::{Retain, Size};

#[derive(Clone, Copy, Debug)]
enum Step {
    Ask {
        bytes: u64,
        count: u16,
    },
    /// Claims a grant, or backs one that is claimed.
    Accept,
    Put {
        bytes: u64,
        count: u16,
    },
    Seal,
    Take(Hold),
    Release,
    ReleaseAll,
    Recycle,
    Retire,
    Nest,
    OpenScope,
    Issue,
    Redeem,
    Name {
        ttl_ms: Option<u64>,
    },
    Delete,
    Join,
    Fork,
    Die,
    Trim,
    Stats,
    FinishPunch,
    FinishTransfer,
    /// Has the disk fail, or work again.
    Disk(bool),
    Restore,
    /// Seals every draft, and leaves a ref in place of each view.
    StopViewing,
    Wait(Millis),
    Rest,
}

fn step() -> impl Strategy<Value = Step> {
    use Step::*;
    let bytes = || {
        prop_oneof![(1..100u64).prop_map(|n| n * 64), (1..20u64).prop_map(|n| n * PAGE), {
            (1..600u64).prop_map(|n| n * PAGE)
        }]
    };
    let count = || prop_oneof![4 => Just(1), 2 => 2..6u16, 1 => 60..=256u16];
    prop_oneof![
        3 => (bytes(), count()).prop_map(|(bytes, count)| Ask { bytes, count }),
        4 => (bytes(), count()).prop_map(|(bytes, count)| Put { bytes, count }),
        16 => select(vec![Accept, Seal, Seal, Release, Recycle]),
        8 => select(vec![Take(Hold::Ref), Take(Hold::View), Nest, Issue, Issue, Redeem]),
        8 => select(vec![ReleaseAll, Retire, OpenScope, Delete, Join, Fork, Die, Stats, FinishPunch]),
        8 => select(vec![StopViewing, StopViewing, FinishTransfer, Restore, Restore]),
        1 => prop::bool::weighted(0.3).prop_map(Disk),
        1 => select(vec![Trim, Rest]),
        1 => prop::option::of(0..3_000u64).prop_map(|ttl_ms| Name { ttl_ms }),
        4 => prop_oneof![0..200u64, 0..3_000u64].prop_map(Wait),
    ]
}

struct Pending {
    member: MemberId,
    bytes: u64,
    grant: Grant,
    claimed: Vec<Block>,
}

struct Run<'t> {
    sim: Sim<'t>,
    model: Model,
    pending: Vec<Pending>,
    /// The producers' pools.
    notes: Vec<(MemberId, Block)>,
    /// Who was granted each page when it was cold.
    payers: RangeMap<u64, Payer>,
}

fn pick<T>(index: Index, items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    (!items.is_empty()).then(|| items.swap_remove(index.index(items.len())))
}

impl Run<'_> {
    /// `None` if there is nothing to do the step to.
    fn apply(&mut self, step: Step, [who, a, b]: [Index; 3]) -> Option<()> {
        let member = pick(who, self.sim.keeper.host.present.iter().copied());
        let member = member.unwrap_or_else(|| self.sim.join());
        let name = format!("name {}", b.index(4));
        match step {
            Step::Ask { bytes, count } => self.ask(member, bytes, count)?,
            Step::Accept => self.accept(pick(a, 0..self.pending.len())?),
            Step::Put { bytes, count } => {
                self.ask(member, bytes, count)?;
                (0..2).for_each(|_| self.accept(self.pending.len() - 1));
            }
            Step::Seal => self.seal(self.own_draft(a)?, b),
            Step::Take(hold) => _ = self.take(member, self.any_sealed(a)?, hold),
            Step::Release => {
                let (id, member, hold) = pick(a, self.releasable())?;
                self.release(id, member, hold);
            }
            Step::ReleaseAll => {
                let own = self.releasable().into_iter().filter(|(_, holder, _)| *holder == member);
                own.for_each(|(id, member, hold)| self.release(id, member, hold));
            }
            Step::Recycle => self.recycle(pick(a, 0..self.notes.len())?),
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
            Step::OpenScope => self.model.add(member, &self.sim.open_scope(member)?, Stage::Scope),
            Step::Issue => self.issue(self.held(a, Stage::Sealed)?, self.held(b, Stage::Scope)?),
            Step::Redeem => self.redeem(member, pick(a, 0..self.model.tickets.len())?),
            Step::Name { ttl_ms } => self.name(name, self.any_sealed(a)?, ttl_ms),
            Step::Delete => {
                let existed = self.model.names.remove(&name).is_some();
                assert_eq!(self.sim.call(Request::Delete { name }), Reply::Done(existed));
            }
            Step::Join => _ = self.sim.join(),
            Step::Fork => self.fork(member),
            Step::Die => self.kill(member),
            Step::Trim => assert_eq!(self.sim.call(Request::Trim), Reply::Done(true)),
            Step::Stats => self.model.check_stats(&mut self.sim),
            Step::FinishPunch => _ = self.sim.finish_punch(),
            Step::FinishTransfer => {
                self.sim.finish_transfer(pick(a, 0..self.sim.keeper.host.transfers.len())?);
            }
            Step::Disk(fails) => {
                self.sim.kernel().disk_fault = fails.then_some(DiskFault::Errno(5))
            }
            Step::Restore => {
                let alive = self.model.alive().into_iter();
                let id = pick(a, alive.filter(|id| self.sim.slot(*id).state().is_spilled()))?;
                assert!(self.take(member, id, Hold::View));
                self.sim.start_restore(member, id)?;
                // The draft's pages are not the model's, and may have been cold.
                self.payers.clear();
            }
            Step::StopViewing => self.stop_viewing(b),
            Step::Wait(duration_ms) => self.sim.advance(duration_ms),
            Step::Rest => self.rest(2_000),
        }
        Some(())
    }

    fn find(
        &self,
        index: Index,
        wanted: impl Fn(&super::model::Object) -> bool,
    ) -> Option<ObjectId> {
        pick(index, self.model.objects.iter().filter(|(_, o)| wanted(o)).map(|(id, _)| *id))
    }

    fn any_sealed(&self, index: Index) -> Option<ObjectId> {
        self.find(index, |object| object.stage == Stage::Sealed)
    }

    fn held(&self, index: Index, stage: Stage) -> Option<ObjectId> {
        self.find(index, |object| object.stage == stage && !object.holds.is_empty())
    }

    fn own_draft(&self, index: Index) -> Option<ObjectId> {
        self.find(index, |o| o.stage == Stage::Draft && o.holds.contains(&(o.producer, Hold::View)))
    }

    fn releasable(&self) -> Vec<(ObjectId, MemberId, Hold)> {
        let accepted = self.model.objects.iter().filter(|(_, o)| o.stage != Stage::Claimed);
        accepted.flat_map(|(id, o)| o.holds.iter().map(|(m, hold)| (*id, *m, *hold))).collect()
    }

    fn ask(&mut self, member: MemberId, bytes: u64, count: u16) -> Option<()> {
        let grant = self.sim.ask(member, bytes, count).ok()?;
        assert!((1..=count.into()).contains(&grant.blocks.len()));
        let (payer, all) = (
            self.sim.payer(member),
            grant.offset..grant.offset + bytes * grant.blocks.len() as u64,
        );
        self.payers.extend(grant.cold.iter().map(|pages| (pages.clone(), payer)));
        assert!(self.payers.overlapping(&all).all(|(_, paying)| *paying == payer));
        grant.blocks.iter().for_each(|id| self.model.note_id(*id));
        self.pending.push(Pending { member, bytes, grant, claimed: Vec::new() });
        self.model.check(&mut self.sim);
        Some(())
    }

    fn accept(&mut self, position: usize) {
        let Pending { member, bytes, grant, mut claimed } = self.pending.remove(position);
        if claimed.is_empty() {
            claimed = self.sim.claim_all(member, &grant, bytes);
            claimed.iter().for_each(|block| self.model.add(member, block, Stage::Claimed));
            if claimed.len() == grant.blocks.len() {
                self.pending.push(Pending { member, bytes, grant, claimed });
            } else {
                claimed.iter().for_each(|block| self.release(block.id, member, Hold::View));
            }
            return;
        }
        self.sim.back(&grant);
        claimed.iter().for_each(|block| self.model.object(block.id).stage = Stage::Draft);
        self.model.check(&mut self.sim);
        claimed[1..].iter().for_each(|block| self.release(block.id, member, Hold::View));
    }

    /// The producer keeps its view, as it does while an array still refers to the draft.
    fn seal(&mut self, id: ObjectId, len: Index) {
        let (object, slot) = (self.model.object(id), self.sim.slot(id));
        object.len = size(&object.block) - len.index(size(&object.block) as usize / 2) as u64;
        object.stage = Stage::Sealed;
        object.holds.push((object.producer, Hold::Ref));
        slot.set_len(object.len);
        slot.seal(object.producer);
    }

    fn take(&mut self, member: MemberId, id: ObjectId, hold: Hold) -> bool {
        if self.model.object(id).holds.contains(&(member, hold)) {
            return true;
        }
        let is_taken = self.sim.slot(id).take(member, hold, id.generation());
        assert!(is_taken || !self.model.alive().contains(&id));
        self.model.object(id).holds.extend(is_taken.then_some((member, hold)));
        is_taken
    }

    fn release(&mut self, id: ObjectId, member: MemberId, hold: Hold) {
        self.sim.slot(id).release(member, hold);
        let object = self.model.object(id);
        object.holds.retain(|held| *held != (member, hold));
        if object.producer == member && matches!(object.stage, Stage::Draft | Stage::Sealed) {
            self.notes.push((member, Block { id, range: object.block.clone() }));
        }
    }

    fn stop_viewing(&mut self, len: Index) {
        while let Some(id) = self.own_draft(len) {
            self.seal(id, len);
        }
        for (id, member, hold) in self.releasable() {
            if hold == Hold::View && self.model.object(id).stage == Stage::Sealed {
                assert!(self.take(member, id, Hold::Ref));
                self.release(id, member, hold);
            }
        }
    }

    fn recycle(&mut self, position: usize) {
        let (member, block) = self.notes.swap_remove(position);
        if let Some(draft) = self.sim.claim(member, &block) {
            self.sim.slot(draft.id).set_len(0);
            self.model.add(member, &draft, Stage::Draft);
        }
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
        self.model.check(&mut self.sim);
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

    fn kill(&mut self, member: MemberId) {
        self.sim.kill(member);
        self.pending.retain(|pending| pending.member != member);
        self.notes.retain(|(producer, _)| *producer != member);
        for object in self.model.objects.values_mut() {
            object.holds.retain(|(holder, _)| *holder != member);
            if object.producer == member {
                object.producer = MemberId::KEEPER;
            }
        }
    }

    fn rest(&mut self, duration_ms: Millis) {
        while !self.pending.is_empty() {
            self.accept(0);
        }
        self.sim.advance(duration_ms);
        self.model.check(&mut self.sim);
        self.model.check_stats(&mut self.sim);
        while self.sim.finish_punch() || self.sim.finish_transfer(0) {}
        self.model.check(&mut self.sim);
        self.model.check_balance(&mut self.sim);
    }

    fn finish(&mut self) {
        // Long enough for every name to expire, and then for the longest retention.
        self.rest(3_000 + 60_000);
        self.model.check_only_live_pages_stay(&self.sim);
        self.sim.keeper.host.present.clone().into_iter().for_each(|member| self.kill(member));
        for name in std::mem::take(&mut self.model.names).into_keys() {
            assert_eq!(self.sim.call(Request::Delete { name }), Reply::Done(true));
        }
        self.rest(61_000);
        self.model.check_only_live_pages_stay(&self.sim);
        assert_eq!(self.sim.backed_bytes(), 0);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_keeper_agrees_with_the_model(
        limit_bytes in prop::option::of(MIB..6 * MIB),
        capacity_bytes in prop_oneof![512 * KIB..8 * MIB, Just(1024 * MIB)],
        retain in select(vec![Retain::Adaptive, Retain::Adaptive, Retain::For(Default::default())]),
        huge_pages: bool,
        cgroups in 1..3u16,
        is_tenant: bool,
        spill_limit_bytes in prop::option::weighted(0.6, MIB..16 * MIB),
        members in select(vec![1, 3, 18]),
        steps in prop::collection::vec((step(), any::<[Index; 3]>()), 0..200),
    ) {
        let config = Config::default().retain(retain);
        let words = blank_table();
        let mut sim = Sim::on(&words, limit_bytes.map(Size).into_iter().fold(config, Config::limit));
        (sim.huge_pages, sim.cgroups) = (huge_pages, cgroups);
        if let Some(limit_bytes) = limit_bytes.filter(|_| is_tenant) {
            sim.keeper.become_tenant("tenant", Budget::default().open(|| ()));
            sim.keeper.set_terms(Quota { reserve_bytes: limit_bytes, limit_bytes }, retain);
        }
        sim.kernel().capacity_bytes = capacity_bytes;
        if spill_limit_bytes.is_some() {
            sim.keeper.enable_spilling(u64::MAX / 2);
            sim.keeper.set_spill_limit(spill_limit_bytes);
        }
        (0..members).for_each(|_| _ = sim.join());
        let mut run = Run { sim, model: Model::default(), pending: Vec::new(), notes: Vec::new(), payers: RangeMap::new() };
        for (step, choices) in steps {
            run.apply(step, choices);
            run.model.check(&mut run.sim);
        }
        run.finish();
    }
}

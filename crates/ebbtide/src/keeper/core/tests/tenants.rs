//! Keepers that share a budget.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::sim::{Block, PAGE, Sim};
use crate::Retain;
use crate::keeper::Config;
use crate::keeper::core::{Budget, ClientId, Host, Millis};
use crate::protocol::{Allocation, Grant, Limit, Quota, Refusal, Reply, Request, Shortage};
use crate::table::MemberId;
use crate::units::{GIB, MIB};

struct Tenant {
    sim: Sim<'static>,
    member: MemberId,
    bell: Arc<AtomicBool>,
    held: Vec<Block>,
    /// The request that is waiting, and its size.
    pending: Option<(ClientId, u64)>,
}

struct Node {
    budget: Budget,
    tenants: Vec<Tenant>,
}

fn quota(reserve_mib: u64, limit_mib: u64) -> Quota {
    Quota { reserve_bytes: reserve_mib * MIB, limit_bytes: limit_mib * MIB }
}

impl Node {
    fn new(pool_mib: u64, quotas: &[Quota]) -> Self {
        let budget = Budget::default();
        budget.set_pool(pool_mib * MIB);
        let tenant = |quota: &Quota| {
            let (mut sim, bell) = (Sim::new(Config::default()), Arc::new(AtomicBool::new(false)));
            let rung = bell.clone();
            sim.keeper.become_tenant("tenant", budget.open(move || rung.store(true, SeqCst)));
            sim.keeper.set_terms(*quota, Retain::Forever);
            Tenant { member: sim.join(), sim, bell, held: Vec::new(), pending: None }
        };
        Self { tenants: quotas.iter().map(tenant).collect(), budget }
    }

    fn advance(&mut self, duration_ms: Millis) {
        for _ in 0..duration_ms {
            for Tenant { sim, bell, .. } in &mut self.tenants {
                while sim.finish_punch() || sim.finish_transfer(0) {}
                if bell.swap(false, SeqCst) {
                    sim.keeper.tick(sim.now);
                }
                sim.advance(1);
            }
        }
    }

    /// Returns how long it took.
    fn put(&mut self, tenant: usize, bytes: u64) -> Result<Millis, Shortage> {
        self.tenants[tenant].request(bytes, 0);
        for waited_ms in 0..2_000 {
            if let Some(outcome) = self.tenants[tenant].collect() {
                return outcome.map(|()| waited_ms);
            }
            self.advance(1);
        }
        panic!("the keeper never replied");
    }

    fn fill(&mut self, tenant: usize) -> Shortage {
        std::iter::repeat_with(|| self.put(tenant, MIB)).find_map(Result::err).unwrap()
    }

    fn held_mib(&self) -> Vec<usize> {
        self.tenants.iter().map(|tenant| tenant.held.len()).collect()
    }
}

impl Tenant {
    fn request(&mut self, bytes: u64, wait_ms: u16) {
        if self.pending.is_none() {
            let request = Allocation { wait_ms, ..self.sim.allocation(self.member, bytes, 1) };
            self.pending = Some((self.sim.send(Request::Allocate(request)), bytes));
        }
    }

    fn collect(&mut self) -> Option<Result<(), Shortage>> {
        let (client, bytes) = self.pending?;
        let reply = self.sim.reply_to(client)?;
        self.pending = None;
        match reply {
            Reply::Granted(grant) => self.accept(&grant, bytes),
            Reply::Short(shortage) => return Some(Err(shortage)),
            other => panic!("{other:?}"),
        }
        Some(Ok(()))
    }

    fn accept(&mut self, grant: &Grant, bytes: u64) {
        for block in self.sim.claim_all(self.member, grant, bytes) {
            self.sim.back(grant);
            self.sim.seal(self.member, &block, bytes);
            self.held.push(block);
        }
    }

    fn release(&mut self, count: usize) {
        for block in self.held.drain(..count.min(self.held.len())) {
            self.sim.release(self.member, &block);
        }
    }

    /// Replaces the oldest object in its own block, as a producer does without asking.
    fn recycle(&mut self) {
        let old = self.held[0].clone();
        self.release(1);
        if let Some(block) = self.sim.claim(self.member, &old) {
            self.sim.seal(self.member, &block, MIB);
            self.held.push(block);
        }
    }

    fn kernel_bytes(&self) -> u64 {
        self.sim.backed_bytes() + self.sim.keeper.memory.host.table_backed_bytes()
    }
}

#[test]
fn a_reserve_is_there_at_once_whatever_the_others_hold() {
    let mut node = Node::new(32, &[quota(8, 64), quota(16, 64)]);
    let shortage = node.fill(0);
    assert_eq!(
        shortage.limit,
        Limit::Pool { reserve_bytes: 8 * MIB, pool_bytes: 32 * MIB, others_bytes: 0 }
    );
    (0..15).for_each(|_| assert_eq!(node.put(1, MIB), Ok(0)));
    assert_eq!(node.held_mib(), [39, 15]);
}

#[test]
fn a_tenant_at_its_own_limit_costs_the_others_nothing() {
    let mut node = Node::new(32, &[quota(0, 8), quota(0, 32)]);
    node.put(1, 20 * MIB).unwrap();
    node.tenants[1].release(1);
    assert_eq!(node.fill(0).limit, Limit::Tenant { bytes: 8 * MIB });
    assert_eq!(node.tenants[1].sim.backed_bytes(), 20 * MIB);
}

#[test]
fn what_could_never_fit_beside_the_reserves_fails_at_once() {
    let mut node = Node::new(8, &[quota(8, 64), quota(48, 64)]);
    assert!(node.put(0, 17 * MIB).unwrap_err().hopeless);
    assert_eq!(node.put(0, 15 * MIB), Ok(0));
}

#[test]
fn warm_memory_is_given_up_even_for_one_that_will_not_wait() {
    let mut node = Node::new(32, &[quota(8, 64), quota(0, 64)]);
    node.fill(0);
    node.tenants[0].release(usize::MAX);
    assert!(node.put(1, 30 * MIB).unwrap() < 10);
    assert!((8 * MIB..10 * MIB).contains(&node.tenants[0].sim.backed_bytes()));
}

#[test]
fn those_who_wait_end_up_with_equal_parts_of_the_pool() {
    let mut node = Node::new(60, &[quota(0, 80), quota(0, 80), quota(10, 80)]);
    node.fill(0);
    for round in 0..2_000 {
        for tenant in &mut node.tenants {
            tenant.collect();
            if round % 10 == 0 && !tenant.held.is_empty() {
                tenant.recycle();
            }
            tenant.request(MIB, 100);
        }
        node.advance(1);
    }
    let held = node.held_mib();
    let borrowed = [held[0], held[1], held[2] - 10];
    assert!(borrowed.iter().all(|mib| (18..=21).contains(mib)), "{held:?}");
}

#[test]
fn small_requests_do_not_starve_a_large_one() {
    let mut node = Node::new(64, &[quota(0, 64), quota(0, 64)]);
    node.fill(0);
    for _ in 0..200 {
        node.tenants[1].collect();
        node.tenants[1].request(24 * MIB, 100);
        node.tenants[0].collect();
        node.tenants[0].release(1);
        node.tenants[0].request(MIB, 100);
        node.advance(5);
        if node.held_mib()[1] == 1 {
            return assert!(node.held_mib()[0] > 30);
        }
    }
    panic!("it was never served");
}

#[test]
fn a_tenant_beyond_its_part_spills_for_one_that_waits() {
    let mut node = Node::new(64, &[quota(0, 64), quota(0, 64)]);
    node.fill(0);
    node.tenants[0].sim.keeper.enable_spilling(GIB);
    for block in node.tenants[0].held.clone() {
        node.tenants[0].sim.table.mark_dirty(block.id.slot());
    }
    node.fill(1);
    assert!((31..=32).contains(&node.held_mib()[1]), "{:?}", node.held_mib());
    assert!(node.tenants[0].sim.stats().live_bytes >= 31 * MIB);
}

#[test]
fn lowered_terms_take_warm_memory_and_leave_live() {
    let mut node = Node::new(32, &[quota(0, 32)]);
    node.fill(0);
    node.tenants[0].release(15);
    node.tenants[0].sim.keeper.set_terms(quota(0, 8), Retain::Forever);
    node.advance(1_000);
    assert_eq!(node.tenants[0].sim.backed_bytes(), 16 * MIB);
    assert!(node.put(0, PAGE).is_err() && node.tenants[0].sim.keeper.trespass_bytes.is_none());
    node.tenants[0].release(12);
    node.budget.set_pool(5 * MIB);
    node.advance(1_000);
    assert!(node.tenants[0].kernel_bytes() <= 5 * MIB && node.put(0, PAGE).is_ok());
}

#[test]
fn a_page_that_was_not_granted_is_a_trespass() {
    for offset in [GIB, 2 * MIB] {
        let mut sim = Node::new(32, &[quota(0, 32)]).tenants.remove(0).sim;
        let member = sim.join();
        sim.burst(member, MIB, 8);
        sim.call(Request::Trim);
        sim.kernel().backed.insert(offset..offset + PAGE);
        sim.advance(1_000);
        assert!(sim.keeper.trespass_bytes.take() == Some(PAGE));
        sim.keeper.wind_up();
        while sim.finish_punch() {}
        assert_eq!(sim.backed_bytes(), 0);
    }
}

#[test]
fn pages_that_the_kernel_is_slow_to_let_go_of_are_no_trespass_until_far_over_the_limit() {
    let mut node = Node::new(32, &[quota(0, 32)]);
    node.put(0, 2 * MIB - PAGE).unwrap();
    node.put(0, PAGE).unwrap();
    node.tenants[0].release(1);
    let sim = &mut node.tenants[0].sim;
    sim.kernel().pinned.insert(0..2 * MIB);
    sim.call(Request::Trim);
    sim.advance(60_000);
    assert!(sim.keeper.trespass_bytes.is_none() && sim.backed_bytes() == 2 * MIB);
    sim.kernel().hidden_bytes = 64 * MIB;
    sim.advance(2_000);
    assert!(sim.keeper.trespass_bytes.is_some());
}

#[test]
fn names_are_bounded_by_the_tenants_limit() {
    let mut node = Node::new(8, &[quota(0, 8)]);
    node.put(0, PAGE).unwrap();
    let Tenant { sim, held, .. } = &mut node.tenants[0];
    let name = |number: u32| Request::SetName {
        name: format!("{number:768}"),
        object: held[0].id,
        ttl_ms: None,
    };
    (0..1024).for_each(|number| assert_eq!(sim.call(name(number)), Reply::Done(true)));
    assert!(matches!(sim.call(name(1024)), Reply::Refused(Refusal::Full(_))));
    assert_eq!(sim.call(name(0)), Reply::Done(true));
    sim.call(Request::Delete { name: format!("{:768}", 0) });
    assert_eq!(sim.call(name(1024)), Reply::Done(true));
}

#[test]
fn warm_pages_are_reused_only_by_the_cgroup_that_pays_for_them() {
    let mut sim = Sim::new(Config::default());
    sim.cgroups = 2;
    let [first, foreign, same] = [(); 3].map(|()| sim.join());
    sim.burst(first, MIB, 4);
    sim.advance(500);
    assert_eq!(sim.burst(foreign, MIB, 4), 4 * MIB);
    assert_eq!(sim.burst(same, MIB, 4), 0);
}

//! P4: what the dead held, and what the keeper holds for others, ends when it should.

use super::sim::{Block, HEADER_BYTES, Sim};
use crate::keeper::Config;
use crate::protocol::{Reply, Request};
use crate::sys::process::ProcessId;
use crate::table::{Hold, ObjectId};
use crate::units::MIB;

fn job_scope(sim: &mut Sim<'_>, pid: u32) -> ObjectId {
    let root = ProcessId { pid, start_ticks: 0, realm: 0 };
    match sim.call(Request::JobScope { job: [1; 16], root }) {
        Reply::Object(Some(scope)) => scope,
        other => panic!("{other:?}"),
    }
}

#[test]
fn what_the_dead_held_is_reused_without_waiting() {
    let mut sim = Sim::new(Config::default());
    let (dead, next) = (sim.join(), sim.join());
    sim.put(dead, 8 * MIB);
    sim.kill(dead);
    sim.advance(1_000);
    assert_eq!(sim.burst(next, 8 * MIB, 1), 0);
}

#[test]
fn a_death_among_hundreds_is_noticed_within_a_second() {
    let mut sim = Sim::new(Config::default());
    let members: Vec<_> = (0..500).map(|_| sim.join()).collect();
    for (round, &dead) in members.iter().rev().take(10).enumerate() {
        let block = sim.put(dead, MIB);
        sim.advance(round as u64 * 130);
        sim.kill(dead);
        sim.advance(1_000);
        assert!(!sim.slot(block.id).is_held());
    }
}

#[test]
fn a_chain_of_nested_objects_ends_with_its_head() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    let mut inner = sim.put(member, 64);
    for _ in 0..200 {
        let outer = sim.draft(member, 64);
        sim.call(Request::Nest { parent: outer.id, children: vec![inner.id] });
        sim.seal(member, &outer, 64);
        sim.release(member, &std::mem::replace(&mut inner, outer));
    }
    assert_eq!(sim.stats().objects, 201);
    sim.release(member, &inner);
    assert_eq!(sim.stats().objects, 0);
}

#[test]
fn a_job_keeps_what_is_in_transit_until_its_root_exits() {
    let mut sim = Sim::new(Config::default());
    sim.kernel().running.insert(7);
    let (scope, worker) = (job_scope(&mut sim, 7), sim.join());
    let block = sim.put(worker, MIB);
    sim.slot(block.id).issue_ticket(scope).unwrap();
    sim.call(Request::IssueTicket { object: block.id, scope });
    sim.kill(worker);
    sim.advance(100_000);
    assert_eq!((job_scope(&mut sim, 7), sim.stats().live_bytes), (scope, MIB));
    sim.kernel().running.clear();
    sim.advance(5_000);
    assert_eq!(sim.stats().backed_bytes, HEADER_BYTES);
}

#[test]
fn a_job_whose_root_cannot_be_watched_lasts_as_long_as_its_members() {
    let mut sim = Sim::new(Config::default());
    let (scope, member) = (job_scope(&mut sim, 7), sim.join());
    sim.advance(1_000);
    assert!(sim.slot(scope).take(member, Hold::Ref, scope.generation()));
    sim.advance(100_000);
    assert_eq!(job_scope(&mut sim, 7), scope);
    sim.kill(member);
    sim.advance(1_000);
    assert_ne!(job_scope(&mut sim, 7), scope);
}

#[test]
fn a_job_gets_its_scope_although_a_stale_take_is_in_the_way() {
    let mut sim = Sim::new(Config::default());
    let stopped = sim.join();
    // As if it had published a hold on the slot's last object, and not yet failed to confirm it.
    sim.slot(ObjectId(0)).share(stopped, Hold::Ref);
    let scope = job_scope(&mut sim, 7);
    assert!(sim.slot(scope).state().is_sealed(scope.generation()));
}

#[test]
fn ids_do_not_repeat_after_the_table_is_punched() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    let mut last = sim.put(member, 64);
    for _ in 0..100 {
        sim.release(member, &last);
        last = sim.claim(member, &last).unwrap();
        sim.seal(member, &last, 64);
    }
    sim.release(member, &last);
    sim.advance(5_000);
    assert_eq!(sim.slot(last.id).state().generation(), 0, "the page is punched");
    let Block { id, .. } = sim.put(member, 64);
    assert!(id.slot() == last.id.slot() && id.generation() > last.id.generation());
}

#[test]
fn a_lookup_waits_for_its_name() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    let object = sim.put(member, 64).id;
    let [found, missing] =
        ["a", "b"].map(|name| sim.send(Request::Lookup { name: name.into(), wait_ms: 500 }));
    sim.advance(499);
    sim.call(Request::SetName { name: "a".into(), object, ttl_ms: None });
    assert_eq!(sim.reply_to(found), Some(Reply::Object(Some(object))));
    assert_eq!(sim.reply_to(missing), None);
    sim.advance(1);
    assert_eq!(sim.reply_to(missing), Some(Reply::Object(None)));
}

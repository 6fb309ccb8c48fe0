//! A store that ends keeps what its members can reach without it, and nothing else.

use super::sim::{Block, HEADER_BYTES, Sim};
use crate::Size;
use crate::keeper::Config;
use crate::protocol::Request;
use crate::table::{Hold, MemberId};
use crate::units::{GIB, MIB};

fn end(sim: &mut Sim<'_>) {
    sim.keeper.stop_serving();
    while sim.finish_punch() || sim.finish_transfer(0) {}
    sim.keeper.wind_up();
    while sim.finish_punch() || sim.finish_transfer(0) {}
    assert!(!sim.keeper.awaits_host());
    sim.check_books();
}

/// An object, and after it the one that is nested in it.
fn container(sim: &mut Sim<'_>, member: MemberId) -> [Block; 2] {
    let (outer, inner) = (sim.draft(member, MIB), sim.put(member, MIB));
    sim.call(Request::Nest { parent: outer.id, children: vec![inner.id] });
    sim.seal(member, &outer, MIB);
    [outer, inner]
}

#[test]
fn views_drafts_and_messages_stay_with_what_is_inside_them() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    let scope = sim.open_scope(member).unwrap();
    let [sent, inside_sent] = container(&mut sim, member);
    let [held, inside_held] = container(&mut sim, member);
    let [viewed, sent_again, named, idle] = [(); 4].map(|()| sim.put(member, MIB));
    let draft = sim.draft(member, MIB);
    sim.slot(sent.id).issue_ticket(scope.id).unwrap();
    sim.call(Request::IssueTicket { object: sent_again.id, scope: scope.id });
    sim.call(Request::SetName { name: "name".into(), object: named.id, ttl_ms: None });
    assert!(sim.slot(viewed.id).take(member, Hold::View, viewed.id.generation()));
    sim.release(member, &idle);

    end(&mut sim);
    let kept = [sent, inside_sent, viewed, sent_again, draft];
    assert!(kept.iter().all(|block| sim.is_backed(&block.range)));
    assert_eq!(sim.backed_bytes(), kept.len() as u64 * MIB);
    for gone in [held, inside_held, named, idle] {
        assert!(!sim.slot(gone.id).take(member, Hold::View, gone.id.generation()));
        assert_eq!(sim.claim(member, &gone), None);
    }
}

#[test]
fn the_table_goes_back_too() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    for number in 0..300 {
        let block = sim.put(member, 64);
        sim.call(Request::SetName { name: number.to_string(), object: block.id, ttl_ms: None });
        sim.release(member, &block);
    }
    end(&mut sim);
    assert_eq!((sim.backed_bytes(), sim.kernel().table_bytes()), (0, HEADER_BYTES));
}

#[test]
fn a_message_on_its_way_to_disk_stays_in_memory() {
    let mut sim = Sim::new(Config::default().limit(Size(4 * MIB + MIB / 2)));
    sim.keeper.enable_spilling(GIB);
    let member = sim.join();
    let scope = sim.open_scope(member).unwrap();
    let sent = [(); 4].map(|()| sim.put(member, MIB));
    sent.iter().for_each(|block| _ = sim.slot(block.id).issue_ticket(scope.id).unwrap());
    let is_spilled =
        |sim: &Sim<'_>| sent.iter().any(|block| sim.slot(block.id).state().is_spilled());
    sim.send(Request::Allocate(sim.allocation(member, MIB, 1)));
    assert!(is_spilled(&sim));

    end(&mut sim);
    assert!(!is_spilled(&sim) && sent.iter().all(|block| sim.is_backed(&block.range)));
}

//! A pinned block keeps its pages, and still goes back.

use super::sim::{Block, Sim};
use crate::Size;
use crate::keeper::Config;
use crate::protocol::{Pinner, Reply, Request};
use crate::table::{Hold, MemberId};
use crate::units::{GIB, MIB};

fn pinner(member: MemberId) -> Pinner {
    Pinner { member: member.index(), is_writable: true }
}

fn pin(sim: &mut Sim<'_>, member: MemberId, block: &Block) {
    let reply = sim.call(Request::Pin { object: block.id, pinner: pinner(member) });
    assert_eq!(reply, Reply::Pinned(Some(block.range.clone())));
}

fn unpin(sim: &mut Sim<'_>, member: MemberId, block: &Block) {
    let reply = sim.call(Request::Unpin { slot: block.id.slot(), pinner: pinner(member) });
    assert_eq!(reply, Reply::Done(true));
}

fn is_recalled(sim: &Sim<'_>, block: &Block) -> bool {
    sim.slot(block.id).state().is_adopted()
}

/// A producer, a consumer, and a block that only the consumer's pin keeps.
fn idle_pinned_block(config: Config) -> (Sim<'static>, MemberId, MemberId, Block) {
    let mut sim = Sim::new(config);
    let (producer, consumer) = (sim.join(), sim.join());
    let block = sim.put(producer, 4 * MIB);
    pin(&mut sim, consumer, &block);
    sim.release(producer, &block);
    (sim, producer, consumer, block)
}

#[test]
fn a_pinned_block_stays_with_its_producer_until_it_is_unpinned() {
    let (mut sim, producer, consumer, block) = idle_pinned_block(Config::default());
    sim.advance(120_000);
    assert!(sim.is_backed(&block.range));
    assert_eq!(sim.stats().pinned_bytes, 4 * MIB);
    let again = sim.claim(producer, &block).unwrap();
    sim.seal(producer, &again, MIB);
    sim.release(producer, &again);
    sim.advance(2_000);
    unpin(&mut sim, consumer, &block);
    sim.advance(1_000);
    assert_eq!((sim.stats().pinned_bytes, sim.kernel().backed.iter().count()), (0, 0));
}

#[test]
fn its_slack_is_cut_only_after_the_last_pin() {
    let mut sim = Sim::new(Config::default());
    let (first, second) = (sim.join(), sim.join());
    let block = sim.draft(first, 4 * MIB);
    sim.seal(first, &block, 2 * MIB);
    pin(&mut sim, first, &block);
    pin(&mut sim, second, &block);
    unpin(&mut sim, first, &block);
    sim.advance(10_000);
    assert!(sim.is_backed(&block.range));
    unpin(&mut sim, second, &block);
    sim.advance(5_000);
    assert!(!sim.is_backed(&block.range));
}

#[test]
fn a_trim_recalls_it_and_waits_a_little() {
    let (mut sim, _, consumer, block) = idle_pinned_block(Config::default());
    let trim = sim.send(Request::Trim);
    sim.advance(100);
    assert!(is_recalled(&sim, &block) && sim.reply_to(trim).is_none());
    unpin(&mut sim, consumer, &block);
    assert_eq!(sim.await_reply(trim), Reply::Done(true));
    assert!(!sim.is_backed(&block.range));
}

#[test]
fn a_stopped_member_keeps_it_and_a_dead_one_does_not() {
    let (mut sim, producer, consumer, block) = idle_pinned_block(Config::default());
    sim.kill(producer);
    sim.advance(1_000);
    assert!(is_recalled(&sim, &block));
    assert_eq!(sim.call(Request::Trim), Reply::Done(true));
    assert!(sim.is_backed(&block.range));
    sim.kill(consumer);
    sim.advance(5_000);
    assert_eq!((sim.stats().pinned_bytes, sim.backed_bytes()), (0, 0));
}

#[test]
fn a_request_for_room_recalls_it_and_waits() {
    let (mut sim, _, consumer, block) = idle_pinned_block(Config::default().limit(Size(6 * MIB)));
    let request = sim.send(Request::Allocate(sim.allocation(consumer, 4 * MIB, 1)));
    sim.advance(50);
    assert!(is_recalled(&sim, &block) && sim.reply_to(request).is_none());
    unpin(&mut sim, consumer, &block);
    assert!(matches!(sim.await_reply(request), Reply::Granted(_)));
}

#[test]
fn it_is_neither_spilled_nor_given_to_an_object_that_was() {
    let mut sim = Sim::new(Config::default().limit(Size(8 * MIB + MIB / 2)));
    sim.keeper.enable_spilling(GIB);
    let member = sim.join();
    let (pinned, spilled) = (sim.put(member, MIB), sim.put(member, MIB));
    pin(&mut sim, member, &pinned);
    (0..16).for_each(|_| _ = sim.put(member, MIB));
    assert!(sim.slot(spilled.id).state().is_spilled() && !sim.slot(pinned.id).state().is_spilled());
    let reply = sim.call(Request::Pin { object: spilled.id, pinner: pinner(member) });
    assert_eq!(reply, Reply::Pinned(None));

    sim.release(member, &pinned);
    let draft = sim.claim(member, &pinned).unwrap();
    assert!(sim.slot(spilled.id).take(member, Hold::View, spilled.id.generation()));
    let reply = sim.call(Request::Restore { object: spilled.id, into: Some(draft.id) });
    assert_eq!(reply, Reply::Done(false));
    assert!(is_recalled(&sim, &draft) && sim.stats().pinned_bytes == MIB);
}

//! What goes to disk, when, and what happens if the disk does not take it.

use super::sim::{Block, Sim};
use crate::Size;
use crate::keeper::Config;
use crate::protocol::{Allocation, DiskFault, Refusal, Reply, Request};
use crate::table::{Hold, MemberId, ObjectId};
use crate::units::{GIB, MIB};

/// A store that has room for 16 blocks, and holds them.
fn full_store() -> (Sim<'static>, MemberId, Vec<Block>) {
    let mut sim = Sim::new(Config::default().limit(Size(16 * MIB + MIB / 2)));
    sim.keeper.enable_spilling(GIB);
    let member = sim.join();
    let blocks = (0..16).map(|_| sim.put(member, MIB)).collect();
    (sim, member, blocks)
}

fn spilled(sim: &Sim<'_>, blocks: &[Block]) -> Vec<usize> {
    (0..blocks.len()).filter(|n| sim.slot(blocks[*n].id).state().is_spilled()).collect()
}

fn view(sim: &mut Sim<'_>, member: MemberId, id: ObjectId) -> Reply {
    assert!(sim.slot(id).take(member, Hold::View, id.generation()));
    let client = sim.start_restore(member, id).unwrap();
    sim.await_reply(client)
}

fn read(sim: &mut Sim<'_>, member: MemberId, id: ObjectId) {
    assert_eq!(view(sim, member, id), Reply::Done(true));
    assert_eq!(sim.keeper.memory.host.contents.get(&sim.slot(id).offset()), Some(&id));
    sim.slot(id).release(member, Hold::View);
}

#[test]
fn nothing_is_spilled_without_pressure_and_then_the_coldest_that_nobody_views() {
    let (mut sim, member, blocks) = full_store();
    sim.advance(60_000);
    assert_eq!(sim.kernel().written_bytes, 0);
    view(&mut sim, member, blocks[0].id);
    read(&mut sim, member, blocks[2].id);
    sim.put(member, MIB);
    assert_eq!(spilled(&sim, &blocks), [1, 3, 4, 5, 6]);
}

#[test]
fn an_object_that_has_been_read_back_leaves_again_without_a_write() {
    let (mut sim, member, mut blocks) = full_store();
    blocks.extend((0..48).map(|_| sim.put(member, MIB)));
    for _ in 0..3 {
        blocks.iter().for_each(|block| read(&mut sim, member, block.id));
    }
    assert_eq!(sim.kernel().written_bytes, 64 * MIB);
    let stats = sim.stats();
    assert_eq!((stats.objects, stats.live_bytes + stats.spilled_bytes), (64, 64 * MIB));
    blocks.iter().for_each(|block| sim.release(member, block));
    sim.advance(5_000);
    assert!(sim.kernel().file.is_empty() && sim.backed_bytes() == 0);
}

#[test]
fn an_object_that_was_changed_in_place_is_written_again() {
    let (mut sim, member, blocks) = full_store();
    sim.put(member, MIB);
    let id = blocks[0].id;
    read(&mut sim, member, id);
    let (offset, changed) = (sim.slot(id).offset(), ObjectId(7));
    sim.kernel().contents.insert(offset..offset + MIB, changed);
    (0..32).for_each(|_| _ = sim.put(member, MIB));
    assert_eq!(view(&mut sim, member, id), Reply::Done(true));
    assert_eq!(sim.keeper.memory.host.contents.get(&sim.slot(id).offset()), Some(&changed));
}

#[test]
fn a_reader_does_not_wait_for_a_write_and_other_requests_do_not_wait_for_the_disk() {
    let (mut sim, member, blocks) = full_store();
    let waiting = Allocation { wait_ms: 100, ..sim.allocation(member, MIB, 1) };
    let writer = sim.send(Request::Allocate(waiting));
    assert!(spilled(&sim, &blocks).contains(&0) && sim.reply_to(writer).is_none());
    for request in [Request::Restore { object: blocks[0].id, into: None }, Request::Probe] {
        let client = sim.send(request);
        assert_eq!(sim.reply_to(client), Some(Reply::Done(true)));
    }
    assert!(matches!(sim.await_reply(writer), Reply::Granted(_)));
    assert!(!spilled(&sim, &blocks).contains(&0));
    assert_eq!(sim.slot(blocks[0].id).offset(), blocks[0].range.start);
}

#[test]
fn a_failing_disk_is_named_and_loses_nothing() {
    let (mut sim, member, blocks) = full_store();
    sim.kernel().disk_fault = Some(DiskFault::Errno(5));
    assert_eq!(sim.ask(member, MIB, 1).unwrap_err().disk, Some(DiskFault::Errno(5)));
    assert_eq!((spilled(&sim, &blocks), sim.now), (vec![], 0));
    sim.kernel().disk_fault = None;
    sim.advance(1_000);
    sim.put(member, MIB);
    blocks.iter().for_each(|block| read(&mut sim, member, block.id));
}

#[test]
fn the_spill_limit_holds_and_is_named() {
    let (mut sim, member, _) = full_store();
    sim.keeper.set_spill_limit(Some(4 * MIB));
    (0..4).for_each(|_| _ = sim.put(member, MIB));
    assert_eq!(
        sim.ask(member, MIB, 1).unwrap_err().disk,
        Some(DiskFault::Limit { bytes: 4 * MIB })
    );
    assert_eq!(sim.stats().spilled_bytes, 4 * MIB);
}

#[test]
fn damage_is_an_error_and_a_failed_read_can_be_tried_again() {
    let (mut sim, member, blocks) = full_store();
    sim.put(member, MIB);
    sim.advance(1_000);
    let unreadable = |fault| Reply::Refused(Refusal::Unreadable(fault));
    sim.kernel().file.insert(0..4096, ObjectId(7));
    assert_eq!(view(&mut sim, member, blocks[0].id), unreadable(DiskFault::Damaged));
    sim.kernel().disk_fault = Some(DiskFault::Errno(5));
    assert_eq!(view(&mut sim, member, blocks[1].id), unreadable(DiskFault::Errno(5)));
    assert!(spilled(&sim, &blocks).starts_with(&[0, 1]));
    sim.kernel().disk_fault = None;
    sim.slot(blocks[1].id).release(member, Hold::View);
    read(&mut sim, member, blocks[1].id);
}

#[test]
fn pages_that_the_disk_has_pinned_count_against_the_limit_until_they_are_punched_again() {
    let (mut sim, member, blocks) = full_store();
    sim.kernel().pinned.insert(0..MIB);
    sim.release(member, &blocks[0]);
    sim.call(Request::Trim);
    for _ in 0..8 {
        sim.put(member, 3 * MIB / 2);
        assert!(sim.backed_bytes() <= 16 * MIB + MIB / 2);
    }
    sim.kernel().pinned.clear();
    sim.advance(20);
    sim.put(member, 16 * MIB);
}

#[test]
fn pages_that_the_disk_has_pinned_count_against_the_writers_headroom() {
    let mut sim = Sim::new(Config::default());
    sim.keeper.enable_spilling(GIB);
    sim.kernel().capacity_bytes = 16 * MIB;
    let member = sim.join();
    let blocks: Vec<_> = (0..16).map(|_| sim.put(member, MIB)).collect();
    sim.kernel().pinned.insert(0..MIB);
    sim.release(member, &blocks[0]);
    sim.call(Request::Trim);
    for _ in 0..8 {
        sim.put(member, 2 * MIB);
        assert!(sim.backed_bytes() <= 16 * MIB);
    }
}

#[test]
fn a_failed_punch_of_the_file_is_tried_again() {
    let (mut sim, member, blocks) = full_store();
    sim.put(member, MIB);
    sim.advance(1_000);
    sim.kernel().disk_fault = Some(DiskFault::Errno(libc::ENOSPC));
    blocks.iter().for_each(|block| sim.release(member, block));
    sim.advance(5_000);
    assert!(!sim.kernel().file.is_empty());
    sim.kernel().disk_fault = None;
    sim.advance(5_000);
    assert!(sim.kernel().file.is_empty());
}

//! P1: pages are granted within every limit, and backed before they are written.

use super::sim::{Call, HEADER_BYTES, PAGE, SLOTS, Sim};
use crate::keeper::Config;
use crate::keeper::core::Host;
use crate::protocol::{Allocation, Limit, Reply, Request};
use crate::table::Hold;
use crate::units::{KIB, MIB};
use crate::{Retain, Size};

fn unlimited() -> Sim<'static> {
    Sim::new(Config::default())
}

fn limited(bytes: u64) -> Sim<'static> {
    Sim::new(Config::default().limit(Size(bytes)).retain(Retain::Forever))
}

#[test]
fn writers_cannot_spend_the_same_headroom() {
    let mut sim = unlimited();
    sim.kernel().capacity_bytes = 100 * MIB;
    let results = [(); 8].map(|()| {
        let member = sim.join();
        let grant = sim.ask(member, 30 * MIB, 1).map_err(|shortage| shortage.limit)?;
        Ok(sim.claim_all(member, &grant, 30 * MIB).len())
    });
    assert_eq!(results[..3], [Ok(1); 3]);
    assert_eq!(results[3..], [Err(Limit::Headroom); 5]);
}

#[test]
fn an_old_reading_of_the_headroom_is_not_spent_twice() {
    let mut sim = unlimited();
    sim.kernel().capacity_bytes = 100 * MIB;
    let (slow, fast) = (sim.join(), sim.join());
    let request = sim.allocation(slow, 60 * MIB, 1);
    sim.put(fast, 60 * MIB);
    let reply = sim.call(Request::Allocate(request));
    assert!(matches!(reply, Reply::Short(s) if s.room_bytes == 40 * MIB), "{reply:?}");
}

#[test]
fn what_can_never_fit_is_refused_at_once() {
    let mut sim = limited(8 * MIB);
    let member = sim.join();
    let request = Allocation { wait_ms: 1_000, ..sim.allocation(member, 8 * MIB, 1) };
    assert!(matches!(sim.call(Request::Allocate(request)), Reply::Short(s) if s.hopeless));
    assert_eq!(sim.now, 0);
}

#[test]
fn a_waiting_writer_gets_a_released_block_at_once() {
    let mut sim = limited(8 * MIB);
    let (holder, waiter) = (sim.join(), sim.join());
    let block = sim.put(holder, 6 * MIB);
    let request = Allocation { wait_ms: 1_000, ..sim.allocation(waiter, 6 * MIB, 1) };
    let client = sim.send(Request::Allocate(request));
    sim.advance(500);
    assert_eq!(sim.reply_to(client), None);
    sim.release(holder, &block);
    sim.advance(1);
    assert!(matches!(sim.reply_to(client), Some(Reply::Granted(grant)) if grant.cold.is_empty()));
}

#[test]
fn warm_memory_in_the_wrong_places_makes_way() {
    for is_store_limit in [true, false] {
        let mut sim = if is_store_limit { limited(33 * MIB) } else { unlimited() };
        sim.kernel().capacity_bytes = if is_store_limit { 1024 * MIB } else { 33 * MIB };
        let member = sim.join();
        let blocks: Vec<_> = (0..32).map(|_| sim.put(member, MIB)).collect();
        blocks.iter().step_by(2).for_each(|block| sim.release(member, block));
        sim.put(member, 16 * MIB);
        assert!(sim.backed_bytes() <= 33 * MIB);
        assert_eq!(sim.stats().live_bytes, 32 * MIB);
    }
}

#[test]
fn warm_memory_goes_when_the_headroom_shrinks() {
    let mut sim = Sim::new(Config::default().retain(Retain::Forever));
    let member = sim.join();
    sim.put(member, 16 * MIB);
    sim.burst(member, 8 * MIB, 16);
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 144 * MIB);
    sim.kernel().capacity_bytes = 160 * MIB;
    sim.advance(300);
    assert!(sim.backed_bytes() - 16 * MIB <= sim.kernel().headroom_bytes());
    sim.kernel().capacity_bytes = 16 * MIB;
    sim.advance(300);
    assert_eq!(sim.backed_bytes(), 16 * MIB);
}

#[test]
fn the_table_counts_towards_the_limit_even_for_warm_blocks() {
    let mut sim = limited(MIB);
    let member = sim.join();
    while let Ok(grant) = sim.ask(member, 16 * KIB, 1) {
        sim.claim_all(member, &grant, 16 * KIB);
        sim.back(&grant);
    }
    // As if many members had joined, or a stale id had touched the table.
    let limit_bytes = sim.stats().backed_bytes + PAGE;
    sim.keeper.tenancy.limit_bytes = Some(limit_bytes);
    sim.kill(member);
    sim.advance(1_000);
    let member = sim.join();
    while let Ok(grant) = sim.ask(member, 64, 256) {
        sim.claim_all(member, &grant, 64);
        sim.back(&grant);
        assert!(sim.stats().backed_bytes <= limit_bytes);
    }
    assert_eq!(sim.keeper.memory.ledger.iter().count(), SLOTS as usize);
}

#[test]
fn a_full_store_still_reuses_its_warm_blocks() {
    let mut sim = limited(MIB);
    let member = sim.join();
    let mut blocks = Vec::new();
    while let Ok(grant) = sim.ask(member, PAGE, 1) {
        blocks.extend(sim.claim_all(member, &grant, PAGE));
        sim.back(&grant);
    }
    sim.keeper.tenancy.limit_bytes = Some(sim.stats().backed_bytes);
    sim.slot(blocks[0].id).release(member, Hold::View);
    assert_eq!(sim.ask(member, PAGE, 1).unwrap().cold, []);
}

#[test]
fn the_rest_of_a_page_is_not_warm_until_its_writer_has_backed_it() {
    let mut sim = unlimited();
    let (slow, fast) = (sim.join(), sim.join());
    let grant = sim.ask(slow, 64, 1).unwrap();
    sim.claim_all(slow, &grant, 64);
    let block = sim.draft(fast, 64);
    assert!(sim.is_backed(&block.range));
}

#[test]
fn a_block_that_was_never_backed_is_not_passed_on_as_warm() {
    let mut sim = unlimited();
    let (stopped, next) = (sim.join(), sim.join());
    let mut grant = sim.ask(stopped, 1024, 4).unwrap();
    grant.blocks.truncate(1);
    sim.claim_all(stopped, &grant, 1024);
    sim.advance(1_500);
    let block = sim.draft(next, 1024);
    assert!(sim.is_backed(&block.range));
}

#[test]
fn a_writer_that_dies_while_backing_leaves_nothing() {
    let mut sim = Sim::new(Config::default().retain(Retain::Forever));
    sim.huge_pages = true;
    let member = sim.join();
    let grant = sim.ask(member, 3 * MIB, 1).unwrap();
    sim.claim_all(member, &grant, 3 * MIB);
    sim.kernel().backed.insert(MIB..4 * MIB);
    sim.kill(member);
    sim.advance(1_000);
    assert_eq!(sim.backed_bytes(), 0);
}

#[test]
fn the_slack_of_a_recycled_block_is_cut() {
    for keeps_view in [false, true] {
        let mut sim = unlimited();
        let member = sim.join();
        let first = sim.put(member, 16 * MIB);
        sim.release(member, &first);
        let second = sim.claim(member, &first).unwrap();
        sim.advance(500);
        sim.slot(second.id).set_len(9 * MIB);
        sim.slot(second.id).seal(member);
        if !keeps_view {
            sim.slot(second.id).release(member, Hold::View);
        }
        sim.advance(5_000);
        assert_eq!(sim.backed_bytes(), 9 * MIB);
        sim.slot(second.id).release(member, Hold::View);
        sim.release(member, &second);
        assert_eq!(sim.claim(member, &second), None, "its producer remembers the old size");
    }
}

#[test]
fn pages_that_the_kernel_kept_are_punched_again() {
    let mut sim = unlimited();
    let member = sim.join();
    sim.burst(member, 8 * MIB, 1);
    sim.kernel().pinned.insert(0..2 * MIB);
    sim.advance(120_000);
    assert_eq!(sim.stats().returning_bytes, 2 * MIB);
    assert!(sim.holes.len() < 12, "ever more rarely, but there were {}", sim.holes.len());
    sim.kernel().pinned.clear();
    sim.advance(31_000);
    assert_eq!(sim.backed_bytes(), 0);
}

#[test]
fn an_idle_keeper_does_not_scan() {
    let mut sim = unlimited();
    let member = sim.join();
    let block = sim.put(member, MIB);
    let ticket = sim.open_scope(member).and_then(|scope| sim.slot(block.id).issue_ticket(scope.id));
    sim.release(member, &block);
    sim.advance(10_000);
    // Ends the object without setting its dirty bit, so that only a scan could find out.
    assert!(sim.slot(block.id).redeem_ticket(ticket.unwrap()));
    let reads = sim.kernel().headroom_reads.get();
    sim.advance(60_000);
    assert_eq!((sim.backed_bytes(), sim.kernel().headroom_reads.get()), (MIB, reads));
    assert_eq!(sim.keeper.next_tick() - sim.keeper.ticked_at, 250);
}

#[test]
fn a_scope_gets_the_slot_of_an_idle_block() {
    let mut sim = Sim::new(Config::default());
    let member = sim.join();
    sim.burst(member, PAGE, SLOTS.into());
    assert!(sim.open_scope(member).is_some());
}

#[test]
fn a_punch_that_fails_is_made_again() {
    for call in [Call::PunchArena, Call::PunchTable] {
        let mut sim = Sim::new(Config::default());
        let member = sim.join();
        sim.burst(member, PAGE, 100);
        sim.kernel().faults.outage.set(Some(call));
        sim.advance(5_000);
        assert!(sim.stats().backed_bytes > HEADER_BYTES);
        sim.kernel().faults.outage.set(None);
        sim.advance(10_000);
        assert_eq!(sim.stats().backed_bytes, HEADER_BYTES);
    }
}

#[test]
fn scopes_count_towards_the_limit_and_warm_memory_makes_way_for_them() {
    let mut sim = limited(MIB);
    let member = sim.join();
    let block = sim.put(member, 512 * KIB);
    let limit_bytes = sim.stats().backed_bytes + 4 * PAGE;
    sim.keeper.tenancy.limit_bytes = Some(limit_bytes);
    while sim.open_scope(member).is_some() {
        assert!(sim.stats().backed_bytes <= limit_bytes);
    }
    let request = Request::OpenScope { member: member.index() };
    assert!(matches!(sim.call(request.clone()), Reply::Refused(_)));
    sim.release(member, &block);
    assert!(matches!(sim.call(request), Reply::Object(Some(_))));
}

#[test]
fn a_page_of_the_table_that_the_kernel_refuses_is_a_shortage() {
    let mut sim = unlimited();
    let member = sim.join();
    let first = sim.put(member, PAGE);
    sim.kernel().refuses_table_pages = true;
    let grant = sim.ask(member, 64, 256).unwrap();
    assert_eq!(grant.blocks.len(), 63);
    sim.claim_all(member, &grant, 64);
    sim.back(&grant);
    assert_eq!(sim.ask(member, 64, 1).unwrap_err().limit, Limit::Kernel);
    assert_eq!(sim.open_scope(member), None);
    assert_eq!(sim.kernel().table_bytes(), super::sim::HEADER_BYTES + PAGE);
    sim.check_books();

    sim.kernel().refuses_table_pages = false;
    sim.kill(member);
    sim.advance(5_000);
    assert!(sim.table.backed_slot(first.id.slot()).is_none(), "a stale id would back its page");
    let member = sim.join();
    assert_eq!(sim.put(member, 64).id.slot(), first.id.slot());
    assert!(sim.table.backed_slot(first.id.slot()).is_some());
}

//! A kernel that neither counts a file's pages nor punches holes.

use super::sim::{ARENA_BYTES, Sim};
use crate::Size;
use crate::keeper::Config;
use crate::protocol::{Limit, Reply, Request};
use crate::sys::Abilities;
use crate::units::{GIB, MIB};

fn gvisor(config: Config) -> Sim<'static> {
    let mut sim = Sim::new(config);
    sim.keeper.adapt_to(Abilities { counts_pages: false, punches_holes: false });
    sim
}

#[test]
fn freed_memory_stays_on_the_books_and_is_used_again() {
    let mut sim = gvisor(Config::default().limit(Size(17 * MIB)));
    sim.cgroups = 2;
    let members = [sim.join(), sim.join()];
    for (round, bytes) in [MIB, 16 * MIB, 4 * MIB, 8 * MIB].into_iter().enumerate() {
        sim.burst(members[round % 2], bytes, 16 * MIB / bytes);
        sim.call(Request::Trim);
        sim.advance(120_000);
        assert_eq!((sim.stats().warm_bytes, sim.backed_bytes()), (16 * MIB, 16 * MIB));
    }
    assert_eq!(sim.holes, []);
}

#[test]
fn what_is_spilled_leaves_a_gap_that_is_wide_enough() {
    let mut sim = gvisor(Config::default().limit(Size(16 * MIB + MIB / 2)));
    sim.keeper.enable_spilling(GIB);
    let member = sim.join();
    let blocks: Vec<_> = (0..16).map(|_| sim.put(member, MIB)).collect();
    blocks.iter().step_by(2).for_each(|block| sim.release(member, block));
    sim.put(member, 3 * MIB);
    assert_eq!(sim.backed_bytes(), 16 * MIB);
}

#[test]
fn two_writers_do_not_spend_the_same_headroom() {
    let mut sim = gvisor(Config::default());
    sim.kernel().capacity_bytes = 10 * MIB;
    let member = sim.join();
    let mut request = sim.allocation(member, 6 * MIB, 1);
    request.room.arena_backed_bytes = ARENA_BYTES;
    let Reply::Granted(grant) = sim.call(Request::Allocate(request.clone())) else { panic!() };
    sim.claim_all(member, &grant, 6 * MIB);
    sim.advance(5_000);
    let Reply::Short(shortage) = sim.call(Request::Allocate(request)) else { panic!() };
    assert_eq!(shortage.limit, Limit::Headroom);
    sim.back(&grant);
    sim.advance(1_000);
    sim.put(member, 3 * MIB);
}

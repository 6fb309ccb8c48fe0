//! P3: how long freed memory stays warm.

use std::time::Duration;

use super::sim::{HEADER_BYTES, Sim};
use crate::Retain;
use crate::keeper::Config;
use crate::keeper::core::{Host, Millis};
use crate::protocol::Request;
use crate::table::MemberId;
use crate::units::MIB;

fn store(retain: Retain) -> (Sim<'static>, MemberId) {
    let mut sim = Sim::new(Config::default().retain(retain));
    let member = sim.join();
    (sim, member)
}

/// The cold bytes of each round, with `gap_ms` between one and the next.
fn rounds<const N: usize>(
    (sim, member): (&mut Sim<'_>, MemberId),
    (bytes, count): (u64, u64),
    gap_ms: Millis,
) -> [u64; N] {
    std::array::from_fn(|round| {
        sim.advance(if round == 0 { 0 } else { gap_ms });
        sim.burst(member, bytes, count)
    })
}

#[test]
fn a_burst_is_returned_within_five_seconds() {
    for (bytes, count) in [(64, 500), (MIB, 500), (256 * MIB, 8)] {
        for huge_pages in [false, true] {
            let (mut sim, member) = store(Retain::Adaptive);
            sim.huge_pages = huge_pages;
            sim.burst(member, bytes, count);
            sim.advance(1_500);
            assert!(sim.backed_bytes() >= bytes * count, "it is kept for a moment");
            sim.advance(3_500);
            assert_eq!(sim.backed_bytes(), 0);
            assert_eq!(sim.kernel().table_backed_bytes(), HEADER_BYTES);
        }
    }
}

#[test]
fn survivors_of_a_burst_keep_only_their_own_pages() {
    let (mut sim, member) = store(Retain::Adaptive);
    sim.huge_pages = true;
    let blocks: Vec<_> = (0..320).map(|_| sim.put(member, MIB)).collect();
    blocks.chunks(16).flat_map(|chunk| &chunk[1..]).for_each(|block| sim.release(member, block));
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 20 * MIB);
}

#[test]
fn recurring_demand_is_warm_from_its_third_round_whatever_its_size() {
    for shape @ (bytes, count) in [(MIB, 64), (8 * MIB, 1), (256 * MIB, 1)] {
        for gap_ms in [5_000, 20_000, 55_000] {
            let (mut sim, member) = store(Retain::Adaptive);
            let cold: [u64; 30] = rounds((&mut sim, member), shape, gap_ms);
            assert_eq!(cold[..2], [bytes * count; 2]);
            assert_eq!(cold[2..], [0; 28], "{shape:?} every {gap_ms} ms");
        }
    }
}

#[test]
fn demand_that_builds_and_ebbs_slowly_is_warm_from_its_third_round() {
    for huge_pages in [false, true] {
        let (mut sim, member) = store(Retain::Adaptive);
        sim.huge_pages = huge_pages;
        let cold = [(); 20].map(|()| {
            let before = sim.keeper.admission.cold_granted_bytes;
            let blocks: Vec<_> =
                (0..64).map(|_| (sim.put(member, MIB), sim.advance(50)).0).collect();
            for block in &blocks {
                sim.release(member, block);
                sim.advance(50);
            }
            sim.advance(20_000);
            sim.keeper.admission.cold_granted_bytes - before
        });
        assert_eq!(cold[2..], [0; 18]);
    }
}

#[test]
fn demand_stays_warm_across_the_deaths_of_its_workers() {
    let (mut sim, _) = store(Retain::Adaptive);
    let cold = [(); 5].map(|()| {
        let worker = sim.join();
        let before = sim.stats().cold_granted_bytes;
        (0..8).for_each(|_| _ = sim.put(worker, 8 * MIB));
        sim.kill(worker);
        sim.advance(20_000);
        sim.stats().cold_granted_bytes - before
    });
    assert_eq!(cold, [64 * MIB, 64 * MIB, 0, 0, 0]);
}

#[test]
fn demand_is_kept_for_twice_its_gap_and_never_over_a_minute() {
    for (gap_ms, kept_ms, gone_ms) in [(10_000, 19_000, 21_000), (50_000, 58_000, 60_000)] {
        let (mut sim, member) = store(Retain::Adaptive);
        rounds::<4>((&mut sim, member), (8 * MIB, 4), gap_ms);
        sim.advance(kept_ms);
        assert_eq!(sim.backed_bytes(), 32 * MIB);
        sim.advance(gone_ms - kept_ms);
        assert_eq!(sim.backed_bytes(), 0);
    }
}

#[test]
fn demand_rarer_than_a_minute_teaches_nothing() {
    let (mut sim, member) = store(Retain::Adaptive);
    rounds::<4>((&mut sim, member), (8 * MIB, 4), 70_000);
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 0);
}

#[test]
fn what_was_learned_fades() {
    let (mut sim, member) = store(Retain::Adaptive);
    rounds::<4>((&mut sim, member), (8 * MIB, 4), 20_000);
    sim.advance(600_000);
    sim.burst(member, 8 * MIB, 4);
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 0);
}

#[test]
fn trim_returns_everything_and_forgets_what_was_learned() {
    let (mut sim, member) = store(Retain::Adaptive);
    rounds::<4>((&mut sim, member), (8 * MIB, 4), 20_000);
    sim.call(Request::Trim);
    assert_eq!(sim.stats().backed_bytes, HEADER_BYTES);
    sim.advance(20_000);
    sim.burst(member, 8 * MIB, 4);
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 0);
}

#[test]
fn a_spike_beside_recurring_demand_goes_back() {
    let (mut sim, member) = store(Retain::Adaptive);
    rounds::<4>((&mut sim, member), (8 * MIB, 2), 20_000);
    sim.advance(20_000);
    sim.burst(member, 8 * MIB, 64);
    sim.advance(5_000);
    assert_eq!(sim.backed_bytes(), 16 * MIB);
    sim.advance(15_000);
    assert_eq!(rounds((&mut sim, member), (8 * MIB, 2), 20_000), [0; 4]);
    assert_eq!(sim.backed_bytes(), 16 * MIB);
}

#[test]
fn a_spike_beside_steady_demand_goes_back() {
    for gap_ms in [10, 150, 700] {
        let (mut sim, member) = store(Retain::Adaptive);
        let steady = |sim: &mut Sim<'_>| {
            for _ in 0..5_000 / gap_ms {
                let worker = sim.join();
                sim.put(worker, MIB);
                sim.kill(worker);
                sim.keeper.disconnected(0);
                sim.advance(gap_ms);
            }
            sim.backed_bytes()
        };
        let usual_bytes = steady(&mut sim);
        sim.burst(member, 8 * MIB, 64);
        assert!(steady(&mut sim) <= usual_bytes + 8 * MIB, "every {gap_ms} ms");
    }
}

#[test]
fn a_setting_turns_learning_off() {
    for (retain_ms, kept_ms) in [(0, 0), (10_000, 9_500)] {
        let (mut sim, member) = store(Retain::For(Duration::from_millis(retain_ms)));
        assert_eq!(rounds((&mut sim, member), (8 * MIB, 1), 20_000), [8 * MIB; 5]);
        sim.advance(kept_ms);
        assert_eq!(sim.backed_bytes(), 8 * MIB);
        sim.advance(retain_ms + 750 - kept_ms);
        assert_eq!(sim.backed_bytes(), 0);
    }
}

#[test]
fn a_setting_may_exceed_a_minute() {
    for retain in
        [Retain::For(Duration::from_secs(700)), Retain::For(Duration::MAX), Retain::Forever]
    {
        let (mut sim, member) = store(retain);
        assert_eq!(rounds((&mut sim, member), (8 * MIB, 1), 600_000), [8 * MIB, 0, 0]);
        sim.call(Request::Trim);
        assert_eq!(sim.backed_bytes(), 0);
    }
}

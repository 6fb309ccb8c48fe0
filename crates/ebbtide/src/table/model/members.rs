//! A member that dies at any step leaves nothing behind, and takes nothing of another's with it.

use super::{CASTS, EXHAUSTIVE, FIRST, World, check, mortal, sole_winner};
use crate::table::{Hold, MemberId, Phase, Shared};

/// As the keeper does, which looks only at granted slots.
fn bury(world: &World, member: MemberId) {
    if world.slot().state().phase() != Phase::Vacant {
        world.slot().discard_holds(member);
    }
    world.table().dismiss(member);
}

/// Including those in a bank that the slot does not list.
fn all_holders(world: &World) -> Vec<MemberId> {
    world.slot().other_banks().set_bits(0b10);
    world.slot().holders().collect()
}

fn take_and_die(world: &World) -> bool {
    mortal(|| world.slot().take(world.consumer, Hold::View, FIRST));
    false
}

#[test]
fn a_dead_taker_leaves_no_hold_on_a_recycled_block() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        let [_, recycled] = world.race([take_and_die, World::recycle]);
        bury(world, world.consumer);
        assert_eq!(all_holders(world), Vec::from_iter(recycled.then_some(world.producer)));
        assert_eq!(world.table().incarnation(world.consumer), None);
        recycled
    });
    assert_eq!(outcomes, ["false", "true"]);
}

#[test]
fn a_dead_taker_leaves_no_hold_on_a_vacant_slot() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        let [_, vacated] = world.race([take_and_die, World::vacate]);
        bury(world, world.consumer);
        assert_eq!(all_holders(world), []);
        vacated
    });
    assert_eq!(outcomes, ["false", "true"]);
}

#[test]
fn a_dead_producer_blocks_neither_a_taker_nor_the_keeper() {
    fn write_and_die(world: &World) -> bool {
        mortal(|| world.recycle().then(|| world.slot().seal(world.producer)));
        bury(world, world.producer);
        world.vacate()
    }
    let outcomes = check(Some(3), &CASTS, |world| {
        world.put_and_release();
        let take = |w: &World| w.slot().take(w.consumer, Hold::Ref, FIRST);
        let [vacated, taken] = world.race([write_and_die, take]);
        assert_eq!(all_holders(world), Vec::from_iter(taken.then_some(world.consumer)));
        assert_eq!(world.slot().state().is_sealed(FIRST), taken);
        assert!(taken || vacated || world.vacate());
        sole_winner([vacated, taken])
    });
    assert_eq!(outcomes, ["None", "Some(0)", "Some(1)"]);
}

#[test]
fn a_record_is_reused_only_once_it_is_clean() {
    fn dismiss(world: &World) -> bool {
        bury(world, world.consumer);
        false
    }
    fn succeed(world: &World) -> bool {
        world.table().enrol(world.consumer) && world.slot().take(world.consumer, Hold::Ref, FIRST)
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        assert!(world.slot().take(world.consumer, Hold::Ref, FIRST));
        let [_, has_joined] = world.race([dismiss, succeed]);
        assert_eq!(world.slot().is_held(), has_joined);
        assert_eq!(world.table().incarnation(world.consumer).is_some(), has_joined);
        has_joined
    });
    assert_eq!(outcomes, ["false", "true"]);
}

//! Whoever has a view, and finds the object in memory, has its bytes where the slot says.

use super::{CASTS, EXHAUSTIVE, FIRST, SCOPE, World, check, mortal, sole_winner};
use crate::table::{Hold, MemberId};

const MOVED_TO: u64 = 4096;

fn spill(world: &World) -> bool {
    world.slot().spill(FIRST)
}

/// The offset that the member would read from, unless it must ask for the bytes.
fn view(world: &World, member: MemberId) -> Option<u64> {
    assert!(world.slot().take(member, Hold::View, FIRST));
    (!world.slot().state().is_spilled()).then(|| world.slot().offset())
}

#[test]
fn a_ref_may_become_a_view_behind_the_scan() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.consumer, 0);
        sole_winner(world.race([|w| view(w, w.consumer).is_some(), spill]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_view_may_pass_to_a_child_behind_the_scan() {
    fn fork_and_release(world: &World) -> bool {
        world.slot().share(world.other, Hold::View);
        world.slot().release(world.consumer, Hold::View);
        true
    }
    check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.producer, 0);
        view(world, world.consumer);
        assert_eq!(world.race([fork_and_release, spill]), [true, false]);
    });
}

#[test]
fn a_ticket_may_become_a_view_behind_the_scan() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.producer, 0);
        world.slot().issue_ticket(SCOPE).unwrap();
        world.slot().release(world.producer, Hold::Ref);
        sole_winner(world.race([|w| view(w, w.consumer).is_some(), spill]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_spilled_block_is_never_recycled() {
    fn release_and_recycle(world: &World) -> bool {
        world.slot().release(world.producer, Hold::Ref);
        mortal(|| world.recycle()).is_some_and(|is_recycled| is_recycled)
    }
    let outcomes = check(EXHAUSTIVE, &CASTS[..2], |world| {
        world.put(world.producer, 0);
        sole_winner(world.race([release_and_recycle, spill]))
    });
    assert_eq!(outcomes, ["None", "Some(0)", "Some(1)"]);
}

#[test]
fn a_view_never_gets_the_offset_from_before_a_spill() {
    fn spill_and_restore(world: &World) -> Option<u64> {
        spill(world).then(|| {
            world.slot().restore(MOVED_TO);
            MOVED_TO
        })
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.producer, 0);
        world.race([|w| view(w, w.consumer), spill_and_restore])
    });
    assert_eq!(outcomes, ["[None, Some(4096)]", "[Some(0), None]", "[Some(4096), Some(4096)]"]);
}

#[test]
fn the_mark_that_watches_for_use_misses_none_and_frees_nothing() {
    fn take(world: &World) -> bool {
        world.slot().take(world.consumer, Hold::Ref, FIRST)
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        assert!(world.slot().was_used() && !world.slot().was_used());
        let winner = sole_winner(world.race([take, World::vacate]));
        assert!(winner != Some(0) || world.slot().was_used());
        winner
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

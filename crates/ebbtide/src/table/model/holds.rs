//! A held object is never recycled, retired or freed, and a free one is never overlooked.

use super::{CASTS, EXHAUSTIVE, FIRST, SCOPE, World, check, sole_winner};
use crate::table::{Hold, MemberId, Phase};

fn take(world: &World) -> bool {
    world.slot().take(world.consumer, Hold::View, FIRST)
}

fn retire(world: &World) -> bool {
    world.slot().retire(world.other, FIRST);
    let state = world.slot().state();
    state.generation() == FIRST && state.phase() == Phase::Draft
}

/// Hands the object to the consumer, so that the producer is free to try recycling it.
fn put_for_consumer(world: &World) {
    world.put_and_release();
    assert!(world.slot().take(world.consumer, Hold::Ref, FIRST));
}

/// Races `holder`, which never quite lets go of the object, with each way of ending it.
fn survives(world: &World, holder: fn(&World) -> bool, ender: fn(&World) -> bool) {
    assert_eq!(world.race([holder, ender]), [true, false]);
    assert!(world.slot().state().is_sealed(FIRST) && world.slot().is_held());
}

#[test]
fn only_one_of_take_claim_and_vacate_succeeds() {
    let outcomes = check(Some(3), &CASTS[..2], |world| {
        world.put_and_release();
        let winner = sole_winner(world.race([take, World::recycle, World::vacate]));
        let (state, holders) = (world.slot().state(), world.slot().holders().collect::<Vec<_>>());
        match winner {
            Some(0) => assert!(state.is_sealed(FIRST) && holders == [world.consumer]),
            Some(1) => assert!(state.phase() == Phase::Draft && holders == [world.producer]),
            Some(_) => assert!(state.phase() == Phase::Vacant && holders.is_empty()),
            None => panic!("a take fails only if the object has ended"),
        }
        winner
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)", "Some(2)"]);
}

#[test]
fn take_excludes_each_way_of_ending_an_object() {
    fn duel(world: &World, ender: fn(&World) -> bool) -> Option<usize> {
        world.put_and_release();
        sole_winner(world.race([take, ender]))
    }
    let duels: [fn(&World) -> _; 3] =
        [|w| duel(w, World::recycle), |w| duel(w, World::vacate), |w| duel(w, retire)];
    for duel in duels {
        assert_eq!(check(EXHAUSTIVE, &CASTS, duel), ["Some(0)", "Some(1)"]);
    }
}

#[test]
fn a_hold_may_move_to_a_ticket_and_back_behind_the_scan() {
    fn travel(world: &World) -> bool {
        let slot = world.slot();
        let ticket = slot.issue_ticket(SCOPE).unwrap();
        slot.release(world.consumer, Hold::Ref);
        slot.take(world.other, Hold::Ref, FIRST) && slot.redeem_ticket(ticket)
    }
    for model in [
        |w: &World| (put_for_consumer(w), survives(w, travel, World::vacate)),
        |w: &World| (put_for_consumer(w), survives(w, travel, World::recycle)),
    ] {
        check(EXHAUSTIVE, &CASTS, model);
    }
}

/// The first look of a scan finds nothing, so the hold must come and move during the second.
#[test]
fn a_hold_taken_during_the_scan_may_move_on() {
    fn take_and_send(world: &World) -> bool {
        take(world) && {
            let ticket = world.slot().issue_ticket(SCOPE).unwrap();
            world.slot().release(world.consumer, Hold::View);
            assert!(world.slot().take(world.other, Hold::Ref, FIRST));
            world.slot().redeem_ticket(ticket)
        }
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        sole_winner(world.race([take_and_send, World::vacate]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_fork_may_share_holds_behind_the_scan() {
    fn fork_and_release(world: &World) -> bool {
        world.slot().share(world.other, Hold::Ref);
        world.slot().release(world.consumer, Hold::Ref);
        true
    }
    for model in [
        |w: &World| (put_for_consumer(w), survives(w, fork_and_release, World::vacate)),
        |w: &World| (put_for_consumer(w), survives(w, fork_and_release, World::recycle)),
    ] {
        check(EXHAUSTIVE, &CASTS, model);
    }
}

#[test]
fn a_hold_taken_during_the_scan_may_pass_to_a_child() {
    fn take_and_fork(world: &World) -> bool {
        take(world) && {
            world.slot().share(world.other, Hold::View);
            world.slot().release(world.consumer, Hold::View);
            true
        }
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        sole_winner(world.race([take_and_fork, World::vacate]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_draft_is_never_freed() {
    fn write(world: &World) -> bool {
        world.slot().claim(world.producer, FIRST - 1) && {
            world.slot().note_backed();
            world.slot().seal(world.producer);
            world.slot().release(world.producer, Hold::View);
            true
        }
    }
    let outcomes = check(Some(5), &CASTS[..2], |world| {
        world.slot().grant(FIRST - 1, 0, true);
        let winner = sole_winner(world.race([write, World::vacate]));
        assert_eq!(world.slot().state().is_sealed(FIRST), winner == Some(0));
        assert_eq!(world.slot().is_held(), winner == Some(0));
        winner
    });
    // Each can spoil the other's attempt, which leaves the block for the keeper's next look.
    assert_eq!(outcomes, ["None", "Some(0)", "Some(1)"]);
}

#[test]
fn an_adopted_block_is_never_recycled() {
    let outcomes = check(EXHAUSTIVE, &CASTS[..2], |world| {
        world.put_and_release();
        sole_winner(world.race([World::recycle, |w| w.slot().adopt_if(|s| s.is_sealed(FIRST))]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_stale_take_does_not_disturb_the_next_generation() {
    fn recycle_and_send(world: &World) -> bool {
        world.recycle() && {
            world.slot().seal(world.producer);
            assert!(world.slot().take(world.other, Hold::Ref, FIRST + 1));
            world.slot().release(world.producer, Hold::View);
            world.slot().release(world.producer, Hold::Ref);
            true
        }
    }
    let outcomes = check(Some(4), &CASTS, |world| {
        put_for_consumer(world);
        world.slot().release(world.consumer, Hold::Ref);
        let winner = sole_winner(world.race([take, recycle_and_send]));
        let holder = if winner == Some(0) { world.consumer } else { world.other };
        assert_eq!(world.slot().holders().collect::<Vec<_>>(), [holder]);
        assert!(!world.vacate());
        winner
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_ticket_is_issued_once_and_redeemed_once() {
    let outcomes = check(EXHAUSTIVE, &CASTS[..1], |world| {
        world.put(world.producer, 0);
        let issue = |w: &World| w.slot().issue_ticket(SCOPE);
        let tickets = world.race([issue, issue]);
        let ticket = tickets.into_iter().flatten().next().unwrap();
        assert!(world.slot().redeem_ticket(ticket) && !world.slot().redeem_ticket(ticket));
        sole_winner(tickets.map(|ticket| ticket.is_some()))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn the_keeper_never_misses_the_last_release() {
    fn sweep(world: &World) -> bool {
        !world.table().take_dirty(1).is_empty() && !world.slot().is_held()
    }
    fn release(world: &World, member: MemberId) -> bool {
        world.slot().release(member, Hold::Ref);
        false
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        put_for_consumer(world);
        assert!(world.slot().take(world.other, Hold::Ref, FIRST));
        let [has_seen, ..] =
            world.race([sweep, |w| release(w, w.consumer), |w| release(w, w.other)]);
        assert!(has_seen || sweep(world));
        has_seen
    });
    assert_eq!(outcomes, ["false", "true"]);
}

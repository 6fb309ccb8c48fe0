//! A store that ends takes no object from under a view, nor from a ticket that has been confirmed.

use super::{CASTS, EXHAUSTIVE, FIRST, SCOPE, World, check, sole_winner};
use crate::table::Hold;

fn revoke(world: &World) -> bool {
    world.slot().revoke()
}

#[test]
fn a_ref_becomes_a_view_or_is_revoked() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.consumer, 0);
        sole_winner(world.race([|w| w.slot().take(w.consumer, Hold::View, FIRST), revoke]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_ref_gets_a_ticket_or_is_revoked() {
    fn send(world: &World) -> bool {
        world.slot().issue_ticket(SCOPE).is_some() && world.slot().state().is_sealed(FIRST)
    }
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.producer, 0);
        sole_winner(world.race([send, revoke]))
    });
    assert_eq!(outcomes, ["Some(0)", "Some(1)"]);
}

#[test]
fn a_message_is_received_behind_the_scan() {
    fn receive(world: &World) -> bool {
        let ticket = crate::table::Shared::get(world.slot().ticket_word());
        world.slot().take(world.consumer, Hold::View, FIRST) && world.slot().redeem_ticket(ticket)
    }
    check(EXHAUSTIVE, &CASTS, |world| {
        world.put(world.producer, 0);
        world.slot().issue_ticket(SCOPE).unwrap();
        assert_eq!(world.race([receive, revoke]), [true, false]);
    });
}

#[test]
fn a_block_is_recycled_or_revoked() {
    let outcomes = check(EXHAUSTIVE, &CASTS, |world| {
        world.put_and_release();
        sole_winner(world.race([World::recycle, revoke]))
    });
    assert!(["Some(0)", "Some(1)"].iter().all(|won| outcomes.iter().any(|seen| seen == won)));
}

//! The origins of objects take bounded room, and never pass to another object.

use super::sim::{PAGE, Sim};
use crate::keeper::Config;
use crate::protocol::{Inventory, Reply, Request};
use crate::table::ObjectId;

fn set(sim: &mut Sim<'_>, object: ObjectId, origin: &str) -> bool {
    sim.call(Request::SetOrigin { object, origin: origin.into() }) == Reply::Done(true)
}

#[test]
fn origins_are_bounded_and_make_way_for_living_objects() {
    let mut sim = Sim::new(Config::default());
    let (first, second) = (sim.join(), sim.join());
    let early: Vec<_> = (0..4).map(|_| sim.put(first, PAGE).id).collect();
    let late = sim.put(second, PAGE).id;
    assert!(!set(&mut sim, late, &"x".repeat(Inventory::MAX_ORIGIN_BYTES + 1)));
    assert!(!set(&mut sim, ObjectId(u64::MAX), "nowhere"));
    assert!(early.iter().all(|id| set(&mut sim, *id, "early")));
    assert!(!set(&mut sim, late, "late"));

    sim.kill(first);
    sim.advance(2_000);
    assert!(set(&mut sim, late, "late"));
    sim.put(second, PAGE);
    let Reply::Inventory(page) = sim.call(Request::Inventory { from_slot: 0, largest: 9 }) else {
        panic!("no inventory")
    };
    let origins = page.objects.iter().map(|object| (object.id == late, object.origin.as_deref()));
    assert_eq!(origins.collect::<Vec<_>>(), [(false, None), (true, Some("late"))]);
}

//! Messages arrive once and in order, whoever races or dies.

use super::{CASTS, EXHAUSTIVE, FIRST, SCOPE, TABLE_WORDS, World, check, mortal};
use crate::table::{GROUP_SLOTS, Hold, MemberId, ObjectId, SharedQueue};

fn message(slot: u32) -> ObjectId {
    ObjectId::new(slot, FIRST)
}

impl World {
    fn queue(&self) -> SharedQueue<'_> {
        SharedQueue::new(self.table(), self.words[TABLE_WORDS..].try_into().unwrap())
    }

    /// Slot 0 is the first head. The others have messages that only their tickets hold.
    fn open_queue(&self) {
        for index in 0..GROUP_SLOTS {
            self.put(self.producer, index);
            let slot = self.slot_of(message(index));
            slot.issue_ticket(SCOPE).unwrap();
            slot.release(self.producer, Hold::Ref);
        }
        self.queue().initialise(message(0)).unwrap();
    }

    /// Like an actor that pops, returns slots: the message's own if it was sent.
    fn push(&self, slot: u32, max_len: Option<u64>) -> Vec<u32> {
        Vec::from_iter(self.queue().push(message(slot), max_len).unwrap().then_some(slot))
    }

    fn pop(&self, member: MemberId) -> Vec<u32> {
        let take = |id: ObjectId| {
            self.slot_of(id)
                .take(member, Hold::View, id.generation())
                .then(|| View(self, member, id))
        };
        let popped = self.queue().pop(take).unwrap();
        popped.map_or(Vec::new(), |view| vec![view.2.slot()])
    }

    fn drain(&self) -> Vec<u32> {
        let len = self.queue().len().unwrap();
        let rest: Vec<_> = std::iter::from_fn(|| self.pop(MemberId::KEEPER).pop()).collect();
        assert_eq!(rest.len() as u64, len);
        rest
    }
}

struct View<'a>(&'a World, MemberId, ObjectId);

impl Drop for View<'_> {
    fn drop(&mut self) {
        // A process that is being killed releases nothing.
        if !std::thread::panicking() {
            let slot = self.0.slot_of(self.2);
            assert!(slot.state().is_sealed(self.2.generation()));
            slot.release(self.1, Hold::View);
        }
    }
}

fn sorted(parts: &[&[u32]]) -> Vec<u32> {
    let mut all = parts.concat();
    all.sort_unstable();
    all
}

#[test]
fn two_pushers_and_two_poppers_pass_each_message_once() {
    let outcomes = check(Some(2), &CASTS[..1], |world| {
        world.open_queue();
        let [_, _, first, second] = world.race([
            |w| w.push(1, None),
            |w| w.push(2, None),
            |w| w.pop(w.consumer),
            |w| w.pop(w.other),
        ]);
        let rest = world.drain();
        assert_eq!(sorted(&[&first, &second, &rest]), [1, 2]);
        let ticketed = (0..3).filter(|slot| world.slot_of(message(*slot)).is_held());
        assert_eq!(ticketed.count(), 1, "only the head is still held");
        rest.len()
    });
    assert_eq!(outcomes, ["0", "1", "2"]);
}

#[test]
fn messages_arrive_in_order() {
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        world.push(1, None);
        let [_, first, second] = world.race([
            |w| [w.push(2, None), w.push(3, None)].concat(),
            |w| [w.pop(w.consumer), w.pop(w.consumer)].concat(),
            |w| w.pop(w.other),
        ]);
        assert!(first.is_sorted());
        assert_eq!([sorted(&[&first, &second]), world.drain()].concat(), [1, 2, 3]);
        second
    });
    assert_eq!(outcomes, ["[1]", "[2]", "[3]", "[]"]);
}

#[test]
fn two_pushers_cannot_both_take_the_last_place() {
    let outcomes = check(Some(4), &CASTS[..1], |world| {
        world.open_queue();
        world.push(1, None);
        let sent = world.race([|w| w.push(2, Some(2)), |w| w.push(3, Some(2))]).concat();
        assert_eq!(world.drain(), [&[1], &sent[..]].concat());
        sent
    });
    assert_eq!(outcomes, ["[2]", "[3]"]);
}

#[test]
fn a_pop_makes_room_for_one() {
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        world.push(1, None);
        let [first, second, popped] =
            world.race([|w| w.push(2, Some(1)), |w| w.push(3, Some(1)), |w| w.pop(w.consumer)]);
        let rest = world.drain();
        assert_eq!((popped, &rest), (vec![1], &[first, second].concat()));
        rest
    });
    assert_eq!(outcomes, ["[2]", "[3]", "[]"]);
}

fn go_round(world: &World) -> Vec<u32> {
    world.push(1, None);
    pop_and_resend(world)
}

/// Passes the first head, recycles its slot, and sends that as a new message.
fn pop_and_resend(world: &World) -> Vec<u32> {
    let popped = world.pop(world.consumer);
    if world.recycle() {
        world.slot().seal(world.producer);
        world.slot().issue_ticket(SCOPE).unwrap();
        assert!(world.queue().push(ObjectId::new(0, FIRST + 1), None).unwrap());
    }
    popped
}

#[test]
fn a_slow_pusher_is_not_fooled_by_a_recycled_link() {
    let outcomes = check(Some(4), &CASTS[..1], |world| {
        world.open_queue();
        let [_, popped] = world.race([|w| w.push(2, None), go_round]);
        [popped, world.drain()].concat()
    });
    assert_eq!(outcomes, ["[1, 0, 2]", "[1, 2, 0]", "[2, 1, 0]"]);
}

#[test]
fn a_slow_popper_is_not_fooled_by_a_recycled_link() {
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        let [slow, popped] = world.race([|w| w.pop(w.other), go_round]);
        let was_recycled = world.slot().state().generation() > FIRST;
        let sent = if was_recycled { &[0, 1][..] } else { &[1] };
        assert_eq!(sorted(&[&slow, &popped, &world.drain()]), sent);
        slow
    });
    assert_eq!(outcomes, ["[0]", "[1]", "[]"]);
}

#[test]
fn a_link_is_not_recycled_while_a_slow_pusher_leaves_it_as_the_tail() {
    let outcomes = check(Some(4), &CASTS[..1], |world| {
        world.open_queue();
        let [_, popped] = world.race([|w| w.push(1, None), pop_and_resend]);
        [popped, world.drain()].concat()
    });
    assert_eq!(outcomes, ["[1, 0]", "[1]"]);
}

#[test]
fn an_overtaken_popper_still_gets_a_waiting_message() {
    fn overtake(world: &World) -> Vec<u32> {
        let popped = [pop_and_resend(world), world.pop(world.consumer)].concat();
        let passed = world.slot_of(message(1));
        passed.vacate(passed.state());
        popped
    }
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        (1..4).for_each(|slot| _ = world.push(slot, None));
        let [slow, popped] = world.race([|w| w.pop(w.other), overtake]);
        assert_eq!(sorted(&[&slow, &popped]), [1, 2, 3]);
        slow
    });
    assert_eq!(outcomes, ["[1]", "[2]", "[3]"]);
}

#[test]
fn a_dead_pusher_sends_all_or_nothing() {
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        let [sent, popped] = world.race([
            |w| mortal(|| w.push(1, None)).unwrap_or_default(),
            |w| (w.push(2, None), w.pop(w.consumer)).1,
        ]);
        let received = [popped, world.drain()].concat();
        assert!(sent.iter().all(|slot| received.contains(slot)));
        received
    });
    assert_eq!(outcomes, ["[1, 2]", "[2, 1]", "[2]"]);
}

#[test]
fn a_dead_popper_loses_at_most_its_own_message() {
    let outcomes = check(Some(3), &CASTS[..1], |world| {
        world.open_queue();
        world.push(1, None);
        world.push(2, None);
        let [own, popped] = world.race([
            |w| mortal(|| w.pop(w.other)).unwrap_or_default(),
            |w| (w.push(3, None), w.pop(w.consumer)).1,
        ]);
        let received = [popped, world.drain()].concat();
        assert!(own.iter().all(|slot| !received.contains(slot)));
        received
    });
    assert_eq!(outcomes, ["[1, 2, 3]", "[1, 3]", "[2, 3]"]);
}

#[test]
fn sending_a_received_message_elsewhere_leaves_the_length_right() {
    let outcomes = check(EXHAUSTIVE, &CASTS[..1], |world| {
        world.open_queue();
        world.push(1, None);
        world.push(2, None);
        world.pop(world.consumer);
        let forward = |w: &World| {
            assert_eq!(w.slot_of(message(1)).issue_ticket(SCOPE), None);
            Vec::new()
        };
        world.race([forward, |w| w.push(3, Some(1))]);
        world.drain()
    });
    assert_eq!(outcomes, ["[2]"]);
}

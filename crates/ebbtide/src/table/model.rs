//! Model checks of the table, run by `make test-model`.
//!
//! loom only chooses the order of the accesses, which are made on plain atomics and are therefore
//! sequentially consistent. Its own atomics would not do: they weaken `SeqCst`, and its search
//! forgets a load once another thread has loaded the same word, so it misses races with a
//! load-then-swap. Here each access is an update of a loom atomic that stands for the word.
//!
//! That leaves out the weaker ordering of `Shared::write`.

mod holds;
mod members;
mod queue;
mod revoking;
mod spills;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::atomic::Ordering::SeqCst;

use loom::thread::{self, ThreadId};

use super::{GROUP_SLOTS, Hold, MemberId, ObjectId, QUEUE_WORDS, Shared, Slot, Table, Word};

const TABLE_WORDS: usize = Table::word_count(GROUP_SLOTS);
/// The generation of a slot's first object.
const FIRST: u64 = 2;
const SCOPE: ObjectId = ObjectId(7);
/// Member 1 shares the first bank with the keeper. Each part is played from both banks.
const CASTS: [[u16; 3]; 3] = [[1, 2, 3], [2, 1, 3], [2, 3, 1]];

/// How many times one execution may interrupt a thread that could have gone on.
type Preemptions = Option<usize>;
const EXHAUSTIVE: Preemptions = None;

struct Race {
    first_word: usize,
    turns: Vec<loom::sync::atomic::AtomicU8>,
}

struct Killed;

// All of a model's threads are coroutines on the test's own thread.
thread_local! {
    static RACE: RefCell<Option<Rc<Race>>> = const { RefCell::new(None) };
    /// The thread that is to die, and how many accesses it has left.
    static DOOMED: Cell<Option<(ThreadId, usize)>> = const { Cell::new(None) };
    static LIFESPAN: Cell<usize> = const { Cell::new(0) };
    static HAS_KILLED: Cell<bool> = const { Cell::new(false) };
    static OUTCOMES: RefCell<BTreeSet<String>> = const { RefCell::new(BTreeSet::new()) };
}

pub(super) fn before_access(word: &Word) {
    let Some(race) = RACE.with_borrow(Clone::clone) else { return };
    if let Some((doomed, left)) = DOOMED.get()
        && doomed == thread::current().id()
    {
        DOOMED.set(left.checked_sub(1).map(|left| (doomed, left)));
        if left == 0 {
            resume_unwind(Box::new(Killed));
        }
    }
    race.turns[(word.as_ptr() as usize - race.first_word) / 8].fetch_add(0, SeqCst);
}

/// A table of one group, a queue's words, and three members.
#[derive(Clone)]
struct World {
    words: Rc<[Word]>,
    producer: MemberId,
    consumer: MemberId,
    other: MemberId,
}

impl World {
    fn new(cast: [u16; 3]) -> Self {
        let [producer, consumer, other] = cast.map(MemberId);
        let words = (0..TABLE_WORDS + QUEUE_WORDS).map(|_| Word::new(0)).collect();
        let world = Self { words, producer, consumer, other };
        assert!(cast.iter().all(|member| world.table().enrol(MemberId(*member))));
        world
    }

    fn table(&self) -> Table<'_> {
        Table::new(&self.words, GROUP_SLOTS)
    }

    fn slot_of(&self, id: ObjectId) -> Slot<'_> {
        self.table().slot(id.slot()).unwrap()
    }

    /// The slot that most models are about.
    fn slot(&self) -> Slot<'_> {
        self.table().slot(0).unwrap()
    }

    /// Makes a slot's first object, to which `member` has a ref.
    fn put(&self, member: MemberId, index: u32) {
        let slot = self.table().slot(index).unwrap();
        slot.grant(FIRST - 1, 0, false);
        assert!(slot.claim(member, FIRST - 1));
        slot.seal(member);
        slot.release(member, Hold::View);
    }

    /// Makes an object that nobody holds, and that its producer may recycle.
    fn put_and_release(&self) {
        self.put(self.producer, 0);
        self.slot().release(self.producer, Hold::Ref);
    }

    fn recycle(&self) -> bool {
        self.slot().claim(self.producer, FIRST)
    }

    fn vacate(&self) -> bool {
        self.slot().vacate(self.slot().state())
    }

    /// Runs the actors side by side. Outside a race, accesses are not steps of the model.
    fn race<T: 'static, const N: usize>(&self, actors: [fn(&Self) -> T; N]) -> [T; N] {
        let turns = self.words.iter().map(|_| loom::sync::atomic::AtomicU8::new(0)).collect();
        RACE.set(Some(Rc::new(Race { first_word: self.words.as_ptr() as usize, turns })));
        let spawn = |&actor: &fn(&Self) -> T| {
            let world = self.clone();
            thread::spawn(move || actor(&world))
        };
        let others: Vec<_> = actors[1..].iter().map(spawn).collect();
        let mut results = vec![actors[0](self)];
        results.extend(others.into_iter().map(|other| other.join().unwrap()));
        RACE.set(None);
        results.try_into().ok().unwrap()
    }
}

/// `None` if the process died on the way. [`check`] tries a death before each access.
fn mortal<T>(work: impl FnOnce() -> T) -> Option<T> {
    DOOMED.set(Some((thread::current().id(), LIFESPAN.get())));
    let result = catch_unwind(AssertUnwindSafe(work));
    DOOMED.set(None);
    match result {
        Ok(value) => Some(value),
        Err(cause) if cause.is::<Killed>() => {
            HAS_KILLED.set(true);
            None
        }
        Err(cause) => resume_unwind(cause),
    }
}

/// Explores `model`, and returns its distinct results, which show that the races took place.
fn check<T: std::fmt::Debug + 'static>(
    preemptions: Preemptions,
    casts: &[[u16; 3]],
    model: fn(&World) -> T,
) -> Vec<String> {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = preemptions;
    for &cast in casts {
        for lifespan in 0.. {
            LIFESPAN.set(lifespan);
            builder.check(move || {
                let outcome = format!("{:?}", model(&World::new(cast)));
                OUTCOMES.with_borrow_mut(|outcomes| outcomes.insert(outcome));
            });
            if !HAS_KILLED.take() {
                break;
            }
        }
    }
    OUTCOMES.take().into_iter().collect()
}

/// The position of the only actor that succeeded, if any did.
fn sole_winner<const N: usize>(results: [bool; N]) -> Option<usize> {
    assert!(results.iter().filter(|won| **won).count() <= 1, "several won: {results:?}");
    results.iter().position(|won| *won)
}

#[test]
fn the_checker_is_sequentially_consistent() {
    let outcomes = check(EXHAUSTIVE, &CASTS[..1], |world| {
        fn set_then_get(world: &World, own: usize) -> u64 {
            world.words[TABLE_WORDS + own].replace(1);
            world.words[TABLE_WORDS + 1 - own].get()
        }
        world.race([|w| set_then_get(w, 0), |w| set_then_get(w, 1)])
    });
    assert_eq!(outcomes, ["[0, 1]", "[1, 0]", "[1, 1]"]);
}

#[test]
fn the_checker_races_a_load_with_a_load_then_swap() {
    let outcomes = check(EXHAUSTIVE, &CASTS[..1], |world| {
        world.race([
            |w| w.words[TABLE_WORDS].get(),
            |w| w.words[TABLE_WORDS].replace(w.words[TABLE_WORDS].get() + 1),
        ])
    });
    assert_eq!(outcomes, ["[0, 0]", "[1, 0]"]);
}

//! Keeps the books in step with the allocator, and returns what has expired.
//!
//! Ray's calls hold the lock throughout. The sweeper holds it only to choose a slice, and never
//! while it punches.

use alloc::boxed::Box;
use alloc::vec::Vec;
use core::time::Duration;

use ebbtide_retention::{Millis, Retention};
use rustix::time::{ClockId, Timespec, clock_gettime};
use rustix_futex_sync::{Condvar, Mutex, MutexGuard};

use super::doubt::Doubt;
use super::pages::{Extent, Pages};
use super::plasma::{self, Allocation, Allocator, Hooks, Mapping, Request};
use super::status::{self, Figures};
use super::{bus_error, store_file};
use crate::sys::thread;

const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };

enum State {
    /// For the first object, which shows where the store is.
    Waiting {
        fixed_ms: Option<Millis>,
    },
    Acting(Box<Store>),
    /// Stood down, but the kernel has had no room for these pages, which stock would have kept.
    Owing(Mapping, Vec<Extent>),
    Stock,
}

struct Store {
    mapping: Mapping,
    pages: Pages,
    figures: Figures,
    /// An allocation waits for the punch in progress, so no other may begin.
    is_awaited: bool,
    /// An allocation found no memory, which warm pages elsewhere can supply.
    is_short: bool,
}

type Locked = MutexGuard<'static, State>;

static STATE: Mutex<State> = Mutex::new(State::Stock);
static PUNCHED: Condvar = Condvar::new();

pub(super) fn attach(fixed_ms: Option<Millis>) -> Result<(), Doubt> {
    *STATE.lock() = State::Waiting { fixed_ms };
    plasma::patch(Hooks { allocate, free })
}

impl State {
    fn store(&mut self) -> Option<&mut Store> {
        if let Self::Acting(store) = self { Some(store) } else { None }
    }

    /// Backs what it can of the pages that are owed, and says whether none is left.
    fn repay(&mut self) -> bool {
        let Self::Owing(mapping, holes) = self else { return true };
        while let Some(hole) = holes.pop() {
            if store_file::back(mapping, hole.clone(), drop).is_err() {
                holes.push(hole);
                return false;
            }
        }
        *self = Self::Stock;
        true
    }
}

/// `None` sends Ray down its own path for a full store: it evicts, spills, and asks again.
fn allocate(allocator: &Allocator, request: Request) -> Option<Allocation> {
    let mut state = wait_while(STATE.lock(), |pages| pages.may_meet_punch(request.bytes as u64));
    if !state.repay() {
        return None;
    }
    let allocation = match state.store().filter(|store| store.pages.has_returned()) {
        Some(store) => {
            bus_error::allocate(allocator, request, &store.mapping).unwrap_or_else(|_| {
                store.is_short = true;
                None
            })
        }
        None => allocator.allocate(request),
    }?;
    let admitted = admit(&mut state, allocator, &allocation);
    if !admitted.unwrap_or_else(|doubt| stand_down(state, &doubt)) {
        allocator.free(allocation);
        return None;
    }
    Some(allocation)
}

/// Says whether the object's pages are backed. If not, the books no longer have it.
fn admit(state: &mut State, allocator: &Allocator, allocation: &Allocation) -> Result<bool, Doubt> {
    if matches!(state, State::Stock) {
        return Ok(true);
    }
    let Some((mapping, object)) = allocator.locate(allocation)? else { return Ok(true) };
    if let State::Waiting { fixed_ms } = *state {
        let figures = Figures::new(store_file::check(&mapping)?)?;
        let pages = Pages::new(mapping.bytes, Retention::new(fixed_ms));
        if !thread::spawn(sweep) {
            return Err(Doubt::Kernel("start a thread", rustix::io::Errno::AGAIN));
        }
        let store = Store { mapping, pages, figures, is_awaited: false, is_short: false };
        *state = State::Acting(store.into());
    }
    let Some(Store { mapping, pages, is_short, .. }) = state.store() else { return Ok(true) };
    let now = now();
    let has_room = |bytes| store_file::has_room(mapping, bytes);
    let holes = pages.add(&object, now, has_room).ok_or(Doubt::Allocation)?;
    // They would differ if any call went round the virtual table.
    if pages.live_bytes() != allocator.live_bytes() {
        return Err(Doubt::Allocation);
    }
    let back = |hole| store_file::back(mapping, hole, |part| pages.note_backed(part, now));
    let is_backed = holes.into_iter().try_for_each(back).is_ok();
    if !is_backed {
        pages.remove(&object, now);
        *is_short = true;
    }
    Ok(is_backed)
}

fn free(allocator: &Allocator, allocation: Allocation) {
    let mut state = STATE.lock();
    let is_known = state.store().is_none_or(|store| match allocator.locate(&allocation) {
        Ok(place) => place.is_none_or(|(_, object)| store.pages.remove(&object, now())),
        Err(_) => false,
    });
    allocator.free(allocation);
    if !is_known {
        stand_down(state, &Doubt::Allocation);
    }
}

fn wait_while(mut state: Locked, must_wait: impl Fn(&Pages) -> bool) -> Locked {
    while let Some(store) = state.store() {
        store.is_awaited = must_wait(&store.pages);
        if !store.is_awaited {
            break;
        }
        state = PUNCHED.wait(state);
    }
    state
}

/// Leaves the store as a stock Ray would have it, with every page that it ever touched. Says
/// whether those are all backed yet.
fn stand_down(state: Locked, doubt: &Doubt) -> bool {
    let mut state = wait_while(state, Pages::is_punching);
    *state = match &*state {
        State::Acting(store) => State::Owing(store.mapping, store.pages.holes().collect()),
        State::Waiting { .. } => State::Stock,
        State::Owing(..) | State::Stock => return state.repay(),
    };
    status::say(doubt);
    state.repay()
}

fn sweep() {
    let _ = rustix::thread::set_name(c"ebbtide-sweep");
    loop {
        let Some(expired) = STATE.lock().store().map(Store::look) else { return };
        if let Err(doubt) = expired.into_iter().try_for_each(punch) {
            stand_down(STATE.lock(), &doubt);
        }
        let _ = rustix::thread::nanosleep(&TICK);
    }
}

impl Store {
    fn look(&mut self) -> Vec<(Extent, Millis)> {
        self.figures.publish(self.pages.live_bytes(), self.pages.returned_bytes());
        self.pages.expired(now(), core::mem::take(&mut self.is_short))
    }

    fn begin_punch(&mut self, due: &mut Extent, used_at: Millis) -> Option<(Mapping, Extent)> {
        if self.is_awaited {
            return None;
        }
        Some((self.mapping, self.pages.begin_punch(due, used_at)?))
    }
}

fn punch((mut due, used_at): (Extent, Millis)) -> Result<(), Doubt> {
    loop {
        let next = STATE.lock().store().and_then(|store| store.begin_punch(&mut due, used_at));
        let Some((mapping, slice)) = next else { return Ok(()) };
        let outcome = store_file::punch(&mapping, &slice);
        if let Some(store) = STATE.lock().store() {
            store.pages.end_punch();
        }
        PUNCHED.notify_all();
        outcome.map_err(|error| Doubt::Kernel("punch the store", error))?;
    }
}

fn now() -> Millis {
    let time = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
    Millis::try_from(time.as_millis()).unwrap_or(Millis::MAX)
}

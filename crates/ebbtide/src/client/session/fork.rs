//! This process's sessions, and handing their holds to a forked child.
//!
//! Before the fork the parent enrols the child as a member and takes every hold for it, with all
//! sessions locked until the fork is over. The child so holds what it can see from its first
//! instruction. If the fork fails, that member is simply found dead.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::member::Member;
use super::pool::Pool;
use super::state::{Parts, Session};
use crate::Result;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::guards::Guard;
use crate::protocol::Request;
use crate::sys::futex;
use crate::table::Hold;

type Registry = Vec<Weak<Session>>;

static SESSIONS: Mutex<Registry> = Mutex::new(Vec::new());

thread_local! {
    static FORKING: RefCell<Option<Forking>> = const { RefCell::new(None) };
}

struct Forking {
    /// Before `handovers`, so that it is unlocked before any session is dropped.
    _registry: MutexGuard<'static, Registry>,
    handovers: Vec<Handover>,
}

struct Handover {
    /// Borrows from `session`, and so comes before it.
    parts: MutexGuard<'static, Parts>,
    session: Arc<Session>,
    child: Option<Member>,
    /// The holds of calls that are under way, which only the parent finishes.
    confined: Vec<(u32, Hold)>,
}

fn registry() -> MutexGuard<'static, Registry> {
    // Not a `Once`, which a fork could leave running for ever. Hooking twice does no harm.
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    if !IS_HOOKED.load(SeqCst) {
        // SAFETY: the hooks are plain functions of this library, which is never unloaded.
        unsafe { libc::pthread_atfork(Some(prepare), Some(in_parent), Some(in_child)) };
        IS_HOOKED.store(true, SeqCst);
    }
    SESSIONS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn find_in(registry: &Registry, store_id: u64) -> Option<Arc<Session>> {
    registry.iter().filter_map(Weak::upgrade).find(|session| session.store_id() == store_id)
}

pub(super) fn find(store_id: u64) -> Option<Arc<Session>> {
    find_in(&registry(), store_id)
}

/// No thread forks while `join` runs.
pub(super) fn find_or_register(
    store_id: u64,
    join: impl FnOnce() -> Result<Session>,
) -> Result<Arc<Session>> {
    let mut registry = registry();
    if let Some(session) = find_in(&registry, store_id) {
        return Ok(session);
    }
    let session = Arc::new(join()?);
    registry.retain(|session| session.strong_count() > 0);
    registry.push(Arc::downgrade(&session));
    Ok(session)
}

extern "C" fn prepare() {
    if FORKING.try_with(|forking| forking.borrow().is_some()) == Ok(true) {
        return;
    }
    let registry = SESSIONS.lock().unwrap_or_else(PoisonError::into_inner);
    let handovers = registry.iter().filter_map(Weak::upgrade).map(Handover::begin).collect();
    let _ = FORKING
        .try_with(|forking| forking.replace(Some(Forking { _registry: registry, handovers })));
}

extern "C" fn in_parent() {
    finish(Handover::end_in_parent);
}

extern "C" fn in_child() {
    finish(Handover::end_in_child);
}

fn finish(end: fn(&mut Handover)) {
    if let Ok(Some(mut forking)) = FORKING.try_with(RefCell::take) {
        forking.handovers.iter_mut().for_each(end);
    }
}

impl Handover {
    fn begin(session: Arc<Session>) -> Self {
        let (files, table) = (session.files(), session.table());
        if table.free_members().next().is_none() {
            let _frees_the_dead = session.call(&Request::Probe, Deadline::now());
        }
        // SAFETY: the guard is stored beside the `Arc` that owns its mutex, and is dropped first.
        let mut guard = unsafe {
            std::mem::transmute::<MutexGuard<'_, Parts>, MutexGuard<'static, Parts>>(session.lock())
        };
        let parts = &mut *guard;
        if Guard::ForkPrivatePages.is_on() {
            parts.exposures.before_fork(parts.files.arena.get().ok());
        }
        let confined = parts.holdings.set_aside_confined();
        parts.pins.before_fork(|slot| parts.holdings.entry(slot).has(Hold::View));
        let enrol = |_| Member::enrol(table, files?.table.get().context("use the table")?);
        let child = parts.member_id().and_then(enrol).ok().filter(|child| {
            let mut is_backed = true;
            parts.holdings.for_each(|slot, _, _| {
                is_backed &= table.slot(slot).is_none_or(|s| s.back_holds(child.id, futex::back));
            });
            is_backed
        });
        match &child {
            Some(child) => parts.holdings.for_each(|slot, hold, _| {
                let slot = table.slot(slot).filter(|_| Guard::ForkSharesHolds.is_on());
                slot.inspect(|slot| slot.share(child.id, hold));
            }),
            // With no record of its own, the child is covered by ours: what is held now stays
            // held until both have gone.
            None => {
                parts.holdings.for_each(|_, hold, holding| {
                    holding.add(hold);
                    holding.covers_a_child = true;
                });
                parts.member.as_ref().inspect(|member| _ = member.presence.set_inherited(true));
            }
        }
        Self { parts: guard, session, child, confined }
    }

    fn end_in_parent(&mut self) {
        let parts = &mut *self.parts;
        parts.exposures.after_fork_in_parent();
        parts.pins.after_fork_in_parent();
        parts.holdings.restore_confined(std::mem::take(&mut self.confined));
        if self.child.take().is_none() {
            parts.member.as_ref().inspect(|member| _ = member.presence.set_inherited(false));
        }
    }

    fn end_in_child(&mut self) {
        let (parts, table) = (&mut *self.parts, self.session.table());
        let parent = std::mem::replace(&mut parts.member, self.child.take());
        if let (Some(parent), Some(child)) = (&parent, &parts.member) {
            child.settle(table, &table.description(parent.id).1);
        }
        // The parent's page is either not mapped here, or is what covers us.
        std::mem::forget(parent);
        if Guard::ForkPrivatePages.is_on() {
            parts.exposures.after_fork_in_child();
        }
        parts.pins.after_fork_in_child();
        parts.holdings.forget_blocks();
        parts.pool = Pool::default();
        if Guard::ForkConnections.is_on() {
            parts.links.close_idle();
        }
        parts.headroom = None;
        parts.lineage += 1;
    }
}

//! Scopes, which bound the lives of tickets.

use std::ops::Range;
use std::sync::Arc;

use super::reference::Ref;
use super::session::{Held, Session, return_spare_blocks, unexpected};
use super::ticket::Ticket;
use crate::deadline::Deadline;
use crate::protocol::{Nonce, Reply, Request};
use crate::sys::process::ProcessId;
use crate::table::{GROUP_SLOTS, Hold, ObjectId, SEGMENT_SLOTS, Stay};
use crate::units::to_usize;
use crate::{Error, Result, sys};

/// Open as long as anything holds it. It is an object with no block, so it is inherited, sent
/// and freed like any other.
#[derive(Clone, Debug)]
pub struct Scope(pub Ref);

fn call_for_object(
    session: &Session,
    request: &Request,
    deadline: Deadline<'_>,
) -> Result<ObjectId> {
    match session.call(request, deadline)? {
        Reply::Object(Some(id)) => Ok(id),
        other => Err(unexpected(&other)),
    }
}

impl Scope {
    /// A new one.
    pub fn open(session: &Arc<Session>, deadline: Deadline<'_>) -> Result<Self> {
        loop {
            let member = session.lock().member_id()?.index();
            let granted = call_for_object(session, &Request::OpenScope { member }, deadline)?;
            if let Some(draft) = Held::claim(session, granted, 0)? {
                let sealed = draft.seal(&mut session.lock());
                return sealed.map(|held| Self(Ref(held)));
            }
            deadline.check()?;
        }
    }

    /// One that another process holds. This needs no keeper.
    pub fn attach(session: &Arc<Session>, id: ObjectId) -> Result<Self> {
        Held::take(session, id, Hold::Ref).map(|held| Self(Ref(held)))
    }

    /// The same one for all who know `key`.
    pub fn with_key(session: &Arc<Session>, key: Nonce, deadline: Deadline<'_>) -> Result<Self> {
        Self::ask(session, &Request::JobScope { job: key, root: ProcessId::NOBODY }, deadline)
    }

    /// The job's, which the session holds from the first call on.
    pub fn of_job(session: &Arc<Session>, deadline: Deadline<'_>) -> Result<Self> {
        let known = session.lock().job_scope;
        if let Some(id) = known {
            return Self::attach(session, id);
        }
        let scope = Self::ask(session, &session.job.scope_request(), deadline)?;
        let mut parts = session.lock();
        if parts.job_scope.replace(scope.0.id()) != Some(scope.0.id()) {
            scope.0.0.keep(&mut parts);
        }
        drop(parts);
        Ok(scope)
    }

    pub(super) fn ask(
        session: &Arc<Session>,
        request: &Request,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        loop {
            match Self::attach(session, call_for_object(session, request, deadline)?) {
                Err(Error::ObjectGone(_)) => deadline.check()?,
                scope => return scope,
            }
        }
    }

    /// Whether the process `pid` holds it, and so has the store's files.
    pub fn is_held_by(&self, pid: u32) -> bool {
        let (session, id) = (self.0.session(), self.0.id());
        let is_it = |member| session.table().pid(member) == pid;
        session.slot(id).is_ok_and(|slot| slot.holders().any(is_it))
    }

    /// Whether a ticket of this scope lies in the slot that `object` has or had.
    pub fn has_ticket_at(&self, object: ObjectId) -> bool {
        let slot = self.0.session().table().backed_slot(object.slot());
        slot.is_some_and(|slot| slot.has_ticket_in(self.0.id()))
    }

    /// For a store whose keeper has died: gives back what this process would have recycled.
    /// Returns whether more may be left to give back, or a message is still in transit.
    pub fn wind_down(&self) -> bool {
        let session = self.0.session();
        let has_more = return_spare_blocks(session);
        let Ok(files) = session.files() else { return true };
        let (table, Ok(file)) = (session.table(), files.table.get()) else { return true };
        // Reading a hole would back it.
        let has_data =
            |slots| table.byte_ranges(slots).next().is_some_and(|b| sys::has_data(file, &b));
        let own = self.0.id().slot();
        let runs = |slots: Range<u32>, step: u32| {
            slots.step_by(to_usize(step.into())).map(move |s| s..s + step)
        };
        let mut slots = runs(0..table.slot_count(), SEGMENT_SLOTS)
            .filter(|segment| has_data(segment.start..segment.end.min(table.slot_count())))
            .flat_map(|segment| runs(segment, GROUP_SLOTS))
            .filter(|group| group.end <= table.slot_count() && has_data(group.clone()))
            .flatten();
        let has_ours = |index| table.slot(index).is_none_or(|slot| slot.has_ticket_in(self.0.id()));
        // A kernel that finds no data at the scope's own slot cannot be believed.
        has_more || !has_data(own..own + 1) || slots.any(has_ours)
    }

    /// Asks the keeper only if the object is in transit already.
    #[inline]
    pub fn issue(&self, object: &Ref, stay: Stay, deadline: Deadline<'_>) -> Result<Ticket> {
        let (session, scope) = (self.0.session(), self.0.id());
        object.check_is_in(session)?;
        let object = object.id();
        let slot = session.slot(object)?;
        if let Some(serial) = slot.issue_ticket_to(stay, scope) {
            // A store that ends takes back what has only refs, so the sender must go another way.
            // Nor does a dead store get a message once it may have been found to have none.
            let is_late = stay == Stay::InMemory && session.check_keeper().is_err();
            if is_late || !slot.state().is_sealed(object.generation()) {
                slot.redeem_ticket(serial);
                return Err(Error::keeper_died());
            }
            return Ok(Ticket { object, kept_under: ObjectId(0), serial });
        }
        match session.call(&Request::IssueTicket { object, scope }, deadline)? {
            Reply::Serial(serial) => Ok(Ticket { object, kept_under: scope, serial }),
            other => Err(unexpected(&other)),
        }
    }
}

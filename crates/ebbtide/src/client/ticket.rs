//! Objects in transit. A ticket holds its object until it is redeemed or its scope ends, so the
//! sender may exit before the receiver reads, and what is never read does not leak.

use std::sync::Arc;

use super::link::unexpected;
use super::restore::is_passing;
use super::{Object, Ref, Session};
use crate::deadline::Deadline;
use crate::guards::Guard;
use crate::protocol::{Reply, Request};
use crate::table::{Hold, ObjectId};
use crate::{Error, Result};

/// Open as long as anything holds it. It is an object with no block, so it is inherited, sent
/// and freed like any other.
#[derive(Clone, Debug)]
pub struct Scope(pub Ref);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    object: ObjectId,
    /// Zero for a ticket in the object's own slot; otherwise the keeper has it, under this scope.
    kept_under: ObjectId,
    serial: u64,
}

impl Ticket {
    pub const BYTES: usize = 24;

    pub fn object(self) -> ObjectId {
        self.object
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!([self.object.0, self.kept_under.0, self.serial])
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = <[u8; Self::BYTES]>::try_from(bytes)
            .map_err(|_| Error::Protocol("not a ticket".into()))?;
        let [object, kept_under, serial]: [u64; 3] = zerocopy::transmute!(bytes);
        Ok(Self { object: ObjectId(object), kept_under: ObjectId(kept_under), serial })
    }
}

impl Session {
    pub fn open_scope(self: &Arc<Self>, deadline: Deadline<'_>) -> Result<Scope> {
        loop {
            let member = self.lock().member_id()?.index();
            let granted = self.call_for_object(&Request::OpenScope { member }, deadline)?;
            self.back_holds(granted)?;
            if let Some(draft) = self.claim(granted, 0) {
                let sealed = draft.seal(&mut self.lock());
                return sealed.map(|held| Scope(Ref(held)));
            }
            deadline.check()?;
        }
    }

    pub fn job_scope(self: &Arc<Self>, deadline: Deadline<'_>) -> Result<Scope> {
        loop {
            let known = self.lock().job_scope;
            let id = match known {
                Some(id) => id,
                None => self.call_for_object(&self.job.scope_request(), deadline)?,
            };
            match self.take(id, Hold::Ref) {
                Err(Error::ObjectGone(_)) if known.is_none() => deadline.check()?,
                Err(error) => return Err(error),
                Ok(held) => {
                    let mut local = self.lock();
                    if local.job_scope.replace(id) != Some(id) {
                        local.holdings.entry(id.slot()).add(Hold::Ref);
                    }
                    return Ok(Scope(Ref(held)));
                }
            }
        }
    }

    fn call_for_object(&self, request: &Request, deadline: Deadline<'_>) -> Result<ObjectId> {
        match self.call(request, deadline)? {
            Reply::Object(Some(id)) => Ok(id),
            other => Err(unexpected(&other)),
        }
    }

    /// Works for as long as the object lives, also after the ticket has been used.
    pub fn redeem(self: &Arc<Self>, ticket: Ticket, deadline: Deadline<'_>) -> Result<Ref> {
        if Guard::TakeBeforeDrop.is_off() {
            self.cancel(ticket, deadline)?;
        }
        let held = self.take(ticket.object, Hold::Ref)?;
        self.cancel(ticket, deadline).map(|_was_first| Ref(held))
    }

    /// For a message, which has one receiver. Unless that was spilled, it works even if the
    /// keeper has died meanwhile.
    #[inline]
    pub fn redeem_once(self: &Arc<Self>, ticket: Ticket, deadline: Deadline<'_>) -> Result<Object> {
        match Object::fetch_message(self.take(ticket.object, Hold::View)?, deadline) {
            Err(error) if is_passing(&error) => Err(error),
            message => self.accept_once(ticket, message, deadline),
        }
    }

    /// Never waits for the disk, so it leaves a spilled message to [`Self::redeem_once`].
    #[inline]
    pub fn try_redeem_once(self: &Arc<Self>, ticket: Ticket) -> Result<Option<Object>> {
        let message = Object::if_in_memory(self.take(ticket.object, Hold::View)?).transpose();
        let accept = |message| self.accept_once(ticket, message, Deadline::new(None, &|| false));
        message.map(accept).transpose()
    }

    /// Uses up the ticket of a message that has been fetched, or that never can be.
    #[inline]
    pub(super) fn accept_once(
        &self,
        ticket: Ticket,
        message: Result<Object>,
        deadline: Deadline<'_>,
    ) -> Result<Object> {
        match self.cancel(ticket, deadline)? {
            true => message,
            false => Err(Error::ObjectGone("the message has been received already".into())),
        }
    }

    /// Returns whether the ticket was still valid.
    #[inline]
    fn cancel(&self, ticket: Ticket, deadline: Deadline<'_>) -> Result<bool> {
        match ticket.kept_under {
            ObjectId(0) => Ok(self.slot(ticket.object)?.redeem_ticket(ticket.serial)),
            scope => self
                .call_for_done(&Request::RedeemTicket { scope, serial: ticket.serial }, deadline),
        }
    }
}

impl Scope {
    /// Asks the keeper only if the object is in transit already.
    #[inline]
    pub fn issue(&self, object: &Ref, deadline: Deadline<'_>) -> Result<Ticket> {
        let (session, scope) = (self.0.session(), self.0.id());
        session.check_own(object)?;
        let object = object.id();
        let slot = session.slot(object)?;
        if let Some(serial) = slot.issue_ticket(scope) {
            // A store that ends takes back what has only refs, so the sender must go another way.
            if !slot.state().is_sealed(object.generation()) {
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

//! Objects in transit. A ticket holds its object until it is redeemed or its scope ends, so the
//! sender may exit before the receiver reads, and what is never read does not leak.

use std::sync::Arc;

use super::reference::Ref;
use super::session::{Held, Room, Session, Side, is_passing};
use super::view::Object;
use crate::deadline::Deadline;
use crate::guards::Guard;
use crate::protocol::Request;
use crate::table::{Hold, ObjectId};
use crate::{Error, Result};

/// A hold that can be written down and sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket {
    pub(super) object: ObjectId,
    /// Zero for a ticket in the object's own slot; otherwise the keeper has it, under this scope.
    pub(super) kept_under: ObjectId,
    pub(super) serial: u64,
}

pub(super) fn received_already() -> Error {
    Error::ObjectGone("the message has been received already".into())
}

impl Ticket {
    /// The length of [`Self::to_bytes`].
    pub const BYTES: usize = 24;

    /// One that holds nothing, for an object that its sender keeps alive.
    pub fn without_hold(object: &Ref) -> Self {
        Self { object: object.id(), kept_under: ObjectId(0), serial: 0 }
    }

    /// What it holds.
    pub fn object(self) -> ObjectId {
        self.object
    }

    /// For a pipe.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        zerocopy::transmute!([self.object.0, self.kept_under.0, self.serial])
    }

    /// The reverse of [`Self::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let bytes = <[u8; Self::BYTES]>::try_from(bytes)
            .map_err(|_| Error::Protocol("not a ticket".into()))?;
        let [object, kept_under, serial]: [u64; 3] = zerocopy::transmute!(bytes);
        Ok(Self { object: ObjectId(object), kept_under: ObjectId(kept_under), serial })
    }

    /// Works for as long as the object lives, also after the ticket has been used.
    pub fn redeem(self, session: &Arc<Session>) -> Result<Ref> {
        if Guard::TakeBeforeDrop.is_off() {
            self.discard(session);
        }
        let held = Held::take(session, self.object, Hold::Ref)?;
        self.discard(session);
        Ok(Ref(held))
    }

    /// As [`Self::redeem`], for one of several who will read the object.
    pub fn read(self, session: &Arc<Session>, deadline: Deadline<'_>) -> Result<Object> {
        Object::read_by_id(session, self.object, deadline).inspect(|_| self.discard(session))
    }

    fn discard(self, session: &Session) {
        match self.kept_under {
            ObjectId(0) => {
                _ = session.slot(self.object).map(|slot| slot.redeem_ticket(self.serial))
            }
            scope => session.post(&Request::RedeemTicket { scope, serial: self.serial }),
        }
    }

    /// For a message, which has one receiver. Unless that was spilled, it needs no keeper.
    pub fn receive(self, session: &Arc<Session>, deadline: Deadline<'_>) -> Result<Object> {
        let held = Held::view(session, self.object, Side::Writable)?;
        match Object::fetch(held, Side::Writable, Room::OrCopy, deadline) {
            Err(error) if is_passing(&error) => Err(error),
            message => self.use_up(session, deadline).and(message),
        }
    }

    /// Never waits for the disk, so it leaves a spilled message to [`Self::receive`].
    #[inline]
    pub fn try_receive(self, session: &Arc<Session>) -> Result<Option<Object>> {
        let held = Held::view(session, self.object, Side::Writable)?;
        if held.is_spilled() {
            return Ok(None);
        }
        let message = Object::in_arena(held, Side::Writable)?;
        self.use_up(session, Deadline::never()).map(|()| Some(message))
    }

    /// For a message that has been fetched, or that never can be.
    #[inline]
    pub(super) fn use_up(self, session: &Session, deadline: Deadline<'_>) -> Result<()> {
        let was_valid = match self.kept_under {
            ObjectId(0) => session.slot(self.object)?.redeem_ticket(self.serial),
            scope => session
                .call_for_done(&Request::RedeemTicket { scope, serial: self.serial }, deadline)?,
        };
        was_valid.then_some(()).ok_or_else(received_already)
    }
}

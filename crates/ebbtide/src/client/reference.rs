//! Refs, which keep objects alive.

use std::sync::Arc;

use super::session::{Held, Session};
use crate::table::{Hold, ObjectId};
use crate::{Error, Result};

/// Keeps an object alive. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ref(pub(super) Held);

#[doc(hidden)]
impl Ref {
    /// A ref from a bare id, provided that something still holds the object.
    pub fn revive(session: &Arc<Session>, id: ObjectId) -> Result<Self> {
        session.check_keeper()?;
        {
            // The lock keeps this member to one mark at a time.
            let parts = session.lock();
            session.slot(id)?.retire(parts.member_id()?, id.generation());
        }
        Held::take(session, id, Hold::Ref).map(Self)
    }

    #[inline]
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.0.session
    }

    #[inline]
    pub(super) fn check_is_in(&self, session: &Session) -> Result<()> {
        match self.session().store_id() == session.store_id() {
            true => Ok(()),
            false => Err(Error::ObjectGone(format!(
                "the ref belongs to another store ({}), and this one is {}",
                self.session().address(),
                session.address()
            ))),
        }
    }
}

impl PartialEq for Ref {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && self.session().store_id() == other.session().store_id()
    }
}

impl Eq for Ref {}

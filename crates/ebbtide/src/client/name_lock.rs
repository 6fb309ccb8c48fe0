//! Letting one thread of one process at a time make a named object.
//!
//! The lock is like a member's own, on a byte that the name chooses. So it ends the moment that
//! its process dies, and no forked child prolongs it.

use std::sync::Arc;
use std::time::Duration;

use super::names::Names;
use super::reference::Ref;
use super::session::Session;
use crate::Result;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::protocol::check_name;
use crate::sys::Presence;

/// While it lasts, no other thread or process has the lock for the same name.
#[derive(Debug)]
pub struct NameLock {
    session: Arc<Session>,
    lock: Option<Presence>,
    lineage: u32,
}

/// What came of waiting for a name.
#[derive(Debug)]
pub enum Awaited {
    /// It exists.
    Found(Ref),
    /// It is missing, and it falls to the caller to make it.
    Locked(NameLock),
    /// Another is still making it.
    TimedOut,
}

impl NameLock {
    /// Waits until the name exists or its lock is free.
    pub fn or_object(
        session: &Arc<Session>,
        name: &str,
        deadline: Deadline<'_>,
    ) -> Result<Awaited> {
        check_name(name)?;
        loop {
            // Before looking, since the last to have the lock may just have made the name.
            let lock = Self::try_new(session, name)?;
            let wait = if lock.is_some() { Duration::ZERO } else { deadline.slice() };
            match (Names(session).lookup_until(name, deadline.within(wait), deadline)?, lock) {
                (Some(object), _) => return Ok(Awaited::Found(object)),
                (None, Some(lock)) => return Ok(Awaited::Locked(lock)),
                (None, None) if deadline.is_over() => return Ok(Awaited::TimedOut),
                (None, None) => deadline.check()?,
            }
        }
    }

    fn try_new(session: &Arc<Session>, name: &str) -> Result<Option<Self>> {
        let mut digest = [0; 8];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut digest);
        // Far past the members' bytes. Two names with one digest would merely take turns.
        let byte = u64::from_le_bytes(digest) >> 3 | 1 << 61;
        let files = session.files()?;
        // No thread forks while this is held.
        let parts = session.lock();
        let claim = |table| Presence::claim(table, [byte].into_iter(), |_| true);
        let Some((_, lock)) = files.table.get().and_then(claim).context("lock a name")? else {
            return Ok(None);
        };
        lock.set_inherited(false).context("lock a name")?;
        Ok(Some(Self { session: session.clone(), lock: Some(lock), lineage: parts.lineage }))
    }
}

impl Drop for NameLock {
    fn drop(&mut self) {
        if self.lineage != self.session.lock().lineage {
            // A forked child does not have the mapping, and may have another in its place.
            std::mem::forget(self.lock.take());
        }
    }
}

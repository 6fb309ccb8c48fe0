//! Taking turns at making a named object.
//!
//! A turn is a lock like a member's own, on a byte that the name chooses. So it ends the moment
//! that its process dies, and no forked child prolongs it.

use std::sync::Arc;

use super::{Ref, Session};
use crate::Result;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::protocol::check_name;
use crate::sys::Presence;

/// While it lasts, no other thread or process has the turn for the same name.
#[derive(Debug)]
pub struct Turn {
    session: Arc<Session>,
    lock: Option<Presence>,
    lineage: u32,
}

#[derive(Debug)]
pub enum Awaited {
    Found(Ref),
    /// The name is missing, and it falls to the caller to make it.
    Turn(Turn),
    TimedOut,
}

impl Session {
    pub fn await_name_or_turn(
        self: &Arc<Self>,
        name: &str,
        deadline: Deadline<'_>,
    ) -> Result<Awaited> {
        check_name(name)?;
        loop {
            // Before looking, since the last to have the turn may just have made the name.
            let turn = self.try_turn(name)?;
            let wait = if turn.is_some() { Default::default() } else { deadline.slice() };
            match (self.lookup(name, deadline.within(wait))?, turn) {
                (Some(object), _) => return Ok(Awaited::Found(object)),
                (None, Some(turn)) => return Ok(Awaited::Turn(turn)),
                (None, None) if deadline.is_over() => return Ok(Awaited::TimedOut),
                (None, None) => deadline.check()?,
            }
        }
    }

    fn try_turn(self: &Arc<Self>, name: &str) -> Result<Option<Turn>> {
        let mut digest = [0; 8];
        blake3::Hasher::new().update(name.as_bytes()).finalize_xof().fill(&mut digest);
        // Far past the members' bytes. Two names with one digest would merely take turns.
        let byte = u64::from_le_bytes(digest) >> 3 | 1 << 61;
        let files = self.files()?;
        // No thread forks while this is held.
        let local = self.lock();
        let lock = files
            .table
            .get()
            .and_then(|table| Presence::claim(table, [byte].into_iter(), |_| true));
        let Some((_, lock)) = lock.context("lock a name")? else { return Ok(None) };
        lock.set_inherited(false).context("lock a name")?;
        Ok(Some(Turn { session: self.clone(), lock: Some(lock), lineage: local.lineage }))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        if self.lineage != self.session.lock().lineage {
            // A forked child does not have the mapping, and may have another in its place.
            std::mem::forget(self.lock.take());
        }
    }
}

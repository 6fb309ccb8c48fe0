//! A process's record in the table, and the lock that says that it is alive.

use std::os::fd::BorrowedFd;

use crate::error::Context;
use crate::sys::{Presence, futex};
use crate::table::{MAX_MEMBERS, MemberId, Table};
use crate::{Error, Full, Limit, Result};

#[derive(Debug)]
pub(super) struct Member {
    pub id: MemberId,
    pub presence: Presence,
}

impl Member {
    /// The caller keeps other threads from forking, or a child could inherit the lock.
    pub(super) fn enrol(table: Table<'_>, table_fd: BorrowedFd<'_>) -> Result<Self> {
        let mut is_backed = true;
        let free = table.free_members().map_while(|id| {
            is_backed = table.back_next_record(id, futex::back);
            is_backed.then_some(id.index())
        });
        let enrol = |index| MemberId::new(index).is_some_and(|id| table.enrol(id));
        let claimed =
            Presence::claim(table_fd, free, enrol).context("join the store through /proc")?;
        if !is_backed {
            return Err(Error::table_refused());
        }
        let member = claimed
            .and_then(|(index, presence)| Some(Self { id: MemberId::new(index)?, presence }));
        member.ok_or_else(|| Full::new(Limit::Members { count: MAX_MEMBERS - 1 }).into())
    }

    /// Makes the membership this process's own.
    pub(super) fn settle(&self, table: Table<'_>, label: &str) {
        // If this fails, children delay the keeper's noticing our death, and nothing worse.
        let _ = self.presence.set_inherited(false);
        table.describe(self.id, std::process::id(), label);
    }
}

#[cold]
pub(super) fn left_out_by_fork() -> Error {
    Full::new(Limit::Fork { count: MAX_MEMBERS - 1 }).into()
}

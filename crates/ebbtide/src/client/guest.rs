//! Receiving in a process that cannot join the store, for want of descriptors, member records or
//! address space.
//!
//! It can take no hold, so it copies the object, and then checks that the block was not reused
//! meanwhile. It needs one descriptor at a time, or none if it has inherited the store's.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use super::session::{Locator, StoreFile, find_session};
use super::ticket::Ticket;
use super::view::{Memory, Object};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::format::AlignedBytes;
use crate::sys::{self, GrowingWords};
use crate::table::{MAX_SLOTS, ObjectId, Table};
use crate::{Error, Result};

impl Ticket {
    /// Copies the object to the heap and uses the ticket up.
    pub fn copy_as_guest(self, store: &Locator) -> Result<Object> {
        let slots = store.welcome.slots.min(MAX_SLOTS);
        let sizes = [Table::first_word_count(slots), Table::word_count(slots)];
        let [first_bytes, all_bytes] = sizes.map(|words| words as u64 * 8);
        let words =
            with_file(store, StoreFile::Table, |fd| GrowingWords::map(fd, first_bytes, all_bytes))?;
        let table = Table::growing(&words, slots);
        let slot = table.backed_slot(self.object.slot()).ok_or_else(Error::object_gone)?;
        let check = || {
            let state = slot.state();
            let is_there = state.is_sealed(self.object.generation()) && !state.is_spilled();
            is_there.then_some(()).ok_or_else(Error::object_gone)
        };
        check()?;
        let (offset, len) = (slot.offset(), slot.len().min(store.welcome.arena_bytes));
        let mut copy = AlignedBytes::zeroed(len).context("copy a message")?;
        with_file(store, StoreFile::Arena, |fd| sys::read_exact_at(fd, &mut copy, offset))?;
        check()?;
        if self.kept_under == ObjectId(0) && slot.redeem_ticket(self.serial) {
            table.mark_dirty(self.object.slot());
        }
        Ok(Object(Memory::Copied(copy.into(), None)))
    }
}

fn with_file<T>(
    store: &Locator,
    file: StoreFile,
    work: impl FnOnce(BorrowedFd<'_>) -> io::Result<T>,
) -> Result<T> {
    let action = "read a message without joining the store";
    let files = match find_session(store.welcome.store_id).map(|session| session.files()) {
        Some(Ok(files)) => files,
        _ => match store.open_from_holder(file) {
            Ok(fd) => return work(fd.as_fd()).context(action),
            Err(_) => store.dial(Deadline::never())?.1.into(),
        },
    };
    let fd = match file {
        StoreFile::Arena => &files.arena,
        StoreFile::Table => &files.table,
    };
    fd.get().and_then(work).context(action)
}

//! Reading an object that has been spilled.

use std::sync::Arc;

use super::link::unexpected;
use super::session::Held;
use super::{Object, Session};
use crate::deadline::Deadline;
use crate::guards::Guard;
use crate::protocol::{
    BLOCK_ALIGNMENT, DiskFault, Limit, Refusal, Reply, Request, Shortage, checksum,
};
use crate::table::ObjectId;
use crate::{Error, Full, Result};

impl Session {
    pub fn can_spill(&self) -> bool {
        self.welcome.spills
    }

    /// Only under a view does `false` stay so.
    #[inline]
    pub(super) fn is_spilled(&self, id: ObjectId) -> bool {
        Guard::SpillFlag.is_on()
            && self.welcome.spills
            && self.slot(id).is_ok_and(|slot| slot.state().is_spilled())
    }
}

impl Object {
    /// `held` is a view. `None` if the object would have to come back from disk.
    #[inline]
    pub(super) fn if_in_memory(held: Held) -> Result<Option<Self>> {
        if held.session.is_spilled(held.id) { Ok(None) } else { Self::new(held).map(Some) }
    }

    /// `held` is a view, which keeps the object in memory once it is there.
    #[inline]
    pub(super) fn fetch<'a>(held: Held, deadline: impl FnOnce() -> Deadline<'a>) -> Result<Self> {
        match held.session.is_spilled(held.id) {
            true => restore(held, deadline(), is_lasting),
            false => Self::new(held),
        }
    }

    /// A message is copied out rather than wait for a full store: what fills that may be the rest
    /// of its queue or its own other parts, and a pipe cannot give it again.
    #[inline]
    pub(super) fn fetch_message(held: Held, deadline: Deadline<'_>) -> Result<Self> {
        match held.session.is_spilled(held.id) {
            true => restore(held, deadline.for_room(), |_| true),
            false => Self::new(held),
        }
    }
}

/// Whether a shortage would outlast the dropping of every view.
fn is_lasting(shortage: &Shortage) -> bool {
    let is_disk_stuck = shortage.disk.is_some_and(|fault| fault != DiskFault::Busy);
    is_disk_stuck || shortage.hopeless || !shortage.limit.is_on_memory()
}

/// `calls_for_copy` says at which of the store's shortages to use this process's own memory.
#[cold]
fn restore(
    held: Held,
    deadline: Deadline<'_>,
    calls_for_copy: fn(&Shortage) -> bool,
) -> Result<Object> {
    let (session, object) = (&held.session, held.id);
    let mut draft: Option<Held> = None;
    while session.is_spilled(object) {
        let request = Request::Restore { object, into: draft.as_ref().map(|draft| draft.id) };
        match (session.call(&request, deadline)?, draft.take()) {
            (Reply::Done(true), _) if session.is_spilled(object) => {
                return Err(Error::Protocol("the store's table is damaged".into()));
            }
            (Reply::Done(_), _) => {}
            (Reply::Spilled { bytes, checksum }, None) => {
                draft = block_for(&held, bytes, deadline, calls_for_copy)?;
                if draft.is_none()
                    && session.is_spilled(object)
                    && let Some(copy) = copy_out(&held, bytes, checksum, deadline)?
                {
                    return Ok(copy);
                }
            }
            (other, _) => return Err(unexpected(&other)),
        }
        deadline.check()?;
    }
    Object::new(held)
}

/// `None` if another reader has brought the object back, or a shortage calls for a copy.
fn block_for(
    held: &Held,
    bytes: u64,
    deadline: Deadline<'_>,
    calls_for_copy: fn(&Shortage) -> bool,
) -> Result<Option<Held>> {
    let session = &held.session;
    let is_in_vain = |shortage: &Shortage| {
        (shortage.limit != Limit::Headroom && calls_for_copy(shortage))
            || !session.is_spilled(held.id)
    };
    match session.recycle_block(bytes)? {
        Some(block) => Ok(Some(block)),
        None => session.request_block_unless(bytes, deadline, Some(&is_in_vain)),
    }
}

/// Reads an object into this process's own memory. `None` if it has moved meanwhile.
fn copy_out(held: &Held, bytes: u64, sum: u64, deadline: Deadline<'_>) -> Result<Option<Object>> {
    let session = &held.session;
    let mut copy = Vec::<u8>::new();
    let room_bytes = bytes.saturating_add(BLOCK_ALIGNMENT);
    if session.free_bytes()? < room_bytes || copy.try_reserve_exact(room_bytes as usize).is_err() {
        return Err(Full::new(Limit::Process).wanting(bytes).into());
    }
    let start = copy.as_ptr().align_offset(BLOCK_ALIGNMENT as usize);
    copy.resize(start, 0);
    while let at = (copy.len() - start) as u64
        && at < bytes
    {
        match session.call(&Request::ReadSpilled { object: held.id, at }, deadline)? {
            Reply::Bytes(piece) if !piece.is_empty() => copy.extend(piece),
            Reply::Done(false) => return Ok(None),
            other => return Err(unexpected(&other)),
        }
        deadline.check()?;
    }
    if checksum(&copy[start..], 0) != sum {
        let is_damaged = session.is_spilled(held.id);
        return if is_damaged {
            Err(Refusal::Unreadable(DiskFault::Damaged).into())
        } else {
            Ok(None)
        };
    }
    let extent = start as u64..start as u64 + session.slot(held.id)?.len().min(bytes);
    Ok(Some(Object { held: held.clone(), extent, copy: Some(Arc::new(copy)) }))
}

/// Whether the object is still there for another try.
pub(super) fn is_passing(error: &Error) -> bool {
    !matches!(error, Error::ObjectGone(_) | Error::Protocol(_))
}

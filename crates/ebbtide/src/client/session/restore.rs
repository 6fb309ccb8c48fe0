//! Reading an object that has been spilled.

use super::grants::{read_headroom, recycle_block, request_block_unless};
use super::held::Held;
use super::link::unexpected;
use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
use crate::format::AlignedBytes;
use crate::protocol::{DiskFault, Limit, Refusal, Reply, Request, Shortage, checksum};
use crate::{Error, Full, Result};

/// What to do if the store has no room for the object.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Room {
    /// Wait, unless the shortage would outlast the dropping of every view.
    Await,
    /// Copy it to this process's own memory. What fills the store may be the rest of a message's
    /// queue, or its own other parts.
    OrCopy,
}

impl Room {
    fn calls_for_copy(self, shortage: &Shortage) -> bool {
        let is_disk_stuck = shortage.disk.is_some_and(|fault| fault != DiskFault::Busy);
        let is_lasting = is_disk_stuck || shortage.hopeless || !shortage.limit.is_on_memory();
        shortage.limit != Limit::Headroom && (self == Self::OrCopy || is_lasting)
    }
}

pub(crate) enum Restored {
    InArena,
    Copied(AlignedBytes),
}

/// `held` is a view, which keeps the object in memory once it is there.
#[cold]
pub(crate) fn restore(
    mut held: Held,
    room: Room,
    deadline: Deadline<'_>,
) -> Result<(Held, Restored)> {
    let session = held.session.clone();
    held.confine(&mut session.lock());
    // A receiver's deadline is for the message to arrive, and it has.
    let for_room = if room == Room::OrCopy { deadline.within(DEFAULT_TIMEOUT) } else { deadline };
    let restored = bring_back(&held, room, for_room, deadline)?;
    held.hand_out(&mut session.lock())?;
    Ok((held, restored))
}

fn bring_back(
    held: &Held,
    room: Room,
    for_room: Deadline<'_>,
    deadline: Deadline<'_>,
) -> Result<Restored> {
    let session = &held.session;
    let mut draft: Option<Held> = None;
    while held.is_spilled() {
        let request = Request::Restore { object: held.id, into: draft.as_ref().map(|d| d.id) };
        // The first is answered at once. Others may wait for the disk.
        let for_answer = if draft.is_none() { deadline } else { for_room };
        match (session.call(&request, for_answer)?, draft.take()) {
            (Reply::Done(true), _) if held.is_spilled() => return Err(Error::table_damaged()),
            (Reply::Done(_), _) => {}
            (Reply::Spilled { bytes, checksum }, None) => {
                let is_in_vain =
                    |short: &Shortage| room.calls_for_copy(short) || !held.is_spilled();
                draft = match recycle_block(session, bytes)? {
                    None => request_block_unless(session, bytes, for_room, Some(&is_in_vain))?,
                    recycled => recycled,
                };
                if draft.is_none()
                    && held.is_spilled()
                    && let Some(copy) = copy_out(held, bytes, checksum, for_room)?
                {
                    return Ok(Restored::Copied(copy));
                }
            }
            (other, _) => return Err(unexpected(&other)),
        }
        deadline.check()?;
    }
    Ok(Restored::InArena)
}

/// Reads an object into this process's own memory. `None` if it has moved meanwhile.
fn copy_out(
    held: &Held,
    bytes: u64,
    sum: u64,
    deadline: Deadline<'_>,
) -> Result<Option<AlignedBytes>> {
    let session = &held.session;
    let has_room = read_headroom(session)?.headroom.free_bytes >= bytes;
    let Some(mut copy) = has_room.then(|| AlignedBytes::zeroed(bytes).ok()).flatten() else {
        return Err(Full::new(Limit::Process).wanting(bytes).into());
    };
    let mut filled = 0;
    while filled < copy.len() {
        let request = Request::ReadSpilled { object: held.id, at: filled as u64 };
        match session.call(&request, deadline)? {
            Reply::Bytes(piece) if (1..=copy.len() - filled).contains(&piece.len()) => {
                copy[filled..][..piece.len()].copy_from_slice(&piece);
                filled += piece.len();
            }
            Reply::Done(false) => return Ok(None),
            other => return Err(unexpected(&other)),
        }
        deadline.check()?;
    }
    match checksum(&copy, 0) == sum {
        true => Ok(Some(copy)),
        false if held.is_spilled() => Err(Refusal::Unreadable(DiskFault::Damaged).into()),
        false => Ok(None),
    }
}

/// Whether the object is still there for another try.
pub(crate) fn is_passing(error: &Error) -> bool {
    !matches!(error, Error::ObjectGone(_) | Error::Protocol(_))
}

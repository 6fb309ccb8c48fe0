//! Getting a block: from the pool with no system call, or else from the keeper.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_memory::{Gauge, Headroom};

use super::held::Held;
use super::link::unexpected;
use super::mappings::Side;
use super::state::{HeadroomReading, Session};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::{
    Allocation, ChunkOrder, Grant, Limit, Payer, Reply, Request, Room, Shortage,
};
use crate::units::{MIB, low_half};
use crate::{Error, Full, Result, sys};

/// Reading the headroom costs several round trips, so a run of requests shares one reading.
const READING_VALID: Duration = Duration::from_millis(20);
/// Backed between two chances to be interrupted.
const BACKING_STEP_BYTES: u64 = 64 * MIB;

#[inline(always)]
pub(crate) fn recycle_block(session: &Arc<Session>, bytes: u64) -> Result<Option<Held>> {
    session.check_keeper()?;
    let mut parts = session.lock();
    let member = parts.member_id()?;
    let claimed = parts.pool.claim(session.table(), member, bytes);
    Ok(claimed.map(|(id, bytes)| Held::claimed(session, &mut parts, id, bytes)))
}

/// A block of at least `bytes`, with all its pages backed.
pub(crate) fn request_block(
    session: &Arc<Session>,
    bytes: u64,
    deadline: Deadline<'_>,
) -> Result<Held> {
    let roomier = session.lock().pool.size_to_grow_into(bytes, sys::page_bytes());
    if let Some(roomier) = roomier
        && let Some(block) = request_block_unless(session, roomier, deadline, Some(&|_| true))?
    {
        return Ok(block);
    }
    loop {
        if let Some(block) = request_block_unless(session, bytes, deadline, None)? {
            return Ok(block);
        }
    }
}

/// `None` after a shortage that `is_in_vain` to wait out, which is asked before any wait.
pub(super) fn request_block_unless(
    session: &Arc<Session>,
    bytes: u64,
    deadline: Deadline<'_>,
    is_in_vain: Option<&dyn Fn(&Shortage) -> bool>,
) -> Result<Option<Held>> {
    let count = session.lock().pool.next_batch(bytes);
    let (mut may_wait, began) = (is_in_vain.is_none(), Instant::now());
    loop {
        let HeadroomReading { at, arena_backed_bytes, headroom, payer } = read_headroom(session)?;
        let free_bytes = if Guard::Admission.is_on() { headroom.free_bytes } else { 1 << 40 };
        let request = Request::Allocate(Allocation {
            member: session.lock().member_id()?.index(),
            block_bytes: bytes,
            count,
            wait_ms: if may_wait { deadline.slice_ms() } else { 0 },
            room: Room { arena_backed_bytes, free_bytes },
            huge_pages: sys::huge_pages_may_work(),
            payer,
        });
        match session.call(&request, deadline)? {
            Reply::Granted(grant) => {
                if let Some(block) = accept(session, &grant, bytes, deadline)? {
                    return Ok(Some(block));
                }
            }
            // The caller may have freed memory since that reading.
            Reply::Short(Shortage { limit: Limit::Headroom, .. }) if at < began => {
                session.lock().headroom = None;
            }
            Reply::Short(shortage) if is_in_vain.is_some_and(|ask| ask(&shortage)) => {
                return Ok(None);
            }
            Reply::Short(shortage) => {
                may_wait = true;
                // The job's own heaps may shrink, and make room for a modest request.
                let is_modest =
                    shortage.limit == Limit::Headroom && bytes < headroom.capacity_bytes / 4;
                if deadline.is_over() || (shortage.hopeless && !is_modest) {
                    return Err(store_full(session, bytes, shortage, headroom, deadline));
                }
                if shortage.hopeless {
                    std::thread::sleep(deadline.slice().min(READING_VALID));
                }
            }
            other => return Err(unexpected(&other)),
        }
        deadline.check()?;
    }
}

/// A backed block for a cache, and who pays for it. `None` if there is no room to spare, and
/// `StoreFull` if there soon may be.
pub(crate) fn request_chunk(
    session: &Arc<Session>,
    bytes: u64,
    order: ChunkOrder,
    deadline: Deadline<'_>,
) -> Result<Option<(Held, Payer)>> {
    let HeadroomReading { arena_backed_bytes, headroom, payer, .. } = read_headroom(session)?;
    let allocation = Allocation {
        member: session.lock().member_id()?.index(),
        block_bytes: bytes,
        count: 1,
        wait_ms: 0,
        room: Room { arena_backed_bytes, free_bytes: headroom.free_bytes },
        huge_pages: sys::huge_pages_may_work(),
        payer,
    };
    let block = match session.call(&Request::AllocateChunk(allocation, order), deadline)? {
        Reply::Granted(grant) => accept(session, &grant, bytes, deadline)?,
        Reply::Done(false) => None,
        Reply::NotYet => return Err(Full::new(Limit::Headroom).wanting(bytes).into()),
        other => return Err(unexpected(&other)),
    };
    block
        .as_ref()
        .inspect(|block| session.lock().holdings.entry(block.id.slot()).recyclable_bytes = 0);
    Ok(block.map(|block| (block, payer)))
}

/// With no keeper to do it, punches the blocks that this process would have recycled. Returns
/// whether there are more, which others still hold.
pub(crate) fn return_spare_blocks(session: &Arc<Session>) -> bool {
    let (Err(_), Ok(files)) = (session.check_keeper(), session.files()) else { return false };
    loop {
        let mut parts = session.lock();
        let Ok(member) = parts.member_id() else { return false };
        let Some((id, bytes)) = parts.pool.claim_any(session.table(), member) else {
            return !parts.pool.is_empty();
        };
        // With a size of zero, it does not go back to the pool.
        let block = Held::claimed(session, &mut parts, id, 0);
        drop(parts);
        let (Ok(slot), page_bytes) = (session.slot(block.id), sys::page_bytes()) else { continue };
        let end = slot.offset().saturating_add(bytes);
        let pages =
            slot.offset().min(end - bytes).next_multiple_of(page_bytes)..end - end % page_bytes;
        if !pages.is_empty() {
            let _optional = files.arena.get().and_then(|arena| sys::punch(arena, &pages));
        }
    }
}

pub(super) fn read_headroom(session: &Session) -> Result<HeadroomReading> {
    let recent = session.lock().headroom.filter(|reading| reading.at.elapsed() < READING_VALID);
    recent.map_or_else(|| read_headroom_afresh(session), Ok)
}

pub(crate) fn read_headroom_afresh(session: &Session) -> Result<HeadroomReading> {
    let files = session.files()?;
    let backed = || files.arena.get().and_then(sys::backed_bytes).context("measure the arena");
    let before = backed()?;
    let gauge = Gauge::of_this_process().fixed();
    let (headroom, cgroup) = (gauge.read(), gauge.cgroup_id());
    let reading = HeadroomReading {
        at: Instant::now(),
        // The smaller, so that neither a backing nor a punch meanwhile is counted as room twice.
        arena_backed_bytes: before.min(backed()?),
        headroom,
        payer: Payer(low_half(cgroup)),
    };
    session.lock().headroom = Some(reading);
    Ok(reading)
}

/// Claims a whole grant before backing it, since the keeper may punch whatever is unheld.
/// `None` if we were so slow that it has taken some back.
fn accept(
    session: &Arc<Session>,
    grant: &Grant,
    bytes: u64,
    deadline: Deadline<'_>,
) -> Result<Option<Held>> {
    let mut blocks = Vec::with_capacity(grant.blocks.len());
    let mut claim_and_back = || {
        for id in &grant.blocks {
            let Some(block) = Held::claim(session, *id, bytes)? else { return Ok(false) };
            blocks.push(block);
        }
        let all = grant.offset..grant.offset.saturating_add(bytes * blocks.len() as u64);
        back(session, &all, &grant.cold, deadline).map(|()| true)
    };
    let is_backed = claim_and_back();
    if !matches!(is_backed, Ok(true)) {
        let mut parts = session.lock();
        // Not for recycling: their pages may not be backed.
        blocks.iter().for_each(|block| parts.holdings.entry(block.id.slot()).recyclable_bytes = 0);
        return is_backed.map(|_| None);
    }
    for block in &blocks {
        session.slot(block.id)?.note_backed();
    }
    // The others go to the pool, such that they come out in the order of their addresses.
    blocks.reverse();
    Ok(blocks.pop())
}

fn back(
    session: &Session,
    blocks: &Range<u64>,
    cold: &[Range<u64>],
    deadline: Deadline<'_>,
) -> Result<()> {
    let ranges = || cold.iter().chain([blocks]);
    if !ranges().all(|range| range.start <= range.end && range.end <= session.welcome.arena_bytes) {
        return Err(Error::Protocol("the store granted memory outside its arena".into()));
    }
    let all = ranges().fold(blocks.clone(), |a, b| a.start.min(b.start)..a.end.max(b.end));
    let mapping = session.map(Side::Writable, &all)?;
    for pages in cold {
        let files = session.files()?;
        let mut start = pages.start;
        while start < pages.end {
            let end = (start + 1).next_multiple_of(BACKING_STEP_BYTES).min(pages.end);
            files
                .arena
                .get()
                .and_then(|fd| mapping.back(fd, &(start..end)))
                .map_err(|_| Full::new(Limit::Kernel).wanting(pages.end - pages.start))?;
            start = end;
            if start < pages.end {
                deadline.check()?;
            }
        }
    }
    let cold_bytes: u64 = cold.iter().map(|pages| pages.end - pages.start).sum();
    if blocks.end - blocks.start > cold_bytes + PAGED_FROM_BYTES {
        mapping.prefault(&(blocks.start - blocks.start % sys::page_bytes()..blocks.end));
    }
    Ok(())
}

fn store_full(
    session: &Session,
    bytes: u64,
    shortage: Shortage,
    headroom: Headroom,
    deadline: Deadline<'_>,
) -> Error {
    let limit = match shortage.limit {
        Limit::Headroom if headroom.in_cgroup => {
            Limit::Container { bytes: headroom.capacity_bytes }
        }
        Limit::Headroom => Limit::Machine { bytes: headroom.capacity_bytes },
        limit => limit,
    };
    let holders = match session.call(&Request::Holders, deadline) {
        Ok(Reply::Holders(holders)) => holders,
        _ => Vec::new(),
    };
    Full { limit, holders, ..Full::from(shortage).wanting(bytes) }.into()
}

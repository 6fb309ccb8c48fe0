//! Getting a block: from the pool with no system call, or else from the keeper.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ebbtide_memory::{Gauge, Headroom};

use super::Session;
use super::link::unexpected;
use super::session::Held;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::format::PAGED_FROM_BYTES;
use crate::guards::Guard;
use crate::protocol::{Allocation, Grant, Limit, Payer, Reply, Request, Room, Shortage};
use crate::table::ObjectId;
use crate::units::{MIB, millis};
use crate::{Error, Full, Result, sys};

/// Reading the headroom costs several round trips, so a run of requests shares one reading.
const GAUGE_VALID: Duration = Duration::from_millis(20);
/// Backed between two chances to be interrupted.
const BACKING_STEP_BYTES: u64 = 64 * MIB;

#[derive(Clone, Copy, Debug)]
pub(super) struct Gauged {
    at: Instant,
    arena_backed_bytes: u64,
    headroom: Headroom,
    payer: Payer,
}

impl Session {
    #[inline]
    pub(super) fn recycle_block(self: &Arc<Self>, bytes: u64) -> Result<Option<Held>> {
        self.check_keeper()?;
        let mut local = self.lock();
        let member = local.member_id()?;
        let claimed = local.pool.claim(self.table(), member, bytes);
        Ok(claimed.map(|(id, bytes)| Held::claimed(self, &mut local, id, bytes)))
    }

    /// A block of at least `bytes`, with all its pages backed.
    pub(super) fn request_block(
        self: &Arc<Self>,
        bytes: u64,
        deadline: Deadline<'_>,
    ) -> Result<Held> {
        loop {
            if let Some(block) = self.request_block_unless(bytes, deadline, None)? {
                return Ok(block);
            }
        }
    }

    /// `None` after a shortage that `is_in_vain` to wait out, which is asked before any wait.
    pub(super) fn request_block_unless(
        self: &Arc<Self>,
        bytes: u64,
        deadline: Deadline<'_>,
        is_in_vain: Option<&dyn Fn(&Shortage) -> bool>,
    ) -> Result<Option<Held>> {
        let count = self.lock().pool.next_batch(bytes);
        let (mut may_wait, began) = (is_in_vain.is_none(), Instant::now());
        loop {
            let gauged = self.gauge()?;
            let request = Request::Allocate(Allocation {
                member: self.lock().member_id()?.index(),
                block_bytes: bytes,
                count,
                wait_ms: if may_wait { millis(deadline.slice()) as u16 } else { 0 },
                room: Room {
                    arena_backed_bytes: gauged.arena_backed_bytes,
                    free_bytes: if Guard::Admission.is_on() {
                        gauged.headroom.free_bytes
                    } else {
                        1 << 40
                    },
                },
                huge_pages: sys::huge_pages_may_work(),
                payer: gauged.payer,
            });
            match self.call(&request, deadline)? {
                Reply::Granted(grant) => {
                    if let Some(block) = self.accept(&grant, bytes, deadline)? {
                        return Ok(Some(block));
                    }
                }
                // The caller may have freed memory since that reading.
                Reply::Short(Shortage { limit: Limit::Headroom, .. }) if gauged.at < began => {
                    self.lock().gauged = None;
                }
                Reply::Short(shortage) if is_in_vain.is_some_and(|ask| ask(&shortage)) => {
                    return Ok(None);
                }
                Reply::Short(shortage) => {
                    may_wait = true;
                    // The job's own heaps may shrink, and make room for a modest request.
                    let is_modest = shortage.limit == Limit::Headroom
                        && bytes < gauged.headroom.capacity_bytes / 4;
                    if deadline.is_over() || (shortage.hopeless && !is_modest) {
                        return Err(self.store_full(bytes, shortage, gauged.headroom, deadline));
                    }
                    if shortage.hopeless {
                        std::thread::sleep(deadline.slice().min(GAUGE_VALID));
                    }
                }
                other => return Err(unexpected(&other)),
            }
            deadline.check()?;
        }
    }

    /// What this process may still allocate for itself.
    pub(super) fn free_bytes(&self) -> Result<u64> {
        Ok(self.gauge()?.headroom.free_bytes)
    }

    fn gauge(&self) -> Result<Gauged> {
        if let Some(gauged) = self.lock().gauged.filter(|gauged| gauged.at.elapsed() < GAUGE_VALID)
        {
            return Ok(gauged);
        }
        let files = self.files()?;
        let backed = || files.arena.get().and_then(sys::backed_bytes).context("measure the arena");
        let before = backed()?;
        let (headroom, cgroup) = Gauge::of_this_process().read_with_cgroup();
        let payer = Payer(cgroup as u32);
        // The smaller, so that neither a backing nor a punch meanwhile is counted as room twice.
        let gauged = Gauged {
            at: Instant::now(),
            arena_backed_bytes: before.min(backed()?),
            headroom,
            payer,
        };
        self.lock().gauged = Some(gauged);
        Ok(gauged)
    }

    /// Claims a whole grant before backing it, since the keeper may punch whatever is unheld.
    /// `None` if we were so slow that it has taken some back.
    fn accept(
        self: &Arc<Self>,
        grant: &Grant,
        bytes: u64,
        deadline: Deadline<'_>,
    ) -> Result<Option<Held>> {
        grant.blocks.iter().try_for_each(|id| self.back_holds(*id))?;
        let mut blocks: Vec<Held> =
            grant.blocks.iter().map_while(|id| self.claim(*id, bytes)).collect();
        if blocks.len() < grant.blocks.len() {
            // Not for recycling: their pages may not be backed.
            self.disown(&blocks);
            return Ok(None);
        }
        let all = grant.offset..grant.offset.saturating_add(bytes * blocks.len() as u64);
        self.back(&all, &grant.cold, deadline).inspect_err(|_| self.disown(&blocks))?;
        for block in &blocks {
            self.slot(block.id)?.note_backed();
        }
        // The others go to the pool, such that they come out in the order of their addresses.
        blocks.reverse();
        Ok(blocks.pop())
    }

    /// Comes before [`Self::claim`].
    pub(super) fn back_holds(&self, granted: ObjectId) -> Result<()> {
        let member = self.lock().member_id()?;
        let is_backed =
            self.slot(granted).map_or(true, |slot| slot.back_holds(member, sys::futex::back));
        is_backed.then_some(()).ok_or_else(Error::table_refused)
    }

    pub(super) fn claim(self: &Arc<Self>, granted: ObjectId, bytes: u64) -> Option<Held> {
        let mut local = self.lock();
        let claimed = self.slot(granted).ok()?.claim(local.member_id().ok()?, granted.generation());
        let id = ObjectId::new(granted.slot(), granted.generation() + 1);
        claimed.then(|| Held::claimed(self, &mut local, id, bytes))
    }

    fn disown(&self, blocks: &[Held]) {
        let mut local = self.lock();
        blocks.iter().for_each(|block| local.holdings.entry(block.id.slot()).recyclable_bytes = 0);
    }

    fn back(&self, blocks: &Range<u64>, cold: &[Range<u64>], deadline: Deadline<'_>) -> Result<()> {
        if !cold
            .iter()
            .chain([blocks])
            .all(|range| range.start <= range.end && range.end <= self.writable.bytes())
        {
            return Err(Error::Protocol("the store granted memory outside its arena".into()));
        }
        for pages in cold {
            let files = self.files()?;
            let mut start = pages.start;
            while start < pages.end {
                let end = (start + 1).next_multiple_of(BACKING_STEP_BYTES).min(pages.end);
                files
                    .arena
                    .get()
                    .and_then(|fd| self.writable.back(fd, &(start..end)))
                    .map_err(|_| Full::new(Limit::Kernel).wanting(pages.end - pages.start))?;
                start = end;
                if start < pages.end {
                    deadline.check()?;
                }
            }
        }
        let cold_bytes: u64 = cold.iter().map(|pages| pages.end - pages.start).sum();
        if blocks.end - blocks.start > cold_bytes + PAGED_FROM_BYTES {
            self.writable.prefault(&(blocks.start - blocks.start % sys::page_bytes()..blocks.end));
        }
        Ok(())
    }

    fn store_full(
        &self,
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
        let holders = match self.call(&Request::Holders, deadline) {
            Ok(Reply::Holders(holders)) => holders,
            _ => Vec::new(),
        };
        Full { limit, holders, ..Full::from(shortage).wanting(bytes) }.into()
    }
}

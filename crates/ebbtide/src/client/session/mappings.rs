//! The parts of the arena that this process has mapped.
//!
//! Address space is taken as it is needed, since `ulimit -v` may bound it, now or later. Normally
//! one mapping runs from the arena's start, and is replaced by one twice as long when a block lies
//! beyond it. Under a limit, that stays small, and other blocks are mapped while they are in use.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Weak};

use rustix::process::{Resource, getrlimit};

use crate::sys::{HUGE_PAGE_BYTES, Mapping};
use crate::units::MIB;

const FIRST_BYTES: u64 = 16 * MIB;
/// A mapping that may be idle takes at most this part of a limit on address space.
const PARTS_OF_LIMIT: u64 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    /// For views, so that code that ignores a read-only flag faults instead of writing.
    Readable,
    Writable,
}

#[derive(Debug, Default)]
struct Windows {
    from_start: Option<Arc<Mapping>>,
    /// A count on `from_start` that a block has given back. Reusing it spares two atomic updates.
    spare: Option<Arc<Mapping>>,
    /// By start and end. Small blocks share them.
    others: BTreeMap<(u64, u64), Weak<Mapping>>,
    /// Keeps the newest of `others`, if it is small.
    newest: Option<Arc<Mapping>>,
}

#[derive(Debug, Default)]
pub(super) struct Mappings([Windows; 2]);

fn whole_huge_pages(range: &Range<u64>) -> (u64, u64) {
    let start = range.start - range.start % HUGE_PAGE_BYTES;
    (start, range.end.max(start + 1).next_multiple_of(HUGE_PAGE_BYTES))
}

impl Mappings {
    /// The one that runs from the arena's start.
    #[inline]
    pub(super) fn main(&self, side: Side) -> Option<&Mapping> {
        self.0[side as usize].from_start.as_deref()
    }

    #[inline]
    pub(super) fn find(&mut self, side: Side, range: &Range<u64>) -> Option<Arc<Mapping>> {
        let windows = &mut self.0[side as usize];
        match &windows.from_start {
            Some(mapping) if range.end <= mapping.range().end => {
                Some(windows.spare.take().unwrap_or_else(|| mapping.clone()))
            }
            _ => windows.others.get(&whole_huge_pages(range))?.upgrade(),
        }
    }

    /// Takes `mapping` if it can serve the next `find`.
    #[inline]
    pub(super) fn give_back(&mut self, mapping: &mut Option<Arc<Mapping>>) {
        for Windows { from_start, spare, .. } in &mut self.0 {
            if let (Some(current), Some(given), None) = (&from_start, &mapping, &spare)
                && Arc::ptr_eq(current, given)
            {
                *spare = mapping.take();
            }
        }
    }

    /// `range` lies within the arena's `arena_bytes`.
    pub(super) fn map(
        &mut self,
        side: Side,
        range: &Range<u64>,
        arena: BorrowedFd<'_>,
        arena_bytes: u64,
    ) -> io::Result<Arc<Mapping>> {
        let windows = &mut self.0[side as usize];
        windows.spare = None;
        let idle_bytes = getrlimit(Resource::As).current.map_or(u64::MAX, |b| b / PARTS_OF_LIMIT);
        let map = |range| Mapping::window(arena, range, side == Side::Writable).map(Arc::new);
        let end = range.end.next_power_of_two().max(FIRST_BYTES).min(arena_bytes);
        if end <= idle_bytes {
            return Ok(windows.from_start.insert(map(0..end)?).clone());
        }
        windows.from_start.take_if(|mapping| mapping.bytes() > idle_bytes);
        let (start, end) = whole_huge_pages(range);
        let mapping = map(start..end)?;
        if windows.others.len().is_power_of_two() {
            windows.others.retain(|_, mapping| mapping.strong_count() > 0);
        }
        windows.others.insert((start, end), Arc::downgrade(&mapping));
        windows.newest = (end - start <= idle_bytes).then(|| mapping.clone());
        Ok(mapping)
    }

    /// For a mapping that has pages whose writes would reach nobody. No new block will use it.
    pub(super) fn discard(&mut self, spoilt: &Arc<Mapping>) {
        let windows = &mut self.0[Side::Writable as usize];
        windows.spare = None;
        windows.from_start.take_if(|mapping| Arc::ptr_eq(mapping, spoilt));
        windows.newest.take_if(|mapping| Arc::ptr_eq(mapping, spoilt));
        windows.others.retain(|_, mapping| mapping.as_ptr() != Arc::as_ptr(spoilt));
    }
}

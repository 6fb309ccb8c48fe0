//! Store memory that serves as a program's heap, and can later be sent without a copy.
//!
//! An allocation is an object from the start, whose id nobody else knows. So the keeper cuts its
//! slack, and a fork treats it as any other memory that is written in place.

use std::sync::Arc;

use super::block::Block;
use super::draft::{RawDraft, Writer};
use super::exposure::pages_of;
use super::reference::Ref;
use super::session::{Allocation, Held, Session, ViewCount};
use crate::deadline::Deadline;
use crate::format::{Contents, Layout};
use crate::table::Hold;

/// Room for any header, and far from where in a page the heap's large blocks start.
const DATA_OFFSET: usize = 2048;

fn layout(contents: Contents<'_>, len: usize) -> Layout<'_> {
    Layout { contents, data: DATA_OFFSET..DATA_OFFSET.saturating_add(len) }
}

/// A store, used as a heap.
#[derive(Clone, Copy, Debug)]
pub struct Heap<'a>(pub &'a Arc<Session>);

impl Heap<'_> {
    /// Writable memory, valid until [`Self::free`]. `None` if there is none to be had now.
    pub fn allocate(self, len: usize) -> Option<*mut u8> {
        let (count, layout) = (ViewCount::take()?, layout(Contents::InUse, len));
        let mut draft = RawDraft::reserve(self.0, &layout, Writer::Call, Deadline::now()).ok()?;
        draft.seal().ok()?;
        let (data, block) = (draft.data_ptr().cast::<u8>(), draft.into_block());
        let (pages, id, extent) = (pages_of(&block)?, block.held.id, block.extent.clone());
        let mut parts = self.0.lock();
        block.held.keep(&mut parts);
        parts.exposures.pages.insert(extent.start, pages);
        let allocation = Allocation { id, extent, was_sent: false, _count: count };
        parts.exposures.allocations.insert(data.addr(), allocation);
        Some(data)
    }

    /// The length of the allocation at `data`. For most other addresses this takes no lock.
    #[inline]
    pub fn len_at(self, data: *const u8) -> Option<usize> {
        if data.addr() % 4096 != DATA_OFFSET {
            return None;
        }
        let extent = self.0.lock().exposures.allocations.get(&data.addr())?.extent.clone();
        usize::try_from(extent.end - extent.start).ok().map(|bytes| bytes - DATA_OFFSET)
    }

    /// Ends an allocation, after which its memory must not be used. Tells whether it was ever sent.
    pub fn free(self, data: *const u8) -> bool {
        let mut parts = self.0.lock();
        let Some(Allocation { id, extent, was_sent, .. }) =
            parts.exposures.allocations.remove(&data.addr())
        else {
            return false;
        };
        let mapping = parts.exposures.pages.get(&extent.start).map(|pages| pages.mapping().clone());
        parts.end_exposure(extent.start);
        drop(parts);
        let _released_last = Held::kept(self.0, id, Hold::View);
        // Remapping has dropped the page tables that the block's next use will want.
        mapping.filter(|_| was_sent).inspect(|mapping| mapping.prefault(&extent));
        was_sent
    }

    /// Freezes a whole allocation as an object with `contents`. Later writes to it are private.
    ///
    /// `None` if `bytes` is anything else, or has been through a send or a fork already.
    pub fn send(self, bytes: *const [u8], contents: Contents<'_>) -> Option<Ref> {
        self.0.check_keeper().ok()?;
        self.len_at(bytes.cast()).filter(|len| *len == bytes.len())?;
        let (id, extent, mapping) = {
            let exposures = &self.0.lock().exposures;
            let Allocation { id, extent, .. } = exposures.allocations.get(&bytes.addr())?;
            (*id, extent.clone(), exposures.pages.get(&extent.start)?.mapping().clone())
        };
        // Before the lock, so that a failure drops them after the lock.
        let object = Ref(Held::take(self.0, id, Hold::Ref).ok()?);
        let mut block = Block::through(mapping, extent, Held::take(self.0, id, Hold::View).ok()?);
        // The lock keeps other senders and forks away.
        let mut parts = self.0.lock();
        let (exposures, arena) = parts.exposures_and_arena();
        let pages = exposures.pages.get_mut(&block.extent.start).filter(|p| p.is_shared())?;
        layout(contents, bytes.len()).write(block.unpublished_mut(0..DATA_OFFSET));
        pages.make_private(arena).then_some(())?;
        exposures.allocations.get_mut(&bytes.addr())?.was_sent = true;
        drop(parts);
        Some(object)
    }
}

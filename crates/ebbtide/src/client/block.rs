//! A held block's bytes, as this process has them mapped.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use super::session::{Held, Session, Side};
use crate::Result;
use crate::format::Layout;
use crate::sys::Mapping;
use crate::table::Word;

/// An object or a draft, header and all, under a view hold. The hold keeps its pages backed, and
/// keeps them from being recycled, spilled or punched.
#[derive(Clone, Debug)]
pub(super) struct Block {
    /// In the arena, and within the mapping.
    pub extent: Range<u64>,
    /// Has the mapping.
    pub held: Held,
}

/// Writes a whole object into a recycled block of `block_bytes`, and returns a ref hold on it.
#[inline(always)]
pub(super) fn write_recycled(
    session: &Arc<Session>,
    block_bytes: u64,
    layout: &Layout<'_>,
    data: &[u8],
) -> Option<Held> {
    Held::recycle_and_seal(session, block_bytes, layout.data.end as u64, |object| {
        // SAFETY: the bytes are mapped writable and backed while this runs, and belong to a draft
        // whose id nobody else knows.
        let (header, room) = unsafe { &mut *object }.split_at_mut(layout.data.start);
        layout.write(header);
        room.copy_from_slice(data);
    })
}

impl Block {
    /// `held` is a view of something that is in memory.
    #[inline(always)]
    pub(super) fn new(mut held: Held, side: Side) -> Result<Self> {
        let extent = held.extent()?;
        held.map(side, &extent)?;
        Ok(Self { extent, held })
    }

    /// `mapping` covers `extent`.
    pub(super) fn through(mapping: Arc<Mapping>, extent: Range<u64>, mut held: Held) -> Self {
        held.mapping = Some(mapping);
        Self { extent, held }
    }

    #[inline]
    pub(super) fn mapping(&self) -> &Arc<Mapping> {
        self.held.mapping.as_ref().unwrap_or_else(|| unreachable!("each constructor maps it"))
    }

    /// Valid for as long as `self` lives.
    #[inline]
    pub(super) fn as_ptr(&self) -> *mut [u8] {
        self.mapping().slice(&self.extent)
    }

    #[inline]
    fn part(&self, range: Range<usize>) -> *mut [u8] {
        assert!(range.start <= range.end && range.end <= self.as_ptr().len(), "outside the block");
        let start = self.as_ptr().cast::<u8>().wrapping_add(range.start);
        std::ptr::slice_from_raw_parts_mut(start, range.len())
    }

    /// For a part that every process reads and writes as atomic words.
    #[inline]
    pub(super) fn words(&self, range: Range<usize>) -> &[Word] {
        let bytes = self.part(range);
        let start = bytes.cast::<Word>();
        assert!(start.is_aligned() && self.mapping().is_writable(), "not a place for words");
        // SAFETY: the range is mapped, backed, aligned and writable, and any bits are a valid atomic.
        unsafe { std::slice::from_raw_parts(start, bytes.len() / size_of::<Word>()) }
    }

    /// Of a sealed object.
    #[inline(always)]
    pub(super) fn layout(&self) -> Result<Layout<'_>> {
        Layout::read_in_steps(self.as_ptr().len(), |bytes| self.unchanging(0..bytes))
    }

    /// For bytes that nobody writes while this is borrowed: a sealed object's header, the data of
    /// one that is not given out for writing in place, or the caller's own draft.
    #[inline]
    pub(super) fn unchanging(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is mapped and backed. A header is complete before anyone learns the
        // id. Data is written in place only through `Writable::owned`, by a message's one receiver,
        // and through the pointer of a draft; neither of those also reads it through this.
        unsafe { &*self.part(range) }
    }

    /// For a block that is mapped writable, and whose id nobody else knows. Or for the part of a
    /// cache's chunk that this call has set aside, and not yet finished.
    #[inline]
    pub(super) fn unpublished_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is mapped and backed, no other process reads a block that it cannot
        // name or an entry that is unfinished, and `self` is borrowed mutably.
        unsafe { &mut *self.part(range) }
    }
}

//! Objects that are being written.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use ebbtide_memory::Gauge;

use super::block::{Block, write_recycled};
use super::exposure::Exposure;
use super::reference::Ref;
use super::session::{Held, Session, Side, block_bytes, recycle_block, request_block};
use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
use crate::error::Context;
use crate::format::{Contents, Layout, PAGED_FROM_BYTES};
use crate::guards::Guard;
use crate::protocol::{Inventory, MAX_NESTED_PER_REQUEST, Request};
use crate::sys::Mapping;
use crate::table::Hold;
use crate::{Error, Full, Limit, Result, sys};

/// Who fills a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    /// The call that reserves it.
    Call,
    /// User code, at any time. It has pages to itself, which a `fork` treats as heap memory.
    Program,
}

/// A block that this process alone may write, with its header in place.
#[derive(Debug)]
pub struct RawDraft {
    /// Before `block`, so that the mapping is put right before the block can be reused.
    exposure: Option<Exposure>,
    block: Block,
    data: Range<usize>,
    is_sealed: bool,
}

#[inline]
fn block_for(object_bytes: usize, writer: Writer) -> Result<u64> {
    let bytes = object_bytes as u64;
    block_bytes(bytes, sys::page_bytes(), writer == Writer::Program).ok_or_else(|| {
        let limit = Limit::Machine { bytes: Gauge::of_this_process().capacity_bytes() };
        Full { is_hopeless: true, ..Full::new(limit).wanting(bytes) }.into()
    })
}

fn any_block(
    session: &Arc<Session>,
    object_bytes: usize,
    writer: Writer,
    deadline: Deadline<'_>,
) -> Result<Held> {
    let bytes = block_for(object_bytes, writer)?;
    recycle_block(session, bytes)?.map_or_else(|| request_block(session, bytes, deadline), Ok)
}

/// Stores a small object with no draft, which would cost more than the copy. Never waits.
/// `None` if it takes a [`RawDraft`] after all, which also reports any error.
#[inline(always)]
pub fn put_small(session: &Arc<Session>, contents: Contents<'_>, data: &[u8]) -> Option<Ref> {
    let layout = Layout::new(contents, data.len());
    // The copy holds up the session's other threads.
    let len = Some(layout.data.end as u64).filter(|len| *len <= PAGED_FROM_BYTES)?;
    write_recycled(session, block_bytes(len, sys::page_bytes(), false)?, &layout, data).map(Ref)
}

impl RawDraft {
    /// Never waits. `None` if this process has no block to recycle.
    #[inline(always)]
    pub fn recycle(
        session: &Arc<Session>,
        layout: &Layout<'_>,
        writer: Writer,
    ) -> Result<Option<Self>> {
        let held = recycle_block(session, block_for(layout.data.end, writer)?)?;
        held.map(|held| Self::with_header(held, layout, writer)).transpose()
    }

    /// Waits for room until `deadline`.
    pub fn reserve(
        session: &Arc<Session>,
        layout: &Layout<'_>,
        writer: Writer,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        Self::with_header(any_block(session, layout.data.end, writer, deadline)?, layout, writer)
    }

    #[inline(always)]
    fn with_header(held: Held, layout: &Layout<'_>, writer: Writer) -> Result<Self> {
        let mut draft = Self::new(held, layout.data.clone(), writer)?;
        layout.write(draft.block.unpublished_mut(0..layout.data.start));
        Ok(draft)
    }

    #[inline(always)]
    fn new(held: Held, data: Range<usize>, writer: Writer) -> Result<Self> {
        held.session.slot(held.id)?.set_len(data.end as u64);
        let mut block = Block::new(held, Side::Writable)?;
        if block.as_ptr().len() != data.end {
            return Err(Error::table_damaged());
        }
        let mut exposure = None;
        if writer == Writer::Program {
            let session = block.held.session.clone();
            block.held.hand_out(&mut session.lock())?;
            exposure = Exposure::new(&block);
        }
        Ok(Self { exposure, block, data, is_sealed: false })
    }

    /// The store that it is in.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.block.held.session
    }

    pub(super) fn into_block(self) -> Block {
        self.block
    }

    /// Valid until the draft is dropped or [gathered](Self::gather).
    #[inline]
    pub fn data_ptr(&self) -> *mut [u8] {
        let start = self.block.as_ptr().cast::<u8>().wrapping_add(self.data.start);
        std::ptr::slice_from_raw_parts_mut(start, self.data.len())
    }

    /// Not once a ref to the object has been given to anyone.
    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        self.block.unpublished_mut(self.data.clone())
    }

    /// Whether [`Self::seal`] has succeeded.
    pub fn is_sealed(&self) -> bool {
        self.is_sealed
    }

    /// Keeps `children` alive for as long as this object lives.
    pub fn nest(&self, children: &[&Ref], deadline: Deadline<'_>) -> Result<()> {
        children.iter().try_for_each(|child| child.check_is_in(self.session()))?;
        let chunks = children.chunks(MAX_NESTED_PER_REQUEST);
        for chunk in chunks.filter(|_| Guard::NestedRefsHold.is_on()) {
            let children = chunk.iter().map(|child| child.id()).collect();
            let request = Request::Nest { parent: self.block.held.id, children };
            self.session().call_for_done(&request, deadline)?;
        }
        Ok(())
    }

    /// Tells the keeper which line of code made this. A long one loses its start.
    pub fn set_origin(&self, origin: &str, deadline: Deadline<'_>) -> Result<()> {
        let mut starts = origin.len().saturating_sub(Inventory::MAX_ORIGIN_BYTES)..=origin.len();
        let origin = starts.find_map(|start| origin.get(start..)).unwrap_or_default().into();
        let request = Request::SetOrigin { object: self.block.held.id, origin };
        self.session().call_for_done(&request, deadline).map(drop)
    }

    /// Whether a `fork` has left some of the writes outside the store, so that it cannot be sealed
    /// until it is gathered.
    pub fn has_forked(&self) -> bool {
        self.exposure.as_ref().is_some_and(|pages| !pages.is_inherited() && !pages.is_shared())
    }

    /// Brings what was written since a `fork` into the store: into a new block, if a child still
    /// has the old one. Nothing may point into the draft. A failure leaves it as it was.
    pub fn gather(&mut self, deadline: Deadline<'_>) -> Result<()> {
        while self.has_forked() {
            let (session, all) = (self.session().clone(), 0..self.data.end);
            if self.block.held.is_alone() {
                let extent = &self.block.extent;
                let pages = extent.start..extent.end.next_multiple_of(sys::page_bytes());
                let files = session.files()?;
                let shared = files.arena.get().and_then(|fd| Mapping::window(fd, pages, true));
                let mapping = shared.context("map the draft (is `ulimit -v` set?)")?.into();
                let mut block = Block::through(mapping, extent.clone(), self.block.held.clone());
                block.unpublished_mut(all.clone()).copy_from_slice(self.block.unchanging(all));
                self.exposure = None;
                self.block = block;
            } else {
                let held = any_block(&session, all.end, Writer::Program, deadline)?;
                let mut moved = Self::new(held, self.data.clone(), Writer::Call)?;
                moved
                    .block
                    .unpublished_mut(all.clone())
                    .copy_from_slice(self.block.unchanging(all));
                moved.block.held.hand_out(&mut session.lock())?;
                *self = moved;
            }
            self.exposure = Exposure::new(&self.block);
        }
        Ok(())
    }

    /// The draft's pointer stays valid. Writing through it then changes what others see, which
    /// only a framework whose own semantics say so may allow.
    #[inline]
    pub fn seal(&mut self) -> Result<Ref> {
        let held = &self.block.held;
        held.session.check_keeper()?;
        if self.exposure.as_ref().is_some_and(Exposure::is_inherited) {
            let why = "the draft belongs to the process that created it";
            return Err(Error::InvalidInput(why.into()));
        }
        if self.has_forked() {
            let why = "another thread forked while the draft was being sealed. Seal it again.";
            return Err(Error::InvalidInput(why.into()));
        }
        let object = match self.is_sealed {
            true => Held::take(&held.session, held.id, Hold::Ref)?,
            false => held.seal(&mut held.session.lock())?,
        };
        self.is_sealed = true;
        Ok(Ref(object))
    }

    /// Seals a draft that has no further use.
    #[inline(always)]
    pub fn into_ref(mut self) -> Result<Ref> {
        if self.is_sealed || self.exposure.is_some() {
            return self.seal();
        }
        self.session().check_keeper()?;
        self.block.held.turn_into_ref()?;
        Ok(Ref(self.block.held))
    }
}

/// Bytes to fill in place, which nobody else can see until they are sealed.
///
/// They start out as whatever the memory held before. Dropping a draft abandons it. A forked child
/// keeps the bytes as they were, and cannot seal them.
#[derive(Debug)]
pub struct Draft(pub(super) RawDraft);

impl Draft {
    /// Makes the object immutable and available. After a `fork`, that takes a copy.
    pub fn seal(mut self) -> Result<Ref> {
        if self.0.has_forked() {
            self.0.gather(Deadline::after(DEFAULT_TIMEOUT))?;
        }
        self.0.into_ref()
    }
}

impl Deref for Draft {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.block.unchanging(self.0.data.clone())
    }
}

impl DerefMut for Draft {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.data_mut()
    }
}

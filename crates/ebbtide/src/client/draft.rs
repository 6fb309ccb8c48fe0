//! Objects that are being written.

use std::ops::{Deref, DerefMut, Range};
use std::sync::Arc;

use ebbtide_memory::Gauge;

use super::pool::block_bytes;
use super::session::Held;
use super::writable::{Exposure, Role};
use super::{Ref, Session};
use crate::deadline::Deadline;
use crate::format::Layout;
use crate::guards::Guard;
use crate::protocol::{MAX_NESTED_PER_REQUEST, Request};
use crate::table::ObjectId;
use crate::{Error, Full, Limit, Result, sys};

/// A block that this process alone may write, with its header in place.
#[derive(Debug)]
pub struct RawDraft {
    /// Before `held`, so that the mapping is put right before the block can be reused.
    exposure: Option<Exposure>,
    held: Held,
    /// In the arena.
    data: Range<u64>,
    is_sealed: bool,
}

impl Session {
    /// Never makes a system call. `None` if this process has no block to recycle.
    ///
    /// An `exposed` draft is one that other code will write. It has pages to itself, so that a
    /// forked child can be kept from writing it.
    #[inline]
    pub fn recycle_draft(
        self: &Arc<Self>,
        layout: &Layout<'_>,
        exposed: bool,
    ) -> Result<Option<RawDraft>> {
        let block = self.recycle_block(block_for(layout, exposed)?)?;
        block.map(|block| RawDraft::new(block, layout, exposed)).transpose()
    }

    pub fn draft(
        self: &Arc<Self>,
        layout: &Layout<'_>,
        exposed: bool,
        deadline: Deadline<'_>,
    ) -> Result<RawDraft> {
        match self.recycle_draft(layout, exposed)? {
            Some(draft) => Ok(draft),
            None => RawDraft::new(
                self.request_block(block_for(layout, exposed)?, deadline)?,
                layout,
                exposed,
            ),
        }
    }
}

#[inline]
fn block_for(layout: &Layout<'_>, exposed: bool) -> Result<u64> {
    block_bytes(layout.data.end as u64, sys::page_bytes(), exposed).ok_or_else(|| {
        let limit = Limit::Machine { bytes: Gauge::of_this_process().capacity_bytes() };
        Full { is_hopeless: true, ..Full::new(limit).wanting(layout.data.len() as u64) }.into()
    })
}

impl RawDraft {
    #[inline]
    fn new(held: Held, layout: &Layout<'_>, exposed: bool) -> Result<Self> {
        let slot = held.session.slot(held.id)?;
        slot.set_len(layout.data.end as u64);
        let object = held.extent()?;
        let data = object.start + layout.data.start as u64..object.end;
        let exposure = exposed.then(|| Exposure::new(&held, &object, Role::Draft)).flatten();
        let mut draft = Self { exposure, held, data, is_sealed: false };
        layout.write(draft.bytes_mut(object.start..draft.data.start));
        Ok(draft)
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.held.session
    }

    pub(super) fn id(&self) -> ObjectId {
        self.held.id
    }

    /// Valid for as long as the draft lives.
    #[inline]
    pub fn data_ptr(&self) -> *mut [u8] {
        self.pointer(&self.data)
    }

    #[inline]
    pub fn data_mut(&mut self) -> &mut [u8] {
        assert!(!self.is_sealed, "a sealed object is never written");
        self.bytes_mut(self.data.clone())
    }

    #[inline]
    fn pointer(&self, range: &Range<u64>) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.session().writable.address(range),
            (range.end - range.start) as usize,
        )
    }

    #[inline]
    #[allow(unsafe_code)]
    fn bytes_mut(&mut self, range: Range<u64>) -> &mut [u8] {
        // SAFETY: the range is in the draft's block, which is mapped and backed while `held`
        // lives. Nobody else can hold an unsealed object, and `self` is borrowed mutably.
        unsafe { &mut *self.pointer(&range) }
    }

    /// Keeps `children` alive for as long as this object lives.
    pub fn nest(&self, children: &[&Ref], deadline: Deadline<'_>) -> Result<()> {
        children.iter().try_for_each(|child| self.session().check_own(child))?;
        for chunk in
            children.chunks(MAX_NESTED_PER_REQUEST).filter(|_| Guard::NestedRefsHold.is_on())
        {
            let children = chunk.iter().map(|child| child.id()).collect();
            self.session()
                .call_for_done(&Request::Nest { parent: self.held.id, children }, deadline)?;
        }
        Ok(())
    }

    /// The draft's pointer stays valid. Writing through it then changes what others see, which
    /// only a framework whose own semantics say so may allow.
    #[inline]
    pub fn seal(&mut self) -> Result<Ref> {
        self.held.session.check_keeper()?;
        let mut local = self.held.session.lock();
        let is_inherited =
            self.exposure.as_ref().is_some_and(|exposure| exposure.is_inherited(&local));
        if self.is_sealed || is_inherited {
            let why = if is_inherited {
                "belongs to the process that created it"
            } else {
                "is already sealed"
            };
            return Err(Error::InvalidInput(format!("the draft {why}")));
        }
        self.is_sealed = true;
        self.held.seal(&mut local).map(Ref)
    }

    /// Seals a draft that has no further use.
    #[inline]
    pub fn into_ref(mut self) -> Result<Ref> {
        if self.is_sealed || self.exposure.is_some() {
            return self.seal();
        }
        self.held.session.check_keeper()?;
        self.held.turn_into_ref()?;
        Ok(Ref(self.held))
    }
}

/// Bytes to fill in place, which nobody else can see until they are sealed.
///
/// They start out as whatever the memory held before. Dropping a draft abandons it.
#[derive(Debug)]
pub struct Draft(pub(super) RawDraft);

impl Draft {
    /// Makes the object immutable and available.
    pub fn seal(self) -> Result<Ref> {
        self.0.into_ref()
    }
}

impl Deref for Draft {
    type Target = [u8];

    #[allow(unsafe_code)]
    fn deref(&self) -> &[u8] {
        // SAFETY: as for `bytes_mut`; writing needs a mutable borrow of `self`.
        unsafe { &*self.0.data_ptr() }
    }
}

impl DerefMut for Draft {
    fn deref_mut(&mut self) -> &mut [u8] {
        self.0.data_mut()
    }
}

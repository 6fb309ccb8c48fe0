//! Reading sealed objects.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::block::Block;
use super::reference::Ref;
use super::session::{Held, Restored, Room, Session, Side, restore};
use crate::deadline::Deadline;
use crate::format::{AlignedBytes, Array, Contents, Layout};
use crate::guards::Guard;
use crate::table::{Hold, ObjectId};
use crate::{Error, Result, sys};

/// A whole object, header and all, that stays as it is for as long as this lives.
#[derive(Clone, Debug)]
pub struct Object(pub(super) Memory);

#[derive(Clone, Debug)]
pub(super) enum Memory {
    Arena(Block),
    /// For a spilled object that the store had no room for, or one that a non-member has read.
    Copied(Arc<AlignedBytes>, Option<Held>),
}

impl Object {
    /// Never blocks, so it leaves a spilled object to [`Self::read`].
    #[inline(always)]
    pub fn try_read(session: &Arc<Session>, object: &Ref) -> Result<Option<Self>> {
        let held = view_of(session, object)?;
        if held.is_spilled() { Ok(None) } else { Self::in_arena(held, Side::Readable).map(Some) }
    }

    /// `deadline` is for room, should the object have to come back from disk.
    #[inline]
    pub fn read(session: &Arc<Session>, object: &Ref, deadline: Deadline<'_>) -> Result<Self> {
        let early = Guard::ExtentUnderView.is_off().then(|| object.0.extent()).transpose()?;
        let mut read =
            Self::fetch(view_of(session, object)?, Side::Readable, Room::Await, deadline)?;
        if let (Some(extent), Memory::Arena(block)) = (early, &mut read.0) {
            *block =
                Block::through(session.map(Side::Readable, &extent)?, extent, block.held.clone());
        }
        Ok(read)
    }

    /// An object that something else keeps alive. Unless it is spilled, this needs no keeper.
    pub fn read_by_id(
        session: &Arc<Session>,
        id: ObjectId,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        Self::fetch(Held::view(session, id, Side::Readable)?, Side::Readable, Room::Await, deadline)
    }

    /// `held` is a view, taken for `side`.
    #[inline]
    pub(super) fn fetch(
        held: Held,
        side: Side,
        room: Room,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        if !held.is_spilled() {
            return Self::in_arena(held, side);
        }
        match restore(held, room, deadline)? {
            (held, Restored::InArena) => Self::in_arena(held, side),
            (held, Restored::Copied(copy)) => Ok(Self(Memory::Copied(copy.into(), Some(held)))),
        }
    }

    #[inline(always)]
    pub(super) fn in_arena(held: Held, side: Side) -> Result<Self> {
        let mut block = Block::new(held, side)?;
        // If this process is also the sender, its own later writes may show in that mapping.
        if side == Side::Writable
            && block.extent.start & (sys::page_bytes() - 1) == 0
            && block.held.session.lock().exposures.pages.contains_key(&block.extent.start)
        {
            block.held.mapping = Some(block.held.session.map(Side::Readable, &block.extent)?);
        }
        Ok(Self(Memory::Arena(block)))
    }

    #[inline]
    pub(super) fn block(&self) -> Option<&Block> {
        match &self.0 {
            Memory::Arena(block) => Some(block),
            Memory::Copied(..) => None,
        }
    }

    /// For reading, for as long as `self` lives.
    #[inline]
    pub fn as_ptr(&self) -> *const [u8] {
        match &self.0 {
            Memory::Arena(block) => block.as_ptr(),
            Memory::Copied(copy, _) => &raw const copy[..],
        }
    }

    /// What the object holds, and where.
    #[inline(always)]
    pub fn layout(&self) -> Result<Layout<'_>> {
        match &self.0 {
            Memory::Arena(block) => block.layout(),
            Memory::Copied(copy, _) => Layout::read(copy),
        }
    }

    /// Not for an object that has been given to [`Writable::owned`](super::Writable::owned).
    #[inline]
    pub(super) fn unchanging(&self, range: Range<usize>) -> &[u8] {
        match &self.0 {
            Memory::Arena(block) => block.unchanging(range),
            Memory::Copied(copy, _) => &copy[range],
        }
    }

    /// Fails for a copy that a non-member has made.
    pub fn to_ref(&self) -> Result<Ref> {
        let held = match &self.0 {
            Memory::Arena(Block { held, .. }) | Memory::Copied(_, Some(held)) => held,
            Memory::Copied(_, None) => return Err(Error::object_gone()),
        };
        held.session.check_keeper()?;
        Held::take(&held.session, held.id, Hold::Ref).map(Ref)
    }
}

#[inline(always)]
fn view_of(session: &Arc<Session>, object: &Ref) -> Result<Held> {
    object.check_is_in(session)?;
    session.check_keeper()?;
    Held::view(session, object.id(), Side::Readable)
}

/// An object's data, read in place and aligned to 64 bytes.
///
/// It keeps the object alive and unchanged, even if the store is dropped or dies.
#[derive(Clone, Debug)]
pub struct View {
    object: Object,
    data: Range<usize>,
}

impl View {
    #[inline(always)]
    pub(super) fn new(object: Object) -> Result<Self> {
        match object.layout()? {
            Layout { contents: Contents::Bytes | Contents::Array(_), data } => Ok(Self { object, data }),
            _ => Err(Error::InvalidInput(
                "the object is a Python value. Only bytes and plain arrays can be read outside Python.".into(),
            )),
        }
    }

    /// The element type and shape, or `None` for plain bytes.
    pub fn array(&self) -> Option<Array> {
        match self.object.layout().ok()?.contents {
            Contents::Array(header) => Some(header.into()),
            _ => None,
        }
    }
}

impl Deref for View {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.object.unchanging(self.data.clone())
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

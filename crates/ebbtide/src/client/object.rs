//! Sealed objects: refs, which keep them alive, and views, which read them.

use std::ops::{Deref, Range};
use std::sync::Arc;

use super::Session;
use super::session::Held;
use crate::deadline::{Deadline, ROOM_TIMEOUT};
use crate::format::{Array, Contents, Layout};
use crate::guards::Guard;
use crate::protocol::BLOCK_ALIGNMENT;
use crate::table::{Hold, ObjectId};
use crate::{Error, Result};

/// Keeps an object alive. Cloning is cheap.
#[derive(Clone, Debug)]
pub struct Ref(pub(super) Held);

#[doc(hidden)]
impl Ref {
    #[inline]
    pub fn id(&self) -> ObjectId {
        self.0.id
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.0.session
    }
}

impl PartialEq for Ref {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id() && self.session().store_id() == other.session().store_id()
    }
}

impl Eq for Ref {}

impl Held {
    /// Read after the hold is confirmed, and checked, since any member can write the table.
    #[inline]
    pub(super) fn extent(&self) -> Result<Range<u64>> {
        let slot = self.session.slot(self.id)?;
        let extent = slot.offset()..slot.offset().saturating_add(slot.len());
        let is_sound = extent.start.is_multiple_of(BLOCK_ALIGNMENT)
            && extent.start <= extent.end
            && extent.end <= self.session.readable.bytes();
        if is_sound {
            Ok(extent)
        } else {
            Err(Error::Protocol("the store's table is damaged".into()))
        }
    }
}

/// A whole object, header and all, under a view hold.
#[derive(Clone, Debug)]
pub struct Object {
    pub(super) held: Held,
    /// In the arena, or in the copy if there is one.
    pub(super) extent: Range<u64>,
    /// For a spilled object that the store had no room for.
    pub(super) copy: Option<Arc<Vec<u8>>>,
}

impl Session {
    #[inline]
    pub fn read(self: &Arc<Self>, object: &Ref) -> Result<Object> {
        Object::fetch(self.view(object)?, || Deadline::after(ROOM_TIMEOUT))
    }

    /// Never blocks, so it leaves a spilled object to [`Self::read_within`].
    #[inline]
    pub fn try_read(self: &Arc<Self>, object: &Ref) -> Result<Option<Object>> {
        Object::if_in_memory(self.view(object)?)
    }

    /// `deadline` is for room, should the object have to come back from disk.
    pub fn read_within(self: &Arc<Self>, object: &Ref, deadline: Deadline<'_>) -> Result<Object> {
        let early = Guard::ExtentUnderView.is_off().then(|| object.0.extent()).transpose()?;
        let read = Object::fetch(self.view(object)?, || deadline)?;
        Ok(match early {
            Some(extent) if read.copy.is_none() => Object { extent, ..read },
            _ => read,
        })
    }

    #[inline]
    pub(super) fn view(self: &Arc<Self>, object: &Ref) -> Result<Held> {
        self.check_own(object)?;
        self.check_keeper()?;
        self.take(object.id(), Hold::View)
    }

    /// A ref from a bare id, provided that something still holds the object.
    pub fn revive(self: &Arc<Self>, id: ObjectId) -> Result<Ref> {
        self.check_keeper()?;
        {
            // The lock keeps this member to one mark at a time.
            let local = self.lock();
            self.slot(id)?.retire(local.member_id()?, id.generation());
        }
        self.take(id, Hold::Ref).map(Ref)
    }
}

impl Object {
    /// The object must be in memory.
    #[inline]
    pub(super) fn new(held: Held) -> Result<Self> {
        Ok(Self { extent: held.extent()?, held, copy: None })
    }

    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        &self.held.session
    }

    #[inline]
    #[allow(unsafe_code)]
    pub fn bytes(&self) -> &[u8] {
        if let Some(copy) = &self.copy {
            return &copy[self.extent.start as usize..self.extent.end as usize];
        }
        let start = self.session().readable.address(&self.extent);
        // SAFETY: the range is inside the mapping, which `held` keeps. A sealed object is not
        // written, and its block is neither recycled nor punched while it is held.
        unsafe { std::slice::from_raw_parts(start, (self.extent.end - self.extent.start) as usize) }
    }

    pub fn to_ref(&self) -> Result<Ref> {
        self.session().check_keeper()?;
        self.session().take(self.held.id, Hold::Ref).map(Ref)
    }

    #[inline]
    pub fn layout(&self) -> Result<Layout<'_>> {
        Layout::read(self.bytes())
    }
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
        &self.object.bytes()[self.data.clone()]
    }
}

impl AsRef<[u8]> for View {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

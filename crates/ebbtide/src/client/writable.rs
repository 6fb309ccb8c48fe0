//! Objects that user code may write, without anyone else seeing the writes.

use super::block::Block;
use super::exposure::Exposure;
use super::session::ViewCount;
use super::view::Object;
use crate::format::PAGED_FROM_BYTES;
use crate::sys::{self, Mapping};

#[derive(Debug)]
enum Pages {
    Private(Mapping),
    InPlace(Exposure),
}

/// A whole object that may be written.
#[derive(Debug)]
pub struct Writable {
    pages: Pages,
    /// A private mapping is no snapshot: its untouched pages would show the block's next use.
    object: Object,
    _count: ViewCount,
}

impl Writable {
    /// Maps the object copy-on-write. `None` where the caller should copy it instead.
    pub fn private(object: &Object) -> Option<Self> {
        Self::new(object, |Block { extent, held, .. }| {
            let page_bytes = sys::page_bytes();
            let pages =
                extent.start - extent.start % page_bytes..extent.end.next_multiple_of(page_bytes);
            let files = held.session.files().ok()?;
            let mapping = match extent.end - extent.start {
                ..sys::HUGE_PAGE_BYTES => Mapping::private(files.arena.get().ok()?, pages),
                _ => Mapping::private_window(files.arena.get().ok()?, extent),
            };
            mapping.ok().map(Pages::Private)
        })
    }

    /// Writes in place, for the one receiver of a message. `None` as above.
    pub fn owned(object: &Object) -> Option<Self> {
        Self::new(object, |block| {
            block.mapping().is_writable().then(|| Exposure::new(block))?.map(Pages::InPlace)
        })
    }

    fn new(object: &Object, map: impl FnOnce(&Block) -> Option<Pages>) -> Option<Self> {
        let block =
            object.block().filter(|block| block.as_ptr().len() as u64 > PAGED_FROM_BYTES)?;
        Some(Self { _count: ViewCount::take()?, pages: map(block)?, object: object.clone() })
    }

    /// The object, if every write so far has reached its pages, and no other process has them.
    pub fn in_place(&self) -> Option<&Object> {
        let Pages::InPlace(exposure) = &self.pages else { return None };
        (exposure.is_shared() && self.object.block()?.held.is_alone()).then_some(&self.object)
    }

    /// Valid for as long as `self` lives.
    pub fn as_ptr(&self) -> *mut [u8] {
        match (&self.pages, self.object.block()) {
            (Pages::Private(mapping), Some(block)) => mapping.slice(&block.extent),
            _ => self.object.as_ptr().cast_mut(),
        }
    }
}

//! Listing a block as one that user code may write, so that a `fork` keeps those writes apart.

use std::sync::Arc;

use super::block::Block;
use super::session::{ExposedPages, Session};
use crate::sys;

/// Its owner holds the block until after this is dropped.
#[derive(Debug)]
pub(super) struct Exposure {
    session: Arc<Session>,
    start: u64,
    lineage: u32,
}

/// `None` unless the block starts a page.
pub(super) fn pages_of(block: &Block) -> Option<ExposedPages> {
    let pages = block.extent.start..block.extent.end.next_multiple_of(sys::page_bytes());
    let has_own_pages = pages.start.is_multiple_of(sys::page_bytes());
    has_own_pages.then(|| ExposedPages::new(block.mapping().clone(), pages))
}

impl Exposure {
    /// `block` is mapped writable. `None` unless it starts a page and is not exposed already.
    pub(super) fn new(block: &Block) -> Option<Self> {
        let (session, start) = (&block.held.session, block.extent.start);
        let mut parts = session.lock();
        if parts.exposures.pages.contains_key(&start) {
            return None;
        }
        parts.exposures.pages.insert(start, pages_of(block)?);
        Some(Self { session: session.clone(), start, lineage: parts.lineage })
    }

    /// Whether every write so far has reached the store.
    pub(super) fn is_shared(&self) -> bool {
        self.session.lock().exposures.is_shared(self.start)
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.lineage != self.session.lock().lineage
    }
}

impl Drop for Exposure {
    fn drop(&mut self) {
        self.session.lock().end_exposure(self.start);
    }
}

//! Blocks whose pages may be registered with a device. The keeper leaves those pages alone.

use std::ops::Range;
use std::sync::Arc;

use super::block::Block;
use super::session::{Session, unexpected};
use super::view::Object;
use crate::deadline::Deadline;
use crate::error::Context;
use crate::format::PAGED_FROM_BYTES;
use crate::protocol::{Pinner, Reply, Request};
use crate::sys::Mapping;
use crate::{Error, Result};

/// A block that keeps its pages, through any number of objects, until it is released.
///
/// It is no hold, so the block's producer recycles it as usual. Dropping it releases nothing,
/// since the pages may still be registered. A process has one for each block and kind of access.
#[derive(Debug)]
pub struct Pin {
    session: Arc<Session>,
    slot: u32,
    pinner: Pinner,
    /// Of just this block.
    mapping: Arc<Mapping>,
}

fn pinnable_block(object: &Object) -> Option<&Block> {
    object.block().filter(|block| block.as_ptr().len() as u64 > PAGED_FROM_BYTES)
}

impl Pin {
    /// Tells an object's block from every other that is pinned. `None` if it cannot be pinned.
    pub fn key_of(object: &Object) -> Option<(u64, u32)> {
        pinnable_block(object).map(|block| (block.held.session.store_id(), block.held.id.slot()))
    }

    /// Pins the object's block. `None` if the keeper declines, or in a fork of a pinning process.
    pub fn new(object: &Object, is_writable: bool, deadline: Deadline<'_>) -> Result<Option<Self>> {
        let Some(Block { held, .. }) = pinnable_block(object) else { return Ok(None) };
        let (session, slot) = (&held.session, held.id.slot());
        if session.lock().pins.is_inherited() {
            return Ok(None);
        }
        let pinner = Pinner { member: session.lock().member_id()?.index(), is_writable };
        let pin = || {
            let block = match session.call(&Request::Pin { object: held.id, pinner }, deadline)? {
                Reply::Pinned(Some(block)) => block,
                Reply::Pinned(None) => return Ok(None),
                other => return Err(unexpected(&other)),
            };
            if block.start >= block.end || block.end > session.welcome.arena_bytes {
                return Err(Error::Protocol("the store pinned memory outside its arena".into()));
            }
            let files = session.files()?;
            let mapping = files.arena.get().and_then(|fd| Mapping::window(fd, block, is_writable));
            let mapping = Arc::new(mapping.context("map the block again")?);
            session.lock().pins.add(slot, is_writable, mapping.clone());
            Ok(Some(Self { session: session.clone(), slot, pinner, mapping }))
        };
        // Or the keeper could be left with a pin that nobody knows of.
        pin().inspect_err(|_| session.post(&Request::Unpin { slot, pinner }))
    }

    /// The whole pages to register.
    pub fn addresses(&self) -> Range<usize> {
        let pages = self.mapping.slice(&self.mapping.range());
        let start = pages.cast::<u8>().expose_provenance();
        start..start + pages.len()
    }

    /// Where an object in this block shows among those pages, while it is held and `self` lives.
    pub fn address_of(&self, object: &Object) -> Option<usize> {
        let extent = &object.block()?.extent;
        let is_inside = Self::key_of(object) == Some((self.session.store_id(), self.slot))
            && self.mapping.covers(extent);
        is_inside.then(|| self.mapping.slice(extent).cast::<u8>().expose_provenance())
    }

    /// Whether the block is empty and will not be recycled, so that only pins keep it.
    pub fn is_recalled(&self) -> bool {
        let slot = self.session.table().slot(self.slot);
        slot.is_none_or(|slot| slot.state().is_adopted() && !slot.is_held())
    }

    /// Call this once the pages are unregistered. It does not wait for a keeper that is stopped.
    pub fn release(&self) {
        let mut parts = self.session.lock();
        if parts.member_id().is_ok_and(|member| member.index() == self.pinner.member) {
            parts.pins.remove(self.slot, self.pinner.is_writable);
            drop(parts);
            self.session.post(&Request::Unpin { slot: self.slot, pinner: self.pinner });
        }
    }
}

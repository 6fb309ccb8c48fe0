//! Blocks whose pages may be registered with a device.
//!
//! A registration ties an address to the pages that were behind it at the time. So the keeper
//! leaves a pinned block's pages alone, and pinned views have mappings of their own, which are
//! never copy-on-write in the process that registered them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use super::link::unexpected;
use super::session::Local;
use super::severance::sever;
use super::{Object, Session};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::format::PAGED_FROM_BYTES;
use crate::protocol::{Pinner, Reply, Request};
use crate::sys::Mapping;
use crate::{Error, Result};

#[derive(Debug, Default)]
pub(super) struct Pinning {
    /// The whole arena, read-only and writable. Each is mapped at its first use, for good.
    mappings: [Option<Mapping>; 2],
    /// The blocks that are pinned in the writable mapping, by slot.
    writable: BTreeMap<u32, Range<u64>>,
    /// Parts of the writable mapping may be copy-on-write, so nothing more is pinned.
    is_inherited: bool,
}

impl Pinning {
    /// A driver may keep registered ranges from children, which would fault on their views.
    pub(super) fn prepare_fork(&self) {
        self.mappings.iter().flatten().for_each(|mapping| _ = mapping.set_inherited(true));
    }
}

impl Local {
    /// In a forked child, whose writes must not reach what its parent sends to the device.
    pub(super) fn inherit_pins(&mut self) {
        let Some(mapping) = &self.pinning.mappings[1] else { return };
        self.pinning.is_inherited = true;
        for block in std::mem::take(&mut self.pinning.writable).into_values() {
            sever(mapping, &self.files, &block, None);
        }
    }
}

/// A block that keeps its pages, through any number of objects, until it is released.
///
/// It is no hold, so the block's producer recycles it as usual. Dropping it releases nothing,
/// since the pages may still be registered. A process has one for each block and kind of access.
#[derive(Debug)]
pub struct Pin {
    session: Arc<Session>,
    slot: u32,
    pinner: Pinner,
    block: Range<u64>,
    address: usize,
}

impl Object {
    /// Tells the object's block from every other that is pinned. `None` if it cannot be pinned.
    pub fn block_key(&self) -> Option<(u64, u32)> {
        let has_own_pages = self.copy.is_none() && self.bytes().len() as u64 > PAGED_FROM_BYTES;
        has_own_pages.then(|| (self.session().store_id(), self.held.id.slot()))
    }
}

impl Pin {
    /// Pins the object's block. `None` if the keeper declines, or in a fork of a pinning process.
    pub fn new(object: &Object, is_writable: bool, deadline: Deadline<'_>) -> Result<Option<Self>> {
        let (session, slot) = (object.session(), object.held.id.slot());
        if object.block_key().is_none() || session.lock().pinning.is_inherited {
            return Ok(None);
        }
        let pinner = Pinner { member: session.lock().member_id()?.index(), is_writable };
        let arena_start = session.map_for_pins(is_writable)?;
        let block =
            match session.call(&Request::Pin { object: object.held.id, pinner }, deadline)? {
                Reply::Pinned(Some(block)) => block,
                Reply::Pinned(None) => return Ok(None),
                other => return Err(unexpected(&other)),
            };
        if block.start > block.end || block.end > session.welcome.arena_bytes {
            return Err(Error::Protocol("the store pinned memory outside its arena".into()));
        }
        if is_writable {
            session.lock().pinning.writable.insert(slot, block.clone());
        }
        let address = arena_start + block.start as usize;
        Ok(Some(Self { session: session.clone(), slot, pinner, block, address }))
    }

    /// The whole pages to register.
    pub fn addresses(&self) -> Range<usize> {
        self.address..self.address + (self.block.end - self.block.start) as usize
    }

    /// Where an object in this block shows among those pages, for as long as it is held.
    pub fn address_of(&self, object: &Object) -> Option<usize> {
        let is_inside = object.block_key() == Some((self.session.store_id(), self.slot))
            && self.block.start <= object.extent.start
            && object.extent.end <= self.block.end;
        is_inside.then(|| self.address + (object.extent.start - self.block.start) as usize)
    }

    /// Whether the block is empty and will not be recycled, so that only pins keep it.
    pub fn is_recalled(&self) -> bool {
        let slot = self.session.table().slot(self.slot);
        slot.is_none_or(|slot| slot.state().is_adopted() && !slot.is_held())
    }

    /// Call this once the pages are unregistered.
    pub fn release(&self, deadline: Deadline<'_>) -> Result<()> {
        let mut local = self.session.lock();
        if local.member_id()?.index() != self.pinner.member {
            return Ok(());
        }
        if self.pinner.is_writable {
            local.pinning.writable.remove(&self.slot);
        }
        drop(local);
        let request = Request::Unpin { slot: self.slot, pinner: self.pinner };
        self.session.call_for_done(&request, deadline).map(drop)
    }
}

impl Session {
    /// Returns the address of the arena's first byte.
    fn map_for_pins(&self, is_writable: bool) -> Result<usize> {
        let files = self.files()?;
        let mut local = self.lock();
        let mapping = match &mut local.pinning.mappings[usize::from(is_writable)] {
            Some(mapping) => mapping,
            unmapped => {
                let map = |arena| Mapping::shared(arena, self.welcome.arena_bytes, is_writable);
                unmapped.insert(files.arena.get().and_then(map).context("map the store again")?)
            }
        };
        Ok(mapping.address(&(0..0)).expose_provenance())
    }
}

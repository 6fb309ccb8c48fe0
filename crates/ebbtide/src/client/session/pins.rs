//! The mappings of blocks that may be registered with a device.
//!
//! A registration ties an address to the pages that were behind it at the time. So these never turn
//! copy-on-write in the process that registered them, and a forked child gets copies.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::exposures::ExposedPages;
use crate::sys::Mapping;

#[derive(Debug, Default)]
pub(crate) struct Pins {
    /// By slot, and whether they are writable.
    mappings: BTreeMap<(u32, bool), Arc<Mapping>>,
    /// The writable ones that are in view, during a fork.
    copies: Vec<ExposedPages>,
    is_inherited: bool,
}

impl Pins {
    /// A child cannot use its parent's device.
    pub(crate) fn is_inherited(&self) -> bool {
        self.is_inherited
    }

    pub(crate) fn add(&mut self, slot: u32, is_writable: bool, mapping: Arc<Mapping>) {
        self.mappings.insert((slot, is_writable), mapping);
    }

    pub(crate) fn remove(&mut self, slot: u32, is_writable: bool) {
        self.mappings.remove(&(slot, is_writable));
    }

    pub(super) fn before_fork(&mut self, mut is_in_view: impl FnMut(u32) -> bool) {
        for (&(slot, is_writable), mapping) in &self.mappings {
            // A driver may keep registered ranges from children, which would fault on their views.
            let _ = mapping.set_inherited(true);
            if is_writable && is_in_view(slot) {
                let mut pages = ExposedPages::new(mapping.clone(), mapping.range());
                pages.take_snapshot();
                self.copies.push(pages);
            }
        }
    }

    pub(super) fn after_fork_in_parent(&mut self) {
        self.copies.clear();
    }

    pub(super) fn after_fork_in_child(&mut self) {
        self.copies.drain(..).for_each(|mut pages| pages.detach_from_parent());
        self.is_inherited |= !std::mem::take(&mut self.mappings).is_empty();
    }
}

//! The terms on which a node keeps a tenant's store.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use crate::Result;
use crate::error::Context;
use crate::keeper::core::{Budget, Share};
use crate::protocol::{Quota, RunningNode};
use crate::sys::Bell;

/// What a reload can change while the store lives on.
#[derive(Clone)]
pub(super) struct Terms {
    pub quota: Quota,
    pub spill_limit_bytes: Option<u64>,
    pub users: Vec<u32>,
    pub max_connections: usize,
    pub node: Arc<RunningNode>,
}

/// What the node and a tenant's thread share.
pub(super) struct Lease {
    pub name: String,
    /// Rings for new terms, and when another tenant waits for memory.
    pub bell: Bell,
    /// The node's keepers compare times, so they count from the same moment.
    pub started: Instant,
    budget: Budget,
    /// `None` once the lease has ended.
    terms: Mutex<Option<Terms>>,
}

impl Lease {
    /// It has no terms yet.
    pub(super) fn new(name: &str, budget: &Budget, started: Instant) -> Result<Self> {
        let bell = Bell::new().context("create an eventfd")?;
        Ok(Self {
            name: name.into(),
            bell,
            started,
            budget: budget.clone(),
            terms: Mutex::new(None),
        })
    }

    pub(super) fn terms(&self) -> Option<Terms> {
        self.terms.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub(super) fn open_share(&self) -> Share {
        let bell = self.bell.clone();
        self.budget.open(move || bell.ring())
    }

    pub(super) fn set_terms(&self, terms: Option<Terms>) {
        *self.terms.lock().unwrap_or_else(PoisonError::into_inner) = terms;
        self.bell.ring();
    }
}

//! Asking a keeper about its store, as a member or from outside.

use super::session::{Link, Session, unexpected};
use crate::Result;
use crate::deadline::{DEFAULT_TIMEOUT, Deadline};
use crate::protocol::{Address, Inventory, Reply, Request, Stats};

/// A store's statistics, without joining it.
pub fn observe(address: &Address) -> Result<Stats> {
    observe_stats(address, Deadline::after(DEFAULT_TIMEOUT))
}

/// The same, for a caller that will not wait long for a keeper that is stopped.
pub fn observe_stats(address: &Address, deadline: Deadline<'_>) -> Result<Stats> {
    stats(Link::dial(address, deadline, &mut None)?.link.call(&Request::Stats, deadline)?)
}

/// A store's members and its `largest` objects, without joining it.
pub fn observe_inventory(
    address: &Address,
    largest: usize,
    deadline: Deadline<'_>,
) -> Result<Inventory> {
    let mut link = Link::dial(address, deadline, &mut None)?.link;
    inventory(largest, |request| Ok(link.call(request, deadline)?))
}

/// What a member may ask about the store as a whole.
#[derive(Clone, Copy, Debug)]
pub struct Reports<'a>(pub &'a Session);

impl Reports<'_> {
    /// Where the memory is.
    pub fn stats(self, deadline: Deadline<'_>) -> Result<Stats> {
        stats(self.0.call(&Request::Stats, deadline)?)
    }

    /// The store's members, and its `largest` objects.
    pub fn inventory(self, largest: usize, deadline: Deadline<'_>) -> Result<Inventory> {
        inventory(largest, |request| self.0.call(request, deadline))
    }

    /// Has all warm memory returned to the kernel now.
    pub fn trim(self, deadline: Deadline<'_>) -> Result<()> {
        self.0.call_for_done(&Request::Trim, deadline).map(drop)
    }
}

fn stats(reply: Reply) -> Result<Stats> {
    match reply {
        Reply::Stats(stats) => Ok(stats),
        other => Err(unexpected(&other)),
    }
}

fn inventory(largest: usize, mut call: impl FnMut(&Request) -> Result<Reply>) -> Result<Inventory> {
    Inventory::gather(largest, |from_slot| {
        let largest = largest.try_into().unwrap_or(u16::MAX);
        match call(&Request::Inventory { from_slot, largest })? {
            Reply::Inventory(page) => Ok(page),
            other => Err(unexpected(&other)),
        }
    })
}

//! What a member has to ask the keeper for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Dialled, Failure, Files, Link, unexpected};
use super::{Ref, Session};
use crate::patience::Patience;
use crate::protocol::{Address, Inventory, NamedObject, Reply, Request, Stats, check_name};
use crate::table::{Hold, Table};
use crate::units::millis;
use crate::{Error, Result};

const MAX_IDLE_LINKS: usize = 4;
/// A keeper short of descriptors closes idle connections, and may close a new one too.
const CALL_TRIES: usize = MAX_IDLE_LINKS + 16;
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// A store's statistics, without joining it.
pub fn observe(address: &Address) -> Result<Stats> {
    observe_stats(address, Patience::of(Duration::ZERO))
}

/// The same, for a caller that will not wait long for a keeper that is stopped.
pub fn observe_stats(address: &Address, patience: Patience<'_>) -> Result<Stats> {
    match call_once(&mut Link::dial(address, patience)?.link, &Request::Stats, patience)? {
        Reply::Stats(stats) => Ok(stats),
        other => Err(unexpected(&other)),
    }
}

/// A store's members and its `largest` objects, without joining it.
pub fn observe_inventory(
    address: &Address,
    largest: usize,
    patience: Patience<'_>,
) -> Result<Inventory> {
    let mut link = Link::dial(address, patience)?.link;
    inventory(largest, |request| call_once(&mut link, request, patience))
}

fn call_once(link: &mut Link, request: &Request, patience: Patience<'_>) -> Result<Reply> {
    link.call(request, patience).map_err(|failure| match failure {
        Failure::HungUp => Error::keeper_died(),
        Failure::Other(error) => error,
    })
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

/// Has the keeper free the records of the dead, if `table` has none left. It may be stopped, and
/// a `fork` may be waiting, so this soon gives up.
pub(super) fn free_member_records(table: Table<'_>, call: impl FnOnce(&Request, Patience<'_>)) {
    if table.free_members().next().is_none() {
        let started = Instant::now();
        call(&Request::Probe, Patience::new(None, &|| started.elapsed() > PROBE_TIMEOUT));
    }
}

impl Session {
    pub(super) fn call(&self, request: &Request, patience: Patience<'_>) -> Result<Reply> {
        for _ in 0..CALL_TRIES {
            self.check_keeper()?;
            let idle = self.lock().links.pop();
            let mut link = match idle {
                Some(link) => link,
                None => self.redial(patience)?.link,
            };
            match link.call(request, patience) {
                Ok(reply) => {
                    let mut local = self.lock();
                    if local.links.len() < MAX_IDLE_LINKS {
                        local.links.push(link);
                    }
                    return Ok(reply);
                }
                Err(Failure::Other(error)) => return Err(error),
                Err(Failure::HungUp) => {}
            }
        }
        Err(Error::StoreGone(format!("the store at {} keeps hanging up", self.address)))
    }

    pub(super) fn call_for_done(&self, request: &Request, patience: Patience<'_>) -> Result<bool> {
        match self.call(request, patience)? {
            Reply::Done(done) => Ok(done),
            other => Err(unexpected(&other)),
        }
    }

    fn redial(&self, patience: Patience<'_>) -> Result<Dialled> {
        let dialled = Link::dial(&self.address, patience)?;
        if dialled.welcome == self.welcome { Ok(dialled) } else { Err(Error::keeper_died()) }
    }

    /// The store's files, fetched again if the program has closed our descriptors.
    pub(super) fn files(&self) -> Result<Arc<Files>> {
        let files = self.lock().files.clone();
        if files.arena.get().is_ok() && files.table.get().is_ok() {
            return Ok(files);
        }
        // The new descriptors may get the old numbers, which the old owners would then close.
        let fresh =
            self.redial(Patience::of(Duration::ZERO))?.files.ok_or_else(Error::keeper_died)?;
        let fresh = Arc::new(fresh);
        self.lock().files = fresh.clone();
        std::mem::forget(files);
        Ok(fresh)
    }

    pub fn set_name(
        &self,
        name: &str,
        object: &Ref,
        ttl: Option<Duration>,
        patience: Patience<'_>,
    ) -> Result<()> {
        check_name(name)?;
        self.check_own(object)?;
        let request =
            Request::SetName { name: name.into(), object: object.id(), ttl_ms: ttl.map(millis) };
        self.call_for_done(&request, patience).map(drop)
    }

    pub fn lookup(self: &Arc<Self>, name: &str, patience: Patience<'_>) -> Result<Option<Ref>> {
        check_name(name)?;
        loop {
            let wait_ms = patience.slice().as_micros().div_ceil(1000) as u16;
            match self.call(&Request::Lookup { name: name.into(), wait_ms }, patience)? {
                Reply::Object(Some(id)) => match self.take(id, Hold::Ref) {
                    // Replaced since the keeper answered.
                    Err(Error::ObjectGone(_)) => {}
                    held => return held.map(|held| Some(Ref(held))),
                },
                Reply::Object(None) if patience.is_over() => return Ok(None),
                Reply::Object(None) => {}
                other => return Err(unexpected(&other)),
            }
            patience.check()?;
        }
    }

    pub fn delete(&self, name: &str, patience: Patience<'_>) -> Result<bool> {
        check_name(name)?;
        self.call_for_done(&Request::Delete { name: name.into() }, patience)
    }

    pub fn names(&self, patience: Patience<'_>) -> Result<Vec<NamedObject>> {
        let mut names = Vec::<NamedObject>::new();
        loop {
            let after = names.last().map_or_else(String::new, |last| last.name.clone());
            match self.call(&Request::List { after }, patience)? {
                Reply::Names(page) if page.is_empty() => return Ok(names),
                Reply::Names(page) => names.extend(page),
                other => return Err(unexpected(&other)),
            }
            patience.check()?;
        }
    }

    pub fn stats(&self, patience: Patience<'_>) -> Result<Stats> {
        match self.call(&Request::Stats, patience)? {
            Reply::Stats(stats) => Ok(stats),
            other => Err(unexpected(&other)),
        }
    }

    /// The store's members, and its `largest` objects.
    pub fn inventory(&self, largest: usize, patience: Patience<'_>) -> Result<Inventory> {
        inventory(largest, |request| self.call(request, patience))
    }

    /// Never call this with the session's lock held.
    pub(super) fn make_room_for_child(&self) {
        free_member_records(self.table(), |request, patience| _ = self.call(request, patience));
    }

    pub fn trim(&self, patience: Patience<'_>) -> Result<()> {
        self.call_for_done(&Request::Trim, patience).map(drop)
    }

    #[inline]
    pub(super) fn check_own(&self, object: &Ref) -> Result<()> {
        match object.session().store_id() == self.store_id() {
            true => Ok(()),
            false => Err(Error::ObjectGone(format!(
                "the ref belongs to another store ({}), and this one is {}",
                object.session().address,
                self.address
            ))),
        }
    }
}

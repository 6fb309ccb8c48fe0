//! What a member has to ask the keeper for.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::link::{Dialled, Failure, Files, Link, unexpected};
use super::{Ref, Session};
use crate::deadline::Deadline;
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
    observe_stats(address, Deadline::after(Duration::ZERO))
}

/// The same, for a caller that will not wait long for a keeper that is stopped.
pub fn observe_stats(address: &Address, deadline: Deadline<'_>) -> Result<Stats> {
    match call_once(&mut Link::dial(address, deadline)?.link, &Request::Stats, deadline)? {
        Reply::Stats(stats) => Ok(stats),
        other => Err(unexpected(&other)),
    }
}

/// A store's members and its `largest` objects, without joining it.
pub fn observe_inventory(
    address: &Address,
    largest: usize,
    deadline: Deadline<'_>,
) -> Result<Inventory> {
    let mut link = Link::dial(address, deadline)?.link;
    inventory(largest, |request| call_once(&mut link, request, deadline))
}

fn call_once(link: &mut Link, request: &Request, deadline: Deadline<'_>) -> Result<Reply> {
    link.call(request, deadline).map_err(|failure| match failure {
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
pub(super) fn free_member_records(table: Table<'_>, call: impl FnOnce(&Request, Deadline<'_>)) {
    if table.free_members().next().is_none() {
        let started = Instant::now();
        call(&Request::Probe, Deadline::new(None, &|| started.elapsed() > PROBE_TIMEOUT));
    }
}

impl Session {
    pub(super) fn call(&self, request: &Request, deadline: Deadline<'_>) -> Result<Reply> {
        for _ in 0..CALL_TRIES {
            self.check_keeper()?;
            let idle = self.lock().links.pop();
            let mut link = match idle {
                Some(link) => link,
                None => self.redial(deadline)?.link,
            };
            match link.call(request, deadline) {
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

    pub(super) fn call_for_done(&self, request: &Request, deadline: Deadline<'_>) -> Result<bool> {
        match self.call(request, deadline)? {
            Reply::Done(done) => Ok(done),
            other => Err(unexpected(&other)),
        }
    }

    fn redial(&self, deadline: Deadline<'_>) -> Result<Dialled> {
        let dialled = Link::dial(&self.address, deadline)?;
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
            self.redial(Deadline::after(Duration::ZERO))?.files.ok_or_else(Error::keeper_died)?;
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
        deadline: Deadline<'_>,
    ) -> Result<()> {
        check_name(name)?;
        self.check_own(object)?;
        let request =
            Request::SetName { name: name.into(), object: object.id(), ttl_ms: ttl.map(millis) };
        self.call_for_done(&request, deadline).map(drop)
    }

    pub fn lookup(self: &Arc<Self>, name: &str, deadline: Deadline<'_>) -> Result<Option<Ref>> {
        check_name(name)?;
        loop {
            let wait_ms = deadline.slice().as_micros().div_ceil(1000) as u16;
            match self.call(&Request::Lookup { name: name.into(), wait_ms }, deadline)? {
                Reply::Object(Some(id)) => match self.take(id, Hold::Ref) {
                    // Replaced since the keeper answered.
                    Err(Error::ObjectGone(_)) => {}
                    held => return held.map(|held| Some(Ref(held))),
                },
                Reply::Object(None) if deadline.is_over() => return Ok(None),
                Reply::Object(None) => {}
                other => return Err(unexpected(&other)),
            }
            deadline.check()?;
        }
    }

    pub fn delete(&self, name: &str, deadline: Deadline<'_>) -> Result<bool> {
        check_name(name)?;
        self.call_for_done(&Request::Delete { name: name.into() }, deadline)
    }

    pub fn names(&self, deadline: Deadline<'_>) -> Result<Vec<NamedObject>> {
        let mut names = Vec::<NamedObject>::new();
        loop {
            let after = names.last().map_or_else(String::new, |last| last.name.clone());
            match self.call(&Request::List { after }, deadline)? {
                Reply::Names(page) if page.is_empty() => return Ok(names),
                Reply::Names(page) => names.extend(page),
                other => return Err(unexpected(&other)),
            }
            deadline.check()?;
        }
    }

    pub fn stats(&self, deadline: Deadline<'_>) -> Result<Stats> {
        match self.call(&Request::Stats, deadline)? {
            Reply::Stats(stats) => Ok(stats),
            other => Err(unexpected(&other)),
        }
    }

    /// The store's members, and its `largest` objects.
    pub fn inventory(&self, largest: usize, deadline: Deadline<'_>) -> Result<Inventory> {
        inventory(largest, |request| self.call(request, deadline))
    }

    /// Never call this with the session's lock held.
    pub(super) fn make_room_for_child(&self) {
        free_member_records(self.table(), |request, deadline| _ = self.call(request, deadline));
    }

    pub fn trim(&self, deadline: Deadline<'_>) -> Result<()> {
        self.call_for_done(&Request::Trim, deadline).map(drop)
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

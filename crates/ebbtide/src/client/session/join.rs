//! Becoming a member of a store.

use std::sync::{Arc, Mutex};

use super::fork;
use super::job::Job;
use super::link::{Files, Link};
use super::links::Links;
use super::locator::Locator;
use super::member::Member;
use super::state::{Parts, Session};
use crate::deadline::Deadline;
use crate::error::Context;
use crate::protocol::{Address, Request, Welcome};
use crate::sys::{self, GrowingWords};
use crate::table::{MAX_SLOTS, Table};
use crate::{Error, Result};

/// This process's session with a store, if it has one.
pub fn find_session(store_id: u64) -> Option<Arc<Session>> {
    fork::find(store_id)
}

/// Joins the store at `address`, or returns this process's session with it.
pub fn join(address: &Address, job: Job, deadline: Deadline<'_>) -> Result<Arc<Session>> {
    let dialled = Link::dial(address, deadline, &mut None)?;
    let welcome = dialled.welcome;
    let (link, files) = dialled.into_membership(address)?;
    fork::find_or_register(welcome.store_id, || enter(address, job, welcome, Some(link), files))
}

/// Joins the store that another process has named, even if its keeper has stopped or gone.
pub fn reach(locator: &Locator, job: Job, deadline: Deadline<'_>) -> Result<Arc<Session>> {
    let (link, files) = match locator.dial(deadline) {
        Ok((link, files)) => (Some(link), files),
        Err(error @ Error::StoreGone(_)) => (None, locator.files_from_holder().or(Err(error))?),
        Err(error) => return Err(error),
    };
    let (address, welcome) = (locator.address(), locator.welcome);
    fork::find_or_register(welcome.store_id, || enter(&address, job, welcome, link, files))
}

fn enter(
    address: &Address,
    job: Job,
    welcome: Welcome,
    mut link: Option<Link>,
    files: Files,
) -> Result<Session> {
    let arena_fd = files.arena.get().context("use the arena")?;
    let table_fd = files.table.get().context("use the table")?;
    let table_bytes = Table::word_count(welcome.slots.min(MAX_SLOTS)) as u64 * 8;
    let has_size = |fd, bytes| {
        rustix::fs::fstat(fd).is_ok_and(|stat| u64::try_from(stat.st_size) == Ok(bytes))
    };
    if welcome.slots > MAX_SLOTS
        || !has_size(arena_fd, welcome.arena_bytes)
        || !has_size(table_fd, table_bytes)
    {
        return Err(Error::Protocol("the store's files are not the size that it says".into()));
    }
    let first_bytes = Table::first_word_count(welcome.slots) as u64 * 8;
    let words = GrowingWords::map(table_fd, first_bytes, table_bytes)
        .context("map the store (is `ulimit -v` set?)")?;
    let table = Table::growing(&words, welcome.slots);
    if table.free_members().next().is_none() {
        link.take_if(|link| link.call(&Request::Probe, Deadline::now()).is_err());
    }
    let member = Member::enrol(table, table_fd)?;
    member.settle(table, &sys::process::own_label());
    let mut links = Links::default();
    link.into_iter().for_each(|link| links.put_back(link));
    let parts = Mutex::new(Parts::new(member, links, files));
    Ok(Session { welcome, job, address: address.clone(), words, parts })
}

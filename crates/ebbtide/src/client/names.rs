//! Objects that the keeper holds under a name.

use std::sync::Arc;
use std::time::Duration;

use super::reference::Ref;
use super::session::{Held, Session, unexpected};
use crate::deadline::Deadline;
use crate::protocol::{NamedObject, Reply, Request, check_name};
use crate::table::Hold;
use crate::units::millis;
use crate::{Error, Result};

/// A store's names.
#[derive(Clone, Copy, Debug)]
pub struct Names<'a>(pub &'a Arc<Session>);

impl Names<'_> {
    /// Keeps `object` under `name` until it is deleted or replaced, or `ttl` has passed.
    pub fn set(
        self,
        name: &str,
        object: &Ref,
        ttl: Option<Duration>,
        deadline: Deadline<'_>,
    ) -> Result<()> {
        check_name(name)?;
        object.check_is_in(self.0)?;
        let request =
            Request::SetName { name: name.into(), object: object.id(), ttl_ms: ttl.map(millis) };
        self.0.call_for_done(&request, deadline).map(drop)
    }

    /// Waits until `deadline` for the name to appear.
    pub fn lookup(self, name: &str, deadline: Deadline<'_>) -> Result<Option<Ref>> {
        self.lookup_until(name, deadline, deadline)
    }

    /// Waits `until` for the name, and until `deadline` for the keeper.
    pub fn lookup_until(
        self,
        name: &str,
        until: Deadline<'_>,
        deadline: Deadline<'_>,
    ) -> Result<Option<Ref>> {
        check_name(name)?;
        loop {
            let request = Request::Lookup { name: name.into(), wait_ms: until.slice_ms() };
            match self.0.call(&request, deadline)? {
                Reply::Object(Some(id)) => match Held::take(self.0, id, Hold::Ref) {
                    // Replaced since the keeper answered.
                    Err(Error::ObjectGone(_)) => {}
                    held => return held.map(|held| Some(Ref(held))),
                },
                Reply::Object(None) if until.is_over() => return Ok(None),
                Reply::Object(None) => {}
                other => return Err(unexpected(&other)),
            }
            deadline.check()?;
        }
    }

    /// Returns whether the name existed.
    pub fn delete(self, name: &str, deadline: Deadline<'_>) -> Result<bool> {
        check_name(name)?;
        self.0.call_for_done(&Request::Delete { name: name.into() }, deadline)
    }

    /// In order.
    pub fn list(self, deadline: Deadline<'_>) -> Result<Vec<NamedObject>> {
        list_pages(|request| deadline.check().and_then(|()| self.0.call(request, deadline)))
    }
}

pub(super) fn list_pages(
    mut call: impl FnMut(&Request) -> Result<Reply>,
) -> Result<Vec<NamedObject>> {
    let mut names = Vec::<NamedObject>::new();
    loop {
        let after = names.last().map_or_else(String::new, |last| last.name.clone());
        match call(&Request::List { after })? {
            Reply::Names(page) if page.is_empty() => return Ok(names),
            Reply::Names(page) => names.extend(page),
            other => return Err(unexpected(&other)),
        }
    }
}

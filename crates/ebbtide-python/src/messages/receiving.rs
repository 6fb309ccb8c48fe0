//! Turning a message's tickets back into its parts.

use std::sync::Arc;

use ebbtide::Error;
use ebbtide::internal::{Contents, Layout, Locator, Object, Session, Ticket};
use pyo3::prelude::*;

use super::envelope::{Envelope, Place};
use crate::errors::{OrRaise, damaged};
use crate::hooks::hooks;
use crate::memory::buffer::{Access, Buffer};
use crate::waiting::{Countdown, NO_WAIT, attempt, duration};
use crate::{heap, parts, refs, sessions};

/// A message that has left its queue, and whose parts are yet to be fetched.
#[pyclass(module = "ebbtide._native")]
pub(crate) struct Arrival {
    envelope: Envelope,
    enclosed: Vec<Buffer>,
    /// The bundle if there is one, and then the parts that are alone, as far as they are fetched.
    fetched: Vec<Object>,
    /// Whether the last `fetch` failed for a reason that may pass.
    #[pyo3(get)]
    is_stalled: bool,
}

/// Calls `read` with a session, or copies the object if this process cannot be a member or map it.
pub(super) fn fetch_somehow(
    py: Python<'_>,
    locator: &[u8],
    ticket: Ticket,
    read: impl FnOnce(&Arc<Session>) -> PyResult<Result<Object, Error>>,
) -> PyResult<Result<Object, Error>> {
    let failure = match sessions::reach(py, locator, NO_WAIT)?.map(|session| read(&session)) {
        Ok(Ok(Err(failure))) | Err(failure) => failure,
        Ok(read) => return read,
    };
    let copy = py.detach(|| ticket.copy_as_guest(&Locator::from_bytes(locator)?));
    Ok(copy.or(Err(failure)))
}

impl Arrival {
    pub(super) fn new(container: &Bound<'_, Buffer>) -> PyResult<Self> {
        let mut parts = parts::read(container)?.into_iter().map(|(part, _)| part);
        let envelope = parts.next().and_then(|part| postcard::from_bytes(part.bytes()).ok());
        let envelope = envelope.ok_or_else(|| damaged("the message"))?;
        Ok(Self { envelope, enclosed: parts.collect(), fetched: Vec::new(), is_stalled: false })
    }

    pub(super) fn fallback(&self) -> Option<&str> {
        self.envelope.fallback.as_deref()
    }

    /// Stays a member of the store for the next message, if this is the first from there.
    pub(super) fn join_store(&self, py: Python<'_>) -> PyResult<()> {
        let locator = &self.envelope.locator;
        let is_new = |id| ebbtide::internal::find_session(id).is_none();
        if Locator::store_id_in(locator).is_some_and(is_new) {
            let _else_as_a_guest = sessions::reach(py, locator, NO_WAIT)?.inspect(sessions::keep);
        }
        Ok(())
    }

    /// Whether nothing is left to wait for.
    pub(super) fn is_complete(&self) -> bool {
        self.envelope.tickets().count() == self.fetched.len()
    }

    pub(super) fn fetched_bytes(&self) -> usize {
        self.fetched.iter().map(|object| object.as_ptr().len()).sum()
    }

    fn parts<'py>(&mut self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let whole = |object: Object| {
            let Layout { contents, data } = object.layout().or_raise()?;
            let access = if contents == Contents::InUse { Access::Shared } else { Access::Sole };
            Ok(Buffer::of_object(object, access, data))
        };
        let mut fetched = std::mem::take(&mut self.fetched).into_iter().map(whole);
        let bundle: Option<PyResult<_>> = self.envelope.bundle.and_then(|_| fetched.next());
        let bundle = bundle.map(|bundle| parts::read(&Bound::new(py, bundle?)?)).transpose()?;
        let mut bundled = bundle.into_iter().flatten().map(|(part, _)| part);
        let mut enclosed = std::mem::take(&mut self.enclosed).into_iter();
        let part = |(number, place): (usize, &Place)| {
            let bytes = match place {
                Place::Enclosed => enclosed.next(),
                Place::Bundled => bundled.next(),
                Place::Alone(_) => fetched.next().transpose()?,
                Place::Ref { locator, ticket } => {
                    return Ok(Bound::new(py, refs::redeem_ref(py, locator, ticket)?)?.into_any());
                }
            };
            let bytes = bytes.ok_or_else(|| damaged("the message"))?;
            if number == 0 {
                heap::note_unpickling(bytes.bytes().len());
            }
            // The first part is the pickle, which is only read.
            Ok(Bound::new(py, if number == 0 { bytes } else { bytes.writable(py)? })?.into_any())
        };
        self.envelope.places.iter().enumerate().map(part).collect()
    }

    pub(super) fn unpickle<'py>(
        &mut self,
        loads: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        crate::unpickle::unpickle(loads, self.parts(loads.py())?)
    }
}

#[pymethods]
impl Arrival {
    /// May wait for the disk, and for a silent keeper until `timeout`. After a failure, what was
    /// fetched is kept for another try.
    pub(super) fn fetch(&mut self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        let countdown = Countdown::new(duration("timeout", timeout)?);
        let missing: Vec<_> = self.envelope.tickets().skip(self.fetched.len()).copied().collect();
        self.is_stalled = true;
        for ticket in missing {
            let ticket = Ticket::from_bytes(&ticket).or_raise()?;
            let receive = |session: &Arc<Session>| match ticket.try_receive(session).transpose() {
                Some(received) => Ok(received),
                None => attempt(py, countdown.left(), |deadline| ticket.receive(session, deadline)),
            };
            let fetched = fetch_somehow(py, &self.envelope.locator, ticket, receive)?;
            let is_lost = match &fetched {
                Err(Error::ObjectGone(_) | Error::Protocol(_)) => true,
                Err(_) => has_lost_its_keeper(&self.envelope.locator),
                Ok(_) => false,
            };
            self.is_stalled = !is_lost;
            self.fetched.push(fetched.or_raise()?);
        }
        self.is_stalled = false;
        Ok(())
    }

    /// The value, once `fetch` has succeeded.
    pub(super) fn load<'py>(&mut self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        self.unpickle(hooks()?.loads.bind(py))
    }
}

fn has_lost_its_keeper(locator: &[u8]) -> bool {
    let session = Locator::store_id_in(locator).and_then(ebbtide::internal::find_session);
    session.is_none_or(|session| session.check_keeper().is_err())
}

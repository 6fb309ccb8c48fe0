//! `Ref`, and its two kinds of pickle.

use std::sync::{Arc, OnceLock};

use ebbtide::Error;
use ebbtide::internal::{
    Address, Locator, ObjectId, Scope, Stay, Ticket, find_session, open_session,
};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::errors::{OrRaise, exception, to_python};
use crate::hooks::hooks;
use crate::sessions;
use crate::waiting::{NO_WAIT, USUAL_WAIT, attempt, blocking};

/// Keeps an object alive. Dropping the last ref and view frees it.
#[pyclass(module = "ebbtide", frozen, weakref)]
pub(crate) struct Ref {
    store_id: u64,
    id: ObjectId,
    /// `None` if it was unpickled before this process could reach its store.
    held: Option<ebbtide::Ref>,
    /// Then, its hold from the first use on.
    revived: OnceLock<Box<ebbtide::Ref>>,
}

impl From<ebbtide::Ref> for Ref {
    #[inline]
    fn from(held: ebbtide::Ref) -> Self {
        let (store_id, id) = (held.session().store_id(), held.id());
        Self { store_id, id, held: Some(held), revived: OnceLock::new() }
    }
}

impl Ref {
    fn unheld(store_id: u64, id: ObjectId) -> Self {
        Self { store_id, id, held: None, revived: OnceLock::new() }
    }

    #[inline]
    pub(crate) fn held_already(&self) -> Option<&ebbtide::Ref> {
        self.held.as_ref().or_else(|| self.revived.get().map(Box::as_ref))
    }

    #[inline]
    pub(crate) fn held(&self) -> PyResult<&ebbtide::Ref> {
        if let Some(held) = self.held_already() {
            return Ok(held);
        }
        let session = find_session(self.store_id).ok_or_else(|| {
            let why = "the ref belongs to another store, which this process is not connected to";
            exception("ObjectGone", why)
        })?;
        let held = ebbtide::Ref::revive(&session, self.id).or_raise()?;
        Ok(self.revived.get_or_init(|| held.into()))
    }
}

/// A ticket in `scope` if that is in the object's store, and otherwise in the job's.
pub(crate) fn issue(
    object: &ebbtide::Ref,
    scope: Option<&Scope>,
    stay: Stay,
    deadline: ebbtide::internal::Deadline<'_>,
) -> ebbtide::Result<Ticket> {
    match scope.filter(|scope| Arc::ptr_eq(scope.0.session(), object.session())) {
        Some(scope) => scope.issue(object, stay, deadline),
        None => Scope::of_job(object.session(), deadline)?.issue(object, stay, deadline),
    }
}

/// A ticket of the job's.
pub(crate) fn issue_for_job(py: Python<'_>, object: &ebbtide::Ref) -> PyResult<Vec<u8>> {
    let ticket =
        blocking(py, USUAL_WAIT, |deadline| issue(object, None, Stay::Anywhere, deadline))?;
    Ok(ticket.to_bytes().into())
}

#[pymethods]
impl Ref {
    /// The arguments for `redeem_ref`, which keep the object alive on the way.
    fn _issue(&self, py: Python<'_>) -> PyResult<(Vec<u8>, Vec<u8>)> {
        let object = self.held()?;
        Ok((sessions::introduce(object.session()), issue_for_job(py, object)?))
    }

    /// A plain pickle keeps nothing alive, and has no secret in it.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let address = self.held_already().map(|held| held.session().address());
        let path =
            address.filter(|address| matches!(address, Address::Path(_))).map(Address::to_bytes);
        let path = path.map(|path| PyBytes::new(py, &path));
        (&hooks()?.load_ref, (self.store_id, self.id.0, path)).into_pyobject(py)
    }

    fn __copy__(this: Py<Self>) -> Py<Self> {
        this
    }

    fn __deepcopy__(this: Py<Self>, _memo: Py<PyAny>) -> Py<Self> {
        this
    }

    fn __eq__(&self, other: &Self) -> bool {
        (self.store_id, self.id) == (other.store_id, other.id)
    }

    fn __hash__(&self) -> u64 {
        self.store_id ^ self.id.0.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32)
    }

    fn __repr__(&self) -> String {
        format!("<ebbtide.Ref {:016x} in store {:016x}>", self.id.0, self.store_id)
    }
}

/// Unpickles a plain pickle.
#[pyfunction]
pub(crate) fn load_ref(
    py: Python<'_>,
    store_id: u64,
    id: u64,
    path: Option<&[u8]>,
) -> PyResult<Ref> {
    let session = match find_session(store_id) {
        Some(session) => Ok(session),
        None => {
            let job = sessions::current_job(py)?;
            let address = path.map_or_else(|| job.address(), Address::from_bytes);
            attempt(py, USUAL_WAIT, |deadline| open_session(&address, job, deadline))?
        }
    };
    match session {
        Ok(session) if session.store_id() == store_id => {
            ebbtide::Ref::revive(&session, ObjectId(id)).map(Ref::from).or_raise()
        }
        Ok(_) | Err(Error::StoreGone(_)) => Ok(Ref::unheld(store_id, ObjectId(id))),
        Err(error) => Err(to_python(error)),
    }
}

/// If the object is out of reach, using the ref says so. Raising here would lose the rest of the
/// message, and with it a pool's task.
#[pyfunction]
pub(crate) fn redeem_ref(py: Python<'_>, locator: &[u8], ticket: &[u8]) -> PyResult<Ref> {
    let ticket = Ticket::from_bytes(ticket).or_raise()?;
    let session = sessions::reach(py, locator, NO_WAIT)?;
    let held = py.detach(|| ticket.redeem(&session?));
    let store_id = Locator::store_id_in(locator).unwrap_or_default();
    Ok(held.map_or_else(|_| Ref::unheld(store_id, ticket.object()), Ref::from))
}

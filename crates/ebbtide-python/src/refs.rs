//! `Ref`, and its two kinds of pickle.

use std::sync::{Arc, OnceLock};

use ebbtide::internal::{Address, ObjectId, Scope as StoreScope, Session, Ticket};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use crate::calls::{NO_WAIT, OrRaise, blocking, errors};
use crate::scope::Scope;
use crate::sessions::{self, Whereabouts};
use crate::store::Store;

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
    #[inline]
    fn held_already(&self) -> Option<&ebbtide::Ref> {
        self.held.as_ref().or_else(|| self.revived.get().map(Box::as_ref))
    }

    #[inline]
    pub(crate) fn held(&self) -> PyResult<&ebbtide::Ref> {
        if let Some(held) = self.held_already() {
            return Ok(held);
        }
        let session = Session::find(self.store_id).ok_or_else(|| {
            errors::ObjectGone::new_err(
                "the ref belongs to another store, which this process is not connected to",
            )
        })?;
        let held = session.revive(self.id).or_raise()?;
        Ok(self.revived.get_or_init(|| held.into()))
    }
}

/// A ticket in `scope` if that is in the object's store, and otherwise in the job's.
pub(crate) fn issue(
    py: Python<'_>,
    object: &ebbtide::Ref,
    scope: Option<&StoreScope>,
) -> PyResult<(Whereabouts, Vec<u8>)> {
    let session = object.session();
    let ticket = blocking(py, NO_WAIT, |deadline| match scope {
        Some(scope) if Arc::ptr_eq(scope.0.session(), session) => scope.issue(object, deadline),
        _ => session.job_scope(deadline)?.issue(object, deadline),
    })?;
    Ok((sessions::lend(session), ticket.to_bytes().into()))
}

pub(crate) fn redeem(py: Python<'_>, store: &Whereabouts, ticket: &[u8]) -> PyResult<ebbtide::Ref> {
    let session = sessions::reach(py, store.0, &Address::from_bytes(&store.1))?;
    blocking(py, NO_WAIT, |deadline| session.redeem(Ticket::from_bytes(ticket)?, deadline))
}

#[pymethods]
impl Ref {
    /// The arguments for `redeem_ref`, which keep the object alive on the way.
    #[pyo3(signature = (scope=None))]
    fn _issue(&self, py: Python<'_>, scope: Option<&Scope>) -> PyResult<(Whereabouts, Vec<u8>)> {
        issue(py, self.held()?, scope.map(|scope| &scope.0))
    }

    #[getter]
    fn _store(&self) -> PyResult<Store> {
        Ok(Store::new(self.held()?.session().clone()))
    }

    /// A plain pickle keeps nothing alive, and has no secret in it.
    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let address = self.held_already().map(|held| held.session().address());
        let path =
            address.filter(|address| matches!(address, Address::Path(_))).map(Address::to_bytes);
        let load = py.import("ebbtide._native")?.getattr("load_ref")?;
        (load, (self.store_id, self.id.0, path.map(|path| PyBytes::new(py, &path))))
            .into_pyobject(py)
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

#[pyfunction]
pub(crate) fn load_ref(
    py: Python<'_>,
    store_id: u64,
    id: u64,
    path: Option<&[u8]>,
) -> PyResult<Ref> {
    let id = ObjectId(id);
    let address = match path {
        Some(path) => Address::from_bytes(path),
        None => sessions::current_job(py)?.address(),
    };
    match sessions::reach(py, store_id, &address) {
        Ok(session) => session.revive(id).map(Ref::from).or_raise(),
        Err(error) if error.is_instance_of::<errors::StoreGone>(py) => {
            Ok(Ref { store_id, id, held: None, revived: OnceLock::new() })
        }
        Err(error) => Err(error),
    }
}

#[pyfunction]
pub(crate) fn redeem_ref(py: Python<'_>, store: Whereabouts, ticket: &[u8]) -> PyResult<Ref> {
    redeem(py, &store, ticket).map(Ref::from)
}

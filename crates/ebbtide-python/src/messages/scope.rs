//! `Scope`: a queue's place in a store.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ebbtide::internal::{self, Contents, Layout, ObjectId, Writer};
use pyo3::prelude::*;

use crate::errors::OrRaise;
use crate::memory::buffer::Buffer;
use crate::reserve::reserve;
use crate::sessions;
use crate::store::Store;
use crate::waiting::{NO_WAIT, blocking};

/// Whatever was sent in a scope and never received is freed with the scope's last handle.
#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Scope {
    pub(super) scope: internal::Scope,
    /// What each message says of the store.
    pub(super) locator: Vec<u8>,
    /// An object of the last message that this handle sent.
    last_sent: AtomicU64,
}

impl Scope {
    /// A receiver can get the store's files from `owner_pid`, should the keeper be gone.
    pub(super) fn owned_by(scope: internal::Scope, owner_pid: u32) -> Self {
        let locator = scope.0.session().locator(owner_pid).to_bytes();
        // Nothing so far, and the scope is never in transit in itself.
        Self { locator, last_sent: scope.0.id().0.into(), scope }
    }

    pub(super) fn note_sent(&self, object: ObjectId) {
        self.last_sent.store(object.0, Relaxed);
    }

    /// Whether all that this handle has sent has been received.
    pub(super) fn is_drained(&self) -> bool {
        !self.scope.has_ticket_at(ObjectId(self.last_sent.load(Relaxed)))
    }
}

#[pymethods]
impl Scope {
    #[new]
    fn new(py: Python<'_>, store: &Store) -> PyResult<Self> {
        let session = store.session()?;
        let scope = blocking(py, NO_WAIT, |deadline| internal::Scope::open(&session, deadline))?;
        Ok(Self::owned_by(scope, std::process::id()))
    }

    /// The same one for all who know `key`. `None` until `owner_pid` has it too.
    #[staticmethod]
    fn with_key(
        py: Python<'_>,
        store: &Store,
        key: [u8; 16],
        owner_pid: u32,
    ) -> PyResult<Option<Self>> {
        let session = store.session()?;
        let scope =
            blocking(py, NO_WAIT, |deadline| internal::Scope::with_key(&session, key, deadline))?;
        Ok(scope.is_held_by(owner_pid).then(|| Self::owned_by(scope, owner_pid)))
    }

    /// The first two arguments for `attach`, which are good for as long as this lives.
    fn handle(&self) -> (Vec<u8>, u64) {
        (self.scope.0.session().locator(std::process::id()).to_bytes(), self.scope.0.id().0)
    }

    #[staticmethod]
    fn attach(py: Python<'_>, locator: &[u8], id: u64, owner_pid: u32) -> PyResult<Self> {
        let session = sessions::reach(py, locator, NO_WAIT)?.or_raise()?;
        Ok(Self::owned_by(internal::Scope::attach(&session, ObjectId(id)).or_raise()?, owner_pid))
    }

    #[getter]
    fn store(&self) -> Store {
        Store::new(self.scope.0.session().clone())
    }

    #[getter]
    fn has_keeper(&self) -> bool {
        self.scope.0.session().check_keeper().is_ok()
    }

    fn wind_down(&self, py: Python<'_>) -> bool {
        py.detach(|| self.scope.wind_down())
    }

    /// Memory to build in, which is then sent without a copy.
    fn reserve(&self, py: Python<'_>, len: usize) -> PyResult<Buffer> {
        let (session, layout) = (self.scope.0.session(), Layout::new(Contents::Bytes, len));
        reserve(py, session, &layout, Writer::Program, NO_WAIT).map(Buffer::reserved)
    }
}

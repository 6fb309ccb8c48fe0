//! Sending bytes through the store, while a ticket goes down somebody else's pipe.

use ebbtide::internal::{self, Address, Contents, Layout, Object, Ticket};
use pyo3::prelude::*;

use crate::allocator;
use crate::buffer::{Access, Buffer};
use crate::calls::{NO_WAIT, OrRaise, blocking, duration, errors};
use crate::refs;
use crate::sessions::{self, Whereabouts};
use crate::source::Source;
use crate::store::Store;
use crate::values::{self, Value};

/// Whatever was sent in a scope and never received is freed with the scope's last handle.
#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Scope(pub internal::Scope);

impl Scope {
    /// A new object's slot has room for the ticket, so this never asks the keeper.
    fn ticket_for(&self, object: &ebbtide::Ref) -> PyResult<Vec<u8>> {
        let deadline = internal::Deadline::new(None, &|| false);
        Ok(self.0.issue(object, deadline).or_raise()?.to_bytes().into())
    }
}

#[pymethods]
impl Scope {
    #[new]
    fn new(py: Python<'_>, store: &Store) -> PyResult<Self> {
        let session = store.session()?;
        blocking(py, NO_WAIT, |deadline| session.open_scope(deadline)).map(Self)
    }

    /// The arguments for `redeem`. The ticket is the job's, or the scope could keep itself open.
    fn issue(&self, py: Python<'_>) -> PyResult<(Whereabouts, Vec<u8>)> {
        refs::issue(py, &self.0.0, None)
    }

    #[staticmethod]
    fn redeem(py: Python<'_>, store: Whereabouts, ticket: &[u8]) -> PyResult<Self> {
        Ok(Self(internal::Scope(refs::redeem(py, &store, ticket)?)))
    }

    #[getter]
    fn store(&self) -> Store {
        Store::new(self.0.0.session().clone())
    }

    #[getter]
    fn whereabouts(&self) -> Whereabouts {
        let session = self.0.0.session();
        (session.store_id(), session.address().to_bytes())
    }

    /// Copies `parts` into one object, and returns a ticket for it.
    fn send(
        &self,
        py: Python<'_>,
        parts: Vec<Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<Vec<u8>> {
        let session = self.0.0.session();
        if let [part] = &parts[..]
            && let Some(loan) = allocator::send_loan(session, &Source::of(part)?, Contents::Lent)
        {
            return self.ticket_for(&loan);
        }
        let mut draft = values::write_parts(py, session, &parts, duration("timeout", timeout)?)?;
        self.ticket_for(&draft.seal().or_raise()?)
    }

    /// A ticket for `receive_plain`. `None` for a value that needs more than the shared layout.
    fn send_plain(
        &self,
        value: &Bound<'_, PyAny>,
        timeout: Option<f64>,
    ) -> PyResult<Option<Vec<u8>>> {
        let draft = values::copy_plain(self.0.0.session(), value, duration("timeout", timeout)?)?;
        draft.map(|mut draft| self.ticket_for(&draft.seal().or_raise()?)).transpose()
    }

    /// Memory to build in, which `send_in_place` then sends without a copy.
    fn reserve(&self, py: Python<'_>, len: usize) -> PyResult<Buffer> {
        let layout = Layout::new(Contents::Bytes, len);
        values::reserve(py, self.0.0.session(), &layout, true, NO_WAIT).map(Buffer::of_draft)
    }

    /// `None` if the buffer has been sent before, or is another process's or another store's.
    fn send_in_place(&self, buffer: &Buffer) -> PyResult<Option<Vec<u8>>> {
        let ours = buffer
            .draft()
            .filter(|draft| draft.session().store_id() == self.0.0.session().store_id());
        ours.and_then(|mut draft| draft.seal().ok())
            .map(|object| self.ticket_for(&object))
            .transpose()
    }
}

fn redeem_message(py: Python<'_>, store: &Whereabouts, ticket: &[u8]) -> PyResult<Object> {
    let session = sessions::reach(py, store.0, &Address::from_bytes(&store.1))?;
    let ticket = Ticket::from_bytes(ticket).or_raise()?;
    match session.try_redeem_once(ticket).or_raise()? {
        Some(message) => Ok(message),
        None => blocking(py, None, |deadline| session.redeem_once(ticket, deadline)),
    }
}

/// The writable array that a ticket from `send_plain` stands for.
#[pyfunction]
pub(crate) fn receive_plain<'py>(
    py: Python<'py>,
    store: Whereabouts,
    ticket: &[u8],
) -> PyResult<Bound<'py, PyAny>> {
    match values::read(py, redeem_message(py, &store, ticket)?, Access::Sole, true)? {
        Value::Plain(value) => Ok(value),
        Value::Parts(_) => Err(errors::ProtocolError::new_err("the ticket is not for an array")),
    }
}

/// The parts that a ticket stands for, as writable buffers.
#[pyfunction]
pub(crate) fn receive(py: Python<'_>, store: Whereabouts, ticket: &[u8]) -> PyResult<Vec<Buffer>> {
    let object = redeem_message(py, &store, ticket)?;
    let Layout { contents, data } = object.layout().or_raise()?;
    let has_parts = contents == Contents::Pickle;
    let access = if contents == Contents::Lent { Access::Shared } else { Access::Sole };
    let whole = Buffer::of_object(object, access, data);
    let parts = if has_parts { values::read_parts(&Bound::new(py, whole)?)? } else { vec![whole] };
    parts.iter().map(|part| part.writable(py)).collect()
}

//! Sending a view by reference, to any number of processes that will only read it.

use ebbtide::internal::{Object, Stay, Ticket};
use pyo3::prelude::*;

use super::receiving::fetch_somehow;
use super::scope::Scope;
use crate::errors::OrRaise;
use crate::memory::buffer::{Access, Buffer};
use crate::waiting::{NO_WAIT, USUAL_WAIT, attempt};
use crate::{refs, sessions};

/// A store, a ticket for an object in it, and the start and length of some of that object's bytes.
type Reference = (Vec<u8>, Vec<u8>, usize, usize);

/// The arguments for [`open_view`], with a ticket in `scope` or else in the job's. `None` unless
/// the store has the very bytes that the buffer has now, and can be asked to keep them.
#[pyfunction]
#[pyo3(signature = (buffer, scope=None, stays_in_memory=false))]
pub(crate) fn refer_to_view(
    py: Python<'_>,
    buffer: &Buffer,
    scope: Option<&Scope>,
    stays_in_memory: bool,
) -> PyResult<Option<Reference>> {
    let Some((object, start)) = buffer.unwritten_view(py) else { return Ok(None) };
    let Ok(object) = object.to_ref() else { return Ok(None) };
    let scope = scope.map(|scope| &scope.scope);
    let stay = if stays_in_memory { Stay::InMemory } else { Stay::Anywhere };
    let ticket = attempt(py, NO_WAIT, |until| refs::issue(&object, scope, stay, until))?;
    Ok(ticket.ok().map(|ticket| {
        (
            sessions::introduce(object.session()),
            ticket.to_bytes().into(),
            start,
            buffer.as_ptr().len(),
        )
    }))
}

#[pyfunction]
pub(crate) fn open_view(
    py: Python<'_>,
    locator: &[u8],
    ticket: &[u8],
    start: usize,
    len: usize,
) -> PyResult<Buffer> {
    let ticket = Ticket::from_bytes(ticket).or_raise()?;
    let read = |session: &_| attempt(py, USUAL_WAIT, |deadline| ticket.read(session, deadline));
    let object: Object = fetch_somehow(py, locator, ticket, read)?.or_raise()?;
    let all = 0..object.as_ptr().len();
    let whole = Bound::new(py, Buffer::of_object(object, Access::Shared, all))?;
    Buffer::part(&whole, start..start.saturating_add(len))
}

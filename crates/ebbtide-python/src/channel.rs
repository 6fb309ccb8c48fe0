//! The shared queue under `ebbtide.Queue`.

use std::time::{Duration, Instant};

use ebbtide::Queue;
use ebbtide::internal::{self, RawDraft};
use pyo3::prelude::*;
use pyo3::types::PyList;

use crate::buffer::Access;
use crate::calls::{DEFAULT_TIMEOUT_SECONDS, OrRaise, blocking, duration};
use crate::refs;
use crate::scope::Scope;
use crate::sessions::Whereabouts;
use crate::store::Store;
use crate::values::{self, Value};

#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Channel(Queue);

/// The store, tickets for the scope and the shared words, and the most messages.
type Handover = (Whereabouts, Vec<u8>, Vec<u8>, Option<u64>);

/// What is left of one timeout, across the steps of a put.
#[derive(Clone, Copy)]
struct Budget(Option<Instant>);

impl Budget {
    fn new(timeout: Option<f64>) -> PyResult<Self> {
        Ok(Self(
            duration("timeout", timeout)?.and_then(|timeout| Instant::now().checked_add(timeout)),
        ))
    }

    fn for_queue(self) -> Option<Duration> {
        self.0.map(|deadline| deadline.saturating_duration_since(Instant::now()))
    }

    /// A wait for memory is bounded even where a wait for the receiver is not.
    fn for_memory(self) -> Option<Duration> {
        self.for_queue().or(Some(Duration::from_secs_f64(DEFAULT_TIMEOUT_SECONDS)))
    }
}

impl Channel {
    fn has_room_within(&self, py: Python<'_>, budget: Budget) -> PyResult<bool> {
        self.0.session().check_keeper().or_raise()?;
        Ok(self.0.has_room().or_raise()?
            || blocking(py, budget.for_queue(), |deadline| self.0.wait_for_room(deadline))?)
    }

    fn send(&self, py: Python<'_>, draft: RawDraft, budget: Budget) -> PyResult<bool> {
        let mut message = match Queue::is_link(&draft) {
            true => self.0.prepare(draft, internal::Deadline::new(None, &|| false)).or_raise()?,
            false => blocking(py, budget.for_memory(), |deadline| self.0.prepare(draft, deadline))?,
        };
        Ok(self.0.try_send(&mut message).or_raise()?
            || blocking(py, budget.for_queue(), |deadline| self.0.send(&mut message, deadline))?)
    }
}

#[pymethods]
impl Channel {
    #[new]
    fn new(py: Python<'_>, store: &Store, max_len: Option<u64>) -> PyResult<Self> {
        let session = store.session()?;
        let timeout = Budget(None).for_memory();
        blocking(py, timeout, |deadline| Queue::create(&session, max_len, deadline)).map(Self)
    }

    /// The arguments for `redeem`.
    fn issue(&self, py: Python<'_>) -> PyResult<Handover> {
        let (scope, words, max_len) = self.0.parts();
        let (store, scope) = refs::issue(py, &scope.0, None)?;
        Ok((store, scope, refs::issue(py, words, None)?.1, max_len))
    }

    #[staticmethod]
    fn redeem(
        py: Python<'_>,
        store: Whereabouts,
        scope: &[u8],
        words: &[u8],
        max_len: Option<u64>,
    ) -> PyResult<Self> {
        let scope = internal::Scope(refs::redeem(py, &store, scope)?);
        Queue::assemble(scope, refs::redeem(py, &store, words)?, max_len).map(Self).or_raise()
    }

    #[getter]
    fn scope(&self) -> Scope {
        Scope(self.0.parts().0.clone())
    }

    #[getter]
    fn can_spill(&self) -> bool {
        self.0.session().can_spill()
    }

    /// Whether there was room in time. `None`, once there is room, if the value needs pickling.
    fn put_plain(&self, value: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Option<bool>> {
        let (py, budget) = (value.py(), Budget::new(timeout)?);
        if !self.has_room_within(py, budget)? {
            return Ok(Some(false));
        }
        let draft = values::copy_plain(self.0.session(), value, budget.for_memory())?;
        draft.map(|draft| self.send(py, draft, budget)).transpose()
    }

    /// Empties `tickets` once the pickle is sent, in a step that no interrupt can split.
    fn put_pickle(
        &self,
        pickle: Bound<'_, PyAny>,
        tickets: &Bound<'_, PyList>,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let (py, budget) = (pickle.py(), Budget::new(timeout)?);
        let draft = values::write_parts(py, self.0.session(), &[pickle], budget.for_memory())?;
        let is_sent = self.send(py, draft, budget)?;
        if is_sent {
            tickets.del_slice(0, tickets.len())?;
        }
        Ok(is_sent)
    }

    /// `None` if nothing came in time; otherwise a value, and whether it is a pickle.
    fn get<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, bool)>> {
        let message = match self.0.try_receive().or_raise()? {
            None => {
                blocking(py, duration("timeout", timeout)?, |deadline| self.0.receive(deadline))?
            }
            message => message,
        };
        let Some(message) = message else { return Ok(None) };
        match values::read(py, message, Access::Sole, true)? {
            Value::Plain(value) => Ok(Some((value, false))),
            Value::Parts(mut parts) => Ok(Some((parts.pop().into_pyobject(py)?, true))),
        }
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.0.len().or_raise()? as usize)
    }

    fn has_room(&self) -> PyResult<bool> {
        self.0.has_room().or_raise()
    }
}

//! The shared queue under `ebbtide.Queue`.

use std::time::Duration;

use ebbtide::Queue;
use ebbtide::internal::{self, Deadline, RawDraft, Ticket};
use pyo3::prelude::*;

use super::receiving::Arrival;
use super::sending::{Outgoing, Part, Route};
use crate::errors::{OrRaise, damaged};
use crate::memory::allocator;
use crate::memory::buffer::Access;
use crate::memory::source::Source;
use crate::store::Store;
use crate::values::{self, Value};
use crate::waiting::{Countdown, USUAL_WAIT, blocking, duration};
use crate::{parts, refs, sessions};

#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Channel(Queue);

/// The store, tickets for the scope and the shared words, and the most messages.
type Handover = (Vec<u8>, Vec<u8>, Vec<u8>, Option<u64>);

/// A wait for memory is bounded even where a wait for the receiver is not.
fn for_memory(countdown: Countdown) -> Option<Duration> {
    countdown.left().or(USUAL_WAIT)
}

impl Channel {
    fn has_room_within(&self, py: Python<'_>, countdown: Countdown) -> PyResult<bool> {
        self.0.session().check_keeper().or_raise()?;
        Ok(self.0.has_room().or_raise()?
            || blocking(py, countdown.left(), |deadline| self.0.wait_for_room(deadline))?)
    }

    fn send(&self, py: Python<'_>, draft: RawDraft, countdown: Countdown) -> PyResult<bool> {
        let mut message = match Queue::is_link(&draft) {
            true => self.0.prepare(draft, Deadline::never()).or_raise()?,
            false => blocking(py, for_memory(countdown), |until| self.0.prepare(draft, until))?,
        };
        Ok(self.0.try_send(&mut message).or_raise()?
            || blocking(py, countdown.left(), |deadline| self.0.send(&mut message, deadline))?)
    }
}

#[pymethods]
impl Channel {
    #[new]
    fn new(py: Python<'_>, store: &Store, max_len: Option<u64>) -> PyResult<Self> {
        let session = store.session()?;
        blocking(py, USUAL_WAIT, |deadline| Queue::create(&session, max_len, deadline)).map(Self)
    }

    /// The arguments for `redeem`. The tickets are the job's, or the scope could keep itself open.
    fn issue(&self, py: Python<'_>) -> PyResult<Handover> {
        let (scope, words, max_len) = self.0.parts();
        let (scope, words) = (refs::issue_for_job(py, &scope.0)?, refs::issue_for_job(py, words)?);
        Ok((sessions::introduce(self.0.session()), scope, words, max_len))
    }

    #[staticmethod]
    fn redeem(
        py: Python<'_>,
        locator: &[u8],
        scope: &[u8],
        words: &[u8],
        max_len: Option<u64>,
    ) -> PyResult<Self> {
        let session = sessions::reach(py, locator, USUAL_WAIT)?.or_raise()?;
        let redeem = |ticket| Ticket::from_bytes(ticket)?.redeem(&session);
        let assemble = || Queue::assemble(internal::Scope(redeem(scope)?), redeem(words)?, max_len);
        py.detach(assemble).map(Self).or_raise()
    }

    /// Whether there was room in time. `None`, once there is room, if the value needs pickling.
    fn put_plain(&self, value: &Bound<'_, PyAny>, timeout: Option<f64>) -> PyResult<Option<bool>> {
        let (py, countdown) = (value.py(), Countdown::new(duration("timeout", timeout)?));
        if !self.has_room_within(py, countdown)? {
            return Ok(Some(false));
        }
        let session = self.0.session();
        // An array that is in the store already travels without a copy, as a part.
        let draft = values::with_plain(value, |contents, source| {
            (!allocator::has(session, source))
                .then(|| values::write_plain(py, session, contents, source, for_memory(countdown)))
        });
        draft.flatten().map(|draft| self.send(py, draft?, countdown)).transpose()
    }

    /// Whether there was room in time.
    fn put_parts(
        &self,
        py: Python<'_>,
        parts: Vec<Bound<'_, PyAny>>,
        timeout: Option<f64>,
    ) -> PyResult<bool> {
        let countdown = Countdown::new(duration("timeout", timeout)?);
        let (session, parts) = (self.0.session(), parts.iter().map(Part::of));
        let parts = parts.collect::<PyResult<Vec<_>>>()?;
        let for_parts = Countdown::new(for_memory(countdown));
        let mut message = Outgoing::new(Some(self.0.parts().0), Route::Queue, for_parts);
        let enclosed = message.place(py, &parts, usize::MAX)?;
        if message.uses_store() {
            // Whoever has the queue is a member already.
            message.envelope.locator = session.store_id().to_le_bytes().into();
        }
        let envelope =
            postcard::to_stdvec(&message.envelope).map_err(|_| damaged("the message"))?;
        let envelope = Source::Fixed(&envelope);
        let sources = [&[&envelope], &enclosed[..]].concat();
        let is_sent = self.send(
            py,
            parts::write_object(py, session, &sources, for_parts.left())?,
            countdown,
        )?;
        if is_sent {
            message.mark_sent();
        }
        Ok(is_sent)
    }

    /// `None` if nothing came in time. Otherwise a value, or an `Arrival` and true.
    fn get<'py>(
        &self,
        py: Python<'py>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(Bound<'py, PyAny>, bool)>> {
        let message = match self.0.try_receive().or_raise()? {
            None => blocking(py, duration("timeout", timeout)?, |until| self.0.receive(until))?,
            message => message,
        };
        let Some(message) = message else { return Ok(None) };
        Ok(Some(match values::read(py, message, Access::Sole, true)? {
            Value::Plain(value) => (value, false),
            Value::Container(container) => match Arrival::new(&container)? {
                mut arrival if arrival.is_complete() => (arrival.load(py)?, false),
                arrival => (Bound::new(py, arrival)?.into_any(), true),
            },
        }))
    }

    fn __len__(&self) -> PyResult<usize> {
        Ok(self.0.len().or_raise()?.try_into().unwrap_or(usize::MAX))
    }

    fn has_room(&self) -> PyResult<bool> {
        self.0.has_room().or_raise()
    }
}

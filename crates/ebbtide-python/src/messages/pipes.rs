//! Messages for somebody else's pipe. A plain `pickle.loads` reads them, so only the sending side of
//! a queue needs to know.

use std::cell::Cell;

use ebbtide::internal::{Ticket, page_bytes};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::receiving::Arrival;
use super::scope::Scope;
use super::sending::{Outgoing, Part, Route};
use crate::errors::{OrRaise, damaged};
use crate::hooks::hooks;
use crate::memory::buffer::Buffer;
use crate::memory::source::Source;
use crate::meter::count_message;
use crate::parts::Index;
use crate::waiting::{Countdown, NO_WAIT};

/// A pickle that calls [`receive`] with bytes, whose length comes next.
const OPENING: &[u8] = b"\x80\x04cebbtide._native\nreceive\n(\x8e";
const CLOSING: &[u8] = b"tR.";

/// Below this, small parts together are quicker through the pipe.
const WORTH_A_BUNDLE_BYTES: usize = 4096;
/// A full pipe holds a fast sender back, and a ticket would not fill it. So each message is padded
/// in proportion to what it stands for, and this much fills the pipe.
const BYTES_PER_PIPE: usize = 8 << 20;
const PAGES_PER_PIPE: usize = 16;

/// At most all that a pipe holds, so that the sender waits for the receiver, as it would without us.
/// A receiver that keeps up is spared the padding, unless one message is enough to fill the pipe.
fn padded_bytes(message_bytes: usize, page_bytes: usize, is_drained: bool) -> usize {
    if is_drained && message_bytes < BYTES_PER_PIPE {
        return 0;
    }
    message_bytes.min(BYTES_PER_PIPE) * PAGES_PER_PIPE * page_bytes / BYTES_PER_PIPE
}

/// The message for `parts`, and the bytes that it stands for.
///
/// `absence` says why there is no `scope`. With `keeps_pipe_empty`, even small parts go through
/// the store, and the pipe does not bound what is in transit.
/// `loads` is pickled code for the function that unpickles the value, if that is not pickle's own.
#[pyfunction]
#[pyo3(signature = (scope, absence, parts, keeps_pipe_empty, loads=b"".as_slice()))]
pub(crate) fn send<'py>(
    py: Python<'py>,
    scope: Option<&Scope>,
    absence: &str,
    parts: Vec<Bound<'py, PyAny>>,
    keeps_pipe_empty: bool,
    loads: &[u8],
) -> PyResult<(Bound<'py, PyBytes>, usize)> {
    let parts = parts.iter().map(Part::of).collect::<PyResult<Vec<_>>>()?;
    // Now, since this message may recycle the last one's block.
    let is_drained = scope.is_some_and(Scope::is_drained);
    let mut message = Outgoing::new(scope.map(|s| &s.scope), Route::Pipe, Countdown::new(NO_WAIT));
    let enclosed =
        message.place(py, &parts, if keeps_pipe_empty { 1 } else { WORTH_A_BUNDLE_BYTES })?;
    match scope {
        Some(scope) if message.uses_store() => message.envelope.locator.clone_from(&scope.locator),
        Some(_) => {}
        None => message.envelope.fallback = Some(absence.into()),
    }
    let envelope = postcard::to_stdvec(&message.envelope).map_err(|_| damaged("the message"))?;
    let envelope = Source::Fixed(&envelope);
    let sources = [&[&envelope], &enclosed[..]].concat();
    let index = Index::aligned(&sources, 1);

    let (mut all_bytes, mut piped_bytes) = (0, 0);
    for part in &parts {
        let Part::Bytes { source, reserved } = part else { continue };
        all_bytes += source.len();
        // torch keeps these out of the pipe, and bounds them by its own means.
        let is_tensor = matches!(source, Source::Storage(_)) || reserved.is_some();
        piped_bytes += if keeps_pipe_empty || is_tensor { 0 } else { source.len() };
    }
    let length = index.bytes.to_le_bytes();
    let start = OPENING.len() + length.len();
    let end = start + index.bytes;
    let padded =
        padded_bytes(piped_bytes, usize::try_from(page_bytes()).unwrap_or(4096), is_drained);
    let pickle =
        PyBytes::new_with(py, (end + loads.len() + CLOSING.len()).max(padded), |pickle| {
            pickle[..start].copy_from_slice(&[OPENING, &length].concat());
            pickle[end..][..loads.len() + CLOSING.len()]
                .copy_from_slice(&[loads, CLOSING].concat());
            index.write(py, &mut pickle[start..end], &sources)
        })?;
    let fallback = message.envelope.fallback.take();
    count_message(all_bytes, enclosed.iter().map(|part| part.len()).sum(), fallback.as_deref());
    if let (Some(scope), Some(ticket)) = (scope, message.envelope.tickets().next()) {
        scope.note_sent(Ticket::from_bytes(ticket).or_raise()?.object());
    }
    message.mark_sent();
    Ok((pickle, all_bytes))
}

thread_local! {
    static RECEIVED_BYTES: Cell<usize> = const { Cell::new(0) };
}

/// What this thread's last message had in the store. Says so once.
#[pyfunction]
pub(crate) fn take_received_bytes() -> usize {
    RECEIVED_BYTES.take()
}

/// Unpickles what [`send`] made.
#[pyfunction]
#[pyo3(signature = (message, loads=None))]
pub(crate) fn receive<'py>(
    message: Bound<'py, PyBytes>,
    loads: Option<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, hooks) = (message.py(), hooks()?);
    let mut arrival = Arrival::new(&Bound::new(py, Buffer::of_bytes(message))?)?;
    if let Some(reason) = arrival.fallback() {
        hooks.note_fallback.call1(py, (reason,))?;
    }
    arrival.join_store(py)?;
    arrival.fetch(py, None)?;
    RECEIVED_BYTES.set(arrival.fetched_bytes());
    arrival.unpickle(loads.as_ref().unwrap_or(hooks.loads.bind(py)))
}

//! Calls that may wait: timeouts, the GIL and Ctrl-C.

use std::cell::Cell;
use std::time::{Duration, Instant};

use ebbtide::internal::{DEFAULT_TIMEOUT, Deadline};
use pyo3::prelude::*;

use crate::errors::{OrRaise, exception, invalid_input};

pub(crate) const DEFAULT_TIMEOUT_SECONDS: f64 = DEFAULT_TIMEOUT.as_secs_f64();
/// For calls that take no timeout.
pub(crate) const USUAL_WAIT: Option<Duration> = Some(DEFAULT_TIMEOUT);
/// For what can be done without.
pub(crate) const NO_WAIT: Option<Duration> = Some(Duration::ZERO);

/// `None` and infinity both mean no limit.
#[inline]
pub(crate) fn duration(what: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        None => Ok(None),
        // The usual defaults, since converting a float takes a noticeable part of a small put.
        Some(0.0) => Ok(NO_WAIT),
        Some(DEFAULT_TIMEOUT_SECONDS) => Ok(USUAL_WAIT),
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(seconds) => Err(invalid_input(format!(
            "{what} must be None or a number of seconds from 0 up, not {seconds:?}"
        ))),
    }
}

/// One timeout, across the steps of a call.
#[derive(Clone, Copy)]
pub(crate) struct Countdown(Option<Instant>);

impl Countdown {
    pub(crate) fn new(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Instant::now().checked_add(timeout)))
    }

    pub(crate) fn left(self) -> Option<Duration> {
        self.0.map(|end| end.saturating_duration_since(Instant::now()))
    }
}

/// Runs signal handlers in the middle of a call. A child that one of them forks must not go on
/// with it, since the connection and the block in use are its parent's.
pub(crate) fn handle_signals(py: Python<'_>) -> PyResult<()> {
    let pid = std::process::id();
    py.check_signals()?;
    if pid == std::process::id() {
        return Ok(());
    }
    Err(exception(
        "Error",
        "a signal handler forked during this call, which only the parent finishes",
    ))
}

/// Runs `work` without the GIL, letting signal handlers run whenever it checks its deadline.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl Send + FnOnce(Deadline<'_>) -> ebbtide::Result<T>,
) -> PyResult<T> {
    attempt(py, timeout, work)?.or_raise()
}

/// As [`blocking`], but raises only what a signal handler does.
pub(crate) fn attempt<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl Send + FnOnce(Deadline<'_>) -> ebbtide::Result<T>,
) -> PyResult<ebbtide::Result<T>> {
    py.detach(|| {
        let raised = Cell::new(None);
        let interrupted = || {
            let handled = Python::try_attach(handle_signals).unwrap_or(Ok(()));
            handled.map_err(|error| raised.set(Some(error))).is_err()
        };
        let result = work(Deadline::new(timeout, &interrupted));
        raised.take().map_or(Ok(result), Err)
    })
}

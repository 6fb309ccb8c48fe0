//! Calling into the store from Python: errors, timeouts, the GIL and Ctrl-C.

use std::cell::Cell;
use std::sync::OnceLock;
use std::time::Duration;

use ebbtide::internal::Deadline;
use ebbtide::{Error, Holder, HolderKind};
use pyo3::exceptions::PyKeyboardInterrupt;
use pyo3::panic::PanicException;
use pyo3::prelude::*;

use crate::buffer::Buffer;

pub(crate) mod errors {
    pyo3::import_exception!(ebbtide._errors, Error);
    pyo3::import_exception!(ebbtide._errors, StoreFull);
    pyo3::import_exception!(ebbtide._errors, ObjectGone);
    pyo3::import_exception!(ebbtide._errors, StoreGone);
    pyo3::import_exception!(ebbtide._errors, AccessDenied);
    pyo3::import_exception!(ebbtide._errors, ProtocolError);
    pyo3::import_exception!(ebbtide._errors, InvalidInput);
    pyo3::import_exception!(ebbtide._errors, MissingName);
}

pub(crate) const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;
pub(crate) const NO_WAIT: Option<Duration> = Some(Duration::ZERO);

/// Fills a cache while no thread can fork. PyO3's own caches stay locked while they give up the
/// GIL, and a child forked then would hang on them, so `load` is also where those get filled.
#[inline]
pub(crate) fn cached<T>(
    py: Python<'_>,
    cell: &'static OnceLock<T>,
    load: impl FnOnce() -> PyResult<T>,
) -> PyResult<&'static T> {
    if let Some(value) = cell.get() {
        return Ok(value);
    }
    let loading = py.import("ebbtide._forks")?.getattr("loading")?;
    loading.call_method0("acquire")?;
    let loaded = load();
    loading.call_method0("release")?;
    loaded.map(|value| cell.get_or_init(|| value))
}

/// Fills the caches that PyO3 keeps for raising errors, and for making and freeing objects.
pub(crate) fn fill_caches(py: Python<'_>) -> PyResult<()> {
    static FILLED: OnceLock<()> = OnceLock::new();
    let fill = || {
        py.get_type::<PanicException>();
        py.get_type::<errors::Error>();
        py.get_type::<errors::StoreFull>();
        py.get_type::<errors::ObjectGone>();
        py.get_type::<errors::StoreGone>();
        py.get_type::<errors::AccessDenied>();
        py.get_type::<errors::ProtocolError>();
        py.get_type::<errors::InvalidInput>();
        py.get_type::<errors::MissingName>();
        Bound::new(py, Buffer::copy(py, &[])?).map(drop)
    };
    cached(py, &FILLED, fill).copied()
}

#[cold]
pub(crate) fn to_python(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::StoreFull(full) => {
            let (limit, size) = full.limit.name_and_size();
            let holders: Vec<_> = full.holders.into_iter().map(holder_fields).collect();
            let (wanted, room) = (full.wanted_bytes, full.room_bytes);
            errors::StoreFull::new_err((message, limit, size, wanted, room, holders))
        }
        Error::ObjectGone(_) => errors::ObjectGone::new_err(message),
        Error::StoreGone(_) => errors::StoreGone::new_err(message),
        Error::AccessDenied(_) => errors::AccessDenied::new_err(message),
        Error::Protocol(_) => errors::ProtocolError::new_err(message),
        Error::InvalidInput(_) => errors::InvalidInput::new_err(message),
        Error::Interrupted => PyKeyboardInterrupt::new_err(()),
        _ => errors::Error::new_err(message),
    }
}

/// Those of `ebbtide._errors.Holder`.
fn holder_fields(holder: Holder) -> (&'static str, Option<u32>, Option<String>, u64, u64) {
    let (kind, pid, label) = match holder.kind {
        HolderKind::Process { pid, label } => ("process", Some(pid), Some(label)),
        HolderKind::InTransit => ("in_transit", None, None),
        HolderKind::Stored => ("stored", None, None),
    };
    (kind, pid, label, holder.bytes, holder.objects)
}

pub(crate) trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for ebbtide::Result<T> {
    #[inline]
    fn or_raise(self) -> PyResult<T> {
        self.map_err(to_python)
    }
}

/// `None` and infinity both mean no limit.
#[inline]
pub(crate) fn duration(what: &str, seconds: Option<f64>) -> PyResult<Option<Duration>> {
    match seconds {
        None => Ok(None),
        // The usual defaults, since converting a float takes a noticeable part of a small put.
        Some(0.0) => Ok(NO_WAIT),
        Some(DEFAULT_TIMEOUT_SECONDS) => {
            Ok(Some(Duration::from_secs(DEFAULT_TIMEOUT_SECONDS as u64)))
        }
        Some(seconds) if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).ok()),
        Some(seconds) => Err(errors::InvalidInput::new_err(format!(
            "{what} must be None or a number of seconds from 0 up, not {seconds}"
        ))),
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
    Err(errors::Error::new_err(
        "a signal handler forked during this call, which only the parent finishes",
    ))
}

/// Runs `work` without the GIL, letting signal handlers run whenever it checks its deadline.
pub(crate) fn blocking<T: Send>(
    py: Python<'_>,
    timeout: Option<Duration>,
    work: impl Send + FnOnce(Deadline<'_>) -> ebbtide::Result<T>,
) -> PyResult<T> {
    py.detach(|| {
        let raised = Cell::new(None);
        let interrupted = || {
            let handled = Python::try_attach(handle_signals).unwrap_or(Ok(()));
            handled.map_err(|error| raised.set(Some(error))).is_err()
        };
        let result = work(Deadline::new(timeout, &interrupted));
        raised.take().map_or_else(|| result.or_raise(), Err)
    })
}

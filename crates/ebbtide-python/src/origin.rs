//! With `EBBTIDE_ORIGINS` set, each object records the line of code that created it.

use std::sync::{LazyLock, OnceLock};

use ebbtide::internal::RawDraft;
use pyo3::prelude::*;

use crate::calls::{NO_WAIT, blocking, cached};

static IS_ON: LazyLock<bool> = LazyLock::new(|| {
    let setting = std::env::var("EBBTIDE_ORIGINS").unwrap_or_default();
    !["", "0", "false", "no", "off"].contains(&setting.trim().to_ascii_lowercase().as_str())
});

#[inline]
pub(crate) fn note(py: Python<'_>, draft: &RawDraft) -> PyResult<()> {
    if *IS_ON { send(py, draft) } else { Ok(()) }
}

#[cold]
fn send(py: Python<'_>, draft: &RawDraft) -> PyResult<()> {
    static CALLER: OnceLock<Py<PyAny>> = OnceLock::new();
    let caller =
        cached(py, &CALLER, || Ok(py.import("ebbtide._origin")?.getattr("caller")?.unbind()))?;
    let origin: String = caller.bind(py).call0()?.extract()?;
    blocking(py, NO_WAIT, |deadline| draft.set_origin(&origin, deadline))
}

//! What the Python package gives the extension when it is imported.

use std::sync::OnceLock;

use pyo3::exceptions::PyImportError;
use pyo3::panic::PanicException;
use pyo3::prelude::*;

/// Each is an attribute of the module given to [`set_hooks`], which documents it.
#[derive(FromPyObject)]
pub(crate) struct Hooks {
    pub errors: Py<PyAny>,
    pub loading: Py<PyAny>,
    pub current_job: Py<PyAny>,
    pub pack: Py<PyAny>,
    pub loads: Py<PyAny>,
    pub describe_array: Py<PyAny>,
    pub pack_empty_array: Py<PyAny>,
    pub pin_plain: Py<PyAny>,
    pub pin_part: Py<PyAny>,
    pub find_caller: Py<PyAny>,
    pub note_fallback: Py<PyAny>,
    pub load_ref: Py<PyAny>,
    pub rejoin: Py<PyAny>,
}

static HOOKS: OnceLock<Hooks> = OnceLock::new();

#[pyfunction]
pub(crate) fn set_hooks(py: Python<'_>, hooks: Hooks) {
    // PyO3 makes this type at the first error, under a lock that a forked child could inherit.
    py.get_type::<PanicException>();
    let _first_import_stands = HOOKS.set(hooks);
}

#[inline]
pub(crate) fn hooks() -> PyResult<&'static Hooks> {
    HOOKS.get().ok_or_else(|| PyImportError::new_err("import the ebbtide package first"))
}

/// Fills a cache while no thread can fork. PyO3's own caches stay locked while they give up the
/// GIL, and a child forked then would hang on them, so `load` is also where those get filled.
#[inline(always)]
pub(crate) fn cached<T>(
    py: Python<'_>,
    cell: &'static OnceLock<T>,
    load: impl FnOnce() -> PyResult<T>,
) -> PyResult<&'static T> {
    cell.get().map_or_else(|| fill(py, cell, load), Ok)
}

#[cold]
fn fill<T>(
    py: Python<'_>,
    cell: &'static OnceLock<T>,
    load: impl FnOnce() -> PyResult<T>,
) -> PyResult<&'static T> {
    let loading = hooks()?.loading.bind(py);
    loading.call_method0("acquire")?;
    let loaded = load();
    loading.call_method0("release")?;
    loaded.map(|value| cell.get_or_init(|| value))
}

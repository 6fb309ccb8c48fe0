//! Spotting small messages that no reducer has a say in, which then need no pickler of ours.

use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyCFunction, PyDict, PyFloat, PyInt, PyList, PyModule, PyString, PyTuple,
    PyType,
};

use super::sending::LARGE_BYTES;
use crate::hooks::hooks;

/// Bounds the time and the depth of a look, and ends a cycle.
const MOST_VALUES: usize = 64;

/// Whether `value` is small, and all of types that `pickle` writes without the help of `reducers`.
#[pyfunction]
pub(crate) fn is_built_in(
    value: &Bound<'_, PyAny>,
    reducers: &Bound<'_, PyDict>,
) -> PyResult<bool> {
    // Any function that is written in Python will do.
    let function = hooks()?.pack.bind(value.py()).get_type();
    Ok(Look { function, reducers, values_left: MOST_VALUES, bytes: 0 }.accepts(value))
}

struct Look<'a, 'py> {
    function: Bound<'py, PyType>,
    reducers: &'a Bound<'py, PyDict>,
    values_left: usize,
    bytes: usize,
}

impl Look<'_, '_> {
    /// Runs no Python code, so no container changes meanwhile.
    fn accepts(&mut self, value: &Bound<'_, PyAny>) -> bool {
        let Some(left) = self.values_left.checked_sub(1) else { return false };
        self.values_left = left;
        if let Ok(tuple) = value.cast_exact::<PyTuple>() {
            tuple.iter_borrowed().all(|item| self.accepts(&item))
        } else if let Ok(list) = value.cast_exact::<PyList>() {
            list.iter().all(|item| self.accepts(&item))
        } else if let Ok(dict) = value.cast_exact::<PyDict>() {
            dict.iter().all(|(key, item)| self.accepts(&key) && self.accepts(&item))
        } else if value.is_exact_instance_of::<PyString>()
            || value.is_exact_instance_of::<PyBytes>()
        {
            self.bytes += value.len().unwrap_or(LARGE_BYTES);
            self.bytes < LARGE_BYTES
        } else {
            value.is_exact_instance_of::<PyInt>()
                || value.is_exact_instance_of::<PyFloat>()
                || value.is_exact_instance_of::<PyBool>()
                || value.is_none()
                || value.get_type().is(&self.function)
                || self.goes_by_name(value)
        }
    }

    /// `math.sqrt` does. A method of the same type takes its object along.
    fn goes_by_name(&self, value: &Bound<'_, PyAny>) -> bool {
        value.is_exact_instance_of::<PyCFunction>()
            && value.getattr("__self__").is_ok_and(|owner| owner.is_exact_instance_of::<PyModule>())
            && self.reducers.contains(value.get_type()).is_ok_and(|has_reducer| !has_reducer)
    }
}

//! Plain messages: those of built-in types and usual arrays, in which no reducer has a say.
//!
//! They are the commonest, and too short to pay for a pickler that looks at each value in Python.

use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::{
    PyBool, PyBytes, PyCFunction, PyDict, PyFloat, PyInt, PyList, PyModule, PyString, PyTuple,
    PyType,
};

use super::sending::LARGE_BYTES;
use crate::hooks::hooks;
use crate::memory::arrays;

/// Bounds the time and the depth of a look, and ends a cycle.
const MOST_VALUES: usize = 64;

/// Its bytes, its dtype's number and its shape.
type SmallArray<'py> = (Bound<'py, PyBytes>, usize, Bound<'py, PyTuple>);

/// How many arrays a plain message has, or `None` for any other. `reducers` are the tables in
/// which the program may have claimed a type.
#[pyfunction]
pub(crate) fn count_plain_arrays(
    value: &Bound<'_, PyAny>,
    reducers: [Bound<'_, PyDict>; 2],
) -> PyResult<Option<usize>> {
    // Any function that is written in Python will do.
    let function = hooks()?.pack.bind(value.py()).get_type();
    let mut look =
        Look { function, reducers: &reducers, values_left: MOST_VALUES, bytes: 0, arrays: 0 };
    Ok(look.accepts(value).then_some(look.arrays))
}

/// The arguments for [`small_array`], if `value` is a usual array of less than `below_bytes`.
#[pyfunction]
pub(crate) fn describe_small_array<'py>(
    value: &Bound<'py, PyAny>,
    below_bytes: usize,
) -> PyResult<Option<SmallArray<'py>>> {
    let Some((array, dtype)) = arrays::as_usual_array(value) else { return Ok(None) };
    let bytes = arrays::to_bytes(array, below_bytes);
    bytes.map(|bytes| Ok((bytes, dtype, PyTuple::new(value.py(), array.shape())?))).transpose()
}

/// Quicker than NumPy's own pickle.
#[pyfunction]
pub(crate) fn small_array<'py>(
    py: Python<'py>,
    bytes: &[u8],
    dtype: usize,
    shape: Vec<u64>,
) -> PyResult<Bound<'py, PyAny>> {
    arrays::from_bytes(py, bytes, dtype, &shape)
}

struct Look<'a, 'py> {
    function: Bound<'py, PyType>,
    reducers: &'a [Bound<'py, PyDict>],
    values_left: usize,
    bytes: usize,
    arrays: usize,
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
                || self.counts_as_array(value)
        }
    }

    /// `math.sqrt` does. A method of the same type takes its object along.
    fn goes_by_name(&self, value: &Bound<'_, PyAny>) -> bool {
        value.is_exact_instance_of::<PyCFunction>()
            && value.getattr("__self__").is_ok_and(|owner| owner.is_exact_instance_of::<PyModule>())
            && self.is_unclaimed(value)
    }

    fn counts_as_array(&mut self, value: &Bound<'_, PyAny>) -> bool {
        self.arrays += 1;
        arrays::as_usual_array(value).is_some() && self.is_unclaimed(value)
    }

    fn is_unclaimed(&self, value: &Bound<'_, PyAny>) -> bool {
        self.reducers.iter().all(|table| table.contains(value.get_type()).is_ok_and(|has| !has))
    }
}

//! Making a value of its parts: a pickle, and the buffers that it takes out of band.

use pyo3::prelude::*;
use pyo3::types::IntoPyDict;

use crate::errors::damaged;

pub(crate) fn unpickle<'py>(
    loads: &Bound<'py, PyAny>,
    parts: Vec<Bound<'py, PyAny>>,
) -> PyResult<Bound<'py, PyAny>> {
    match parts.split_first().ok_or_else(|| damaged("the object's list of parts"))? {
        (pickle, []) => loads.call1((pickle,)),
        (pickle, buffers) => {
            loads.call((pickle,), Some(&[("buffers", buffers)].into_py_dict(loads.py())?))
        }
    }
}

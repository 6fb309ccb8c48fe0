//! Reading the items of a `SharedList`.
//!
//! They lie in chunks, each of two buffers: the items' bytes, and the 64-bit offset at which
//! each ends. An item's last byte says what it is.

use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PySlice, PyString};

use crate::errors::damaged;
use crate::memory::buffer::Buffer;

const TEXT: u8 = b's';
const BYTES: u8 = b'b';

struct Chunk {
    /// The index of its first item.
    first: usize,
    data: Py<Buffer>,
    ends: Py<Buffer>,
}

#[pyclass(module = "ebbtide._native", frozen, subclass, sequence)]
pub(crate) struct Items {
    chunks: Vec<Chunk>,
    len: usize,
    unpickle: Py<PyAny>,
}

impl Items {
    fn bytes_at(&self, index: usize) -> Option<&[u8]> {
        let after = self.chunks.partition_point(|chunk| chunk.first <= index);
        let chunk = self.chunks.get(after.checked_sub(1)?)?;
        let ends = chunk.ends.get().bytes().as_chunks().0;
        let end_of = |position| ends.get(position).map(|end: &[u8; 8]| usize::from_ne_bytes(*end));
        let position = index - chunk.first;
        let start = position.checked_sub(1).map_or(Some(0), end_of)?;
        chunk.data.get().bytes().get(start..end_of(position)?)
    }

    fn item<'py>(&self, py: Python<'py>, index: usize) -> PyResult<Bound<'py, PyAny>> {
        match self.bytes_at(index).and_then(<[u8]>::split_last) {
            Some((&TEXT, text)) => PyString::from_bytes(py, text).map(Bound::into_any),
            Some((&BYTES, bytes)) => Ok(PyBytes::new(py, bytes).into_any()),
            Some((_, pickle)) => self.unpickle.bind(py).call1((PyBytes::new(py, pickle),)),
            None => Err(damaged("the list's index")),
        }
    }
}

#[pymethods]
impl Items {
    #[new]
    fn new(buffers: Vec<(Py<Buffer>, Py<Buffer>)>, unpickle: Py<PyAny>) -> Self {
        let mut len = 0;
        let chunks = buffers.into_iter().map(|(data, ends)| {
            let first = len;
            len += ends.get().bytes().len() / 8;
            Chunk { first, data, ends }
        });
        Self { chunks: chunks.collect(), len, unpickle }
    }

    fn __len__(&self) -> usize {
        self.len
    }

    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let (py, len) = (key.py(), self.len.cast_signed());
        if let Ok(slice) = key.cast_exact::<PySlice>() {
            let range = slice.indices(len)?;
            let indices =
                (0..range.slicelength.cast_signed()).map(|n| range.start + n * range.step);
            let items = indices.map(|index| self.item(py, index.cast_unsigned()));
            return Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any());
        }
        let index = match key.extract::<isize>() {
            Ok(index) if index < 0 => index + len,
            Ok(index) => index,
            Err(error) if error.is_instance_of::<PyTypeError>(py) => return Err(error),
            Err(_) => len,
        };
        if !(0..len).contains(&index) {
            return Err(PyIndexError::new_err("SharedList index out of range"));
        }
        self.item(py, index.cast_unsigned())
    }
}

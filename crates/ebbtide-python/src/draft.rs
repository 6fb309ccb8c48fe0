//! `Draft`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ebbtide::internal::{ArrayHeader, Contents, Layout, Session};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::arrays;
use crate::buffer::Buffer;
use crate::calls::{OrRaise, errors};
use crate::refs::Ref;
use crate::source::Source;
use crate::store::Naming;
use crate::values::{self, Plan};

/// An array that is being built in the store. Dropping it unsealed frees it.
#[pyclass(module = "ebbtide", frozen, weakref)]
pub(crate) struct Draft {
    /// `None` once sealed. Every array over the draft has a reference to this.
    buffer: Mutex<Option<Py<Buffer>>>,
    shape: Py<PyTuple>,
    dtype: Py<PyArrayDescr>,
    /// Where the array starts in the buffer.
    offset: usize,
}

impl Draft {
    pub(crate) fn create(
        session: &Arc<Session>,
        shape: &Bound<'_, PyAny>,
        dtype: Option<&Bound<'_, PyAny>>,
        timeout: Option<Duration>,
    ) -> PyResult<Self> {
        let py = shape.py();
        arrays::numpy(py)?;
        let packing = values::packing(py)?;
        let (shape, dtype): (Bound<'_, PyTuple>, Bound<'_, PyArrayDescr>) =
            packing.describe_array.bind(py).call1((shape, dtype))?.extract()?;
        let sides: Vec<u64> = shape.extract()?;
        let bytes =
            sides.iter().fold(dtype.itemsize(), |bytes, side| bytes.saturating_mul(*side as usize));
        let (draft, offset) = match arrays::plain_dtype(&dtype) {
            Some(dtype) => {
                let header = ArrayHeader { dtype, shape: &sides, fortran_order: false };
                (
                    values::reserve(
                        py,
                        session,
                        &Layout::new(Contents::Array(header), bytes),
                        true,
                        timeout,
                    )?,
                    0,
                )
            }
            None => {
                let pack_empty = packing.pack_empty_array.bind(py);
                let leading: Vec<Vec<u8>> = pack_empty.call1((&shape, &dtype))?.extract()?;
                let lens: Vec<_> = leading.iter().map(Vec::len).chain([bytes]).collect();
                let plan = Plan::new(lens.iter().map(|len| (std::ptr::null(), *len)));
                let mut draft = values::reserve(py, session, &plan.layout, true, timeout)?;
                plan.write_index(draft.data_mut());
                for (part, offset) in leading.iter().zip(&plan.offsets) {
                    draft.data_mut()[*offset..][..part.len()].copy_from_slice(part);
                }
                (draft, plan.offsets[leading.len()])
            }
        };
        let buffer = Mutex::new(Some(Py::new(py, Buffer::of_draft(draft))?));
        Ok(Self { buffer, shape: shape.unbind(), dtype: dtype.unbind(), offset })
    }

    /// No Python code runs while this is locked.
    fn buffer(&self) -> MutexGuard<'_, Option<Py<Buffer>>> {
        self.buffer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn already_sealed() -> PyErr {
    errors::InvalidInput::new_err("the draft is already sealed. Read it with store.get(ref).")
}

#[pymethods]
impl Draft {
    /// A writable array over the draft's memory.
    #[getter]
    fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let buffer =
            self.buffer().as_ref().map(|buffer| buffer.clone_ref(py)).ok_or_else(already_sealed)?;
        arrays::numpy(py)?.ndarray.bind(py).call1((&self.shape, &self.dtype, buffer, self.offset))
    }

    /// Lets `draft.array += 1` work, which ends by assigning the array to itself.
    #[setter]
    fn set_array(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.array(value.py())?.set_item(value.py().Ellipsis(), value)
    }

    /// Copies `part` to `start` as `put` would. For one thread at a time.
    fn _write(&self, start: usize, part: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, source) = (part.py(), Source::of(part)?);
        let buffer =
            self.buffer().as_ref().map(|buffer| buffer.clone_ref(py)).ok_or_else(already_sealed)?;
        let mut draft = buffer.get().draft().ok_or_else(already_sealed)?;
        let data = &mut draft.data_mut()[self.offset..];
        match start.checked_add(source.len()).filter(|end| *end <= data.len()) {
            Some(end) => source.copy_to(py, data, start..end),
            None => Err(errors::InvalidInput::new_err("the part ends beyond the draft")),
        }
    }

    /// Makes the array immutable and returns a ref to it. `name` and `ttl` are as for `put`.
    ///
    /// Raises BufferError while any array still refers to the draft.
    #[pyo3(signature = (*, name=None, ttl=None))]
    fn seal(&self, py: Python<'_>, name: Option<&str>, ttl: Option<f64>) -> PyResult<Ref> {
        let naming = Naming::new(name, ttl)?;
        let mut slot = self.buffer();
        let buffer = slot.as_ref().ok_or_else(already_sealed)?;
        if Buffer::has_other_users(buffer.bind(py)) {
            return Err(PyBufferError::new_err(
                "cannot seal while an array still refers to the draft. Delete it and its slices first.",
            ));
        }
        let object = buffer.get().draft().ok_or_else(already_sealed)?.seal().or_raise()?;
        let buffer = slot.take();
        drop((slot, buffer));
        naming.apply(py, object)
    }
}

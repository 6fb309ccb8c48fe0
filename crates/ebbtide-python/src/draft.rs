//! `Draft`.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use ebbtide::Error;
use ebbtide::internal::{ArrayHeader, Contents, Layout, RawDraft, Session, Writer};
use numpy::{PyArrayDescr, PyArrayDescrMethods};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::errors::{OrRaise, invalid_input};
use crate::hooks::hooks;
use crate::memory::arrays;
use crate::memory::buffer::Buffer;
use crate::memory::source::Source;
use crate::naming::Naming;
use crate::parts::{self, Index};
use crate::refs::Ref;
use crate::reserve::reserve;
use crate::waiting::{Countdown, USUAL_WAIT, blocking};

/// An array that is being built in the store. Dropping it unsealed frees it.
#[pyclass(module = "ebbtide", frozen, weakref)]
pub(crate) struct Draft {
    /// `None` once sealed. Every array over the draft has a reference to this.
    buffer: Mutex<Option<Arc<Py<Buffer>>>>,
    /// A request to name it went unanswered, so others may be reading it.
    may_be_named: AtomicBool,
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
        let (shape, dtype): (Bound<'_, PyTuple>, Bound<'_, PyArrayDescr>) =
            hooks()?.describe_array.bind(py).call1((shape, dtype))?.extract()?;
        let sides: Vec<usize> = shape.extract()?;
        let bytes = sides.iter().fold(dtype.itemsize(), |bytes, side| bytes.saturating_mul(*side));
        let reserve = |layout| reserve(py, session, &layout, Writer::Program, timeout);
        let sides: Vec<_> = sides.into_iter().map(|side| side as u64).collect();
        let (draft, offset) = match arrays::plain_dtype(&dtype) {
            Some(dtype) => {
                let header = ArrayHeader { dtype, shape: &sides, fortran_order: false };
                (reserve(Layout::new(Contents::Array(header), bytes))?, 0)
            }
            None => {
                let pickle = hooks()?.pack_empty_array.bind(py).call1((&shape, &dtype))?;
                let pickle = Source::of(&pickle)?;
                let lengths = [pickle.len(), bytes].map(|len| (std::ptr::null(), len, false));
                let index = Index::of_lengths(lengths.into_iter(), 64);
                let mut draft = reserve(Layout::new(Contents::Pickle, index.bytes))?;
                index.write(py, draft.data_mut(), &[&pickle])?;
                (draft, index.entries[1].range.start)
            }
        };
        let buffer = Mutex::new(Some(Arc::new(Py::new(py, Buffer::of_draft(draft))?)));
        Ok(Self {
            buffer,
            may_be_named: false.into(),
            shape: shape.unbind(),
            dtype: dtype.unbind(),
            offset,
        })
    }

    fn writable_buffer(&self) -> PyResult<Arc<Py<Buffer>>> {
        if self.may_be_named.load(Relaxed) {
            return Err(invalid_input(
                "the draft can no longer be written, since the store may have named it. Seal it again.",
            ));
        }
        self.buffer().clone().ok_or_else(already_sealed)
    }

    /// For one thread at a time.
    fn fill(&self, write: impl FnOnce(&mut [u8]) -> PyResult<()>) -> PyResult<()> {
        let buffer = self.writable_buffer()?;
        let mut draft = buffer.get().draft().ok_or_else(already_sealed)?;
        write(&mut draft.as_mut().ok_or_else(already_sealed)?.data_mut()[self.offset..])
    }

    fn seal_and_name(
        &self,
        py: Python<'_>,
        draft: &mut RawDraft,
        naming: Option<Naming<'_>>,
    ) -> PyResult<Ref> {
        let countdown = Countdown::new(USUAL_WAIT);
        while draft.has_forked() {
            blocking(py, countdown.left(), |deadline| draft.gather(deadline))?;
        }
        let object = draft.seal().or_raise()?;
        if let Some(naming) = naming {
            let was_in_doubt = self.may_be_named.swap(true, Relaxed);
            let named = naming.apply(py, &object, countdown.left())?;
            let is_answered = matches!(named, Ok(()) | Err(Error::StoreFull(_)));
            self.may_be_named.store(was_in_doubt || !is_answered, Relaxed);
            named.or_raise()?;
        }
        Ok(object.into())
    }

    /// No Python code runs while this is locked.
    fn buffer(&self) -> MutexGuard<'_, Option<Arc<Py<Buffer>>>> {
        self.buffer.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn already_sealed() -> PyErr {
    invalid_input("the draft is already sealed. Read it with store.get(ref).")
}

#[pymethods]
impl Draft {
    /// A writable array over the draft's memory.
    #[getter]
    fn array<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let buffer = Buffer::loan_of(self.writable_buffer()?);
        arrays::numpy(py)?.ndarray.bind(py).call1((&self.shape, &self.dtype, buffer, self.offset))
    }

    /// Lets `draft.array += 1` work, which ends by assigning the array to itself.
    #[setter]
    fn set_array(&self, value: &Bound<'_, PyAny>) -> PyResult<()> {
        self.array(value.py())?.set_item(value.py().Ellipsis(), value)
    }

    /// Copies `part` to `start` as `put` would.
    fn _write(&self, py: Python<'_>, start: usize, part: &Bound<'_, PyAny>) -> PyResult<()> {
        let source = Source::of(part)?;
        self.fill(|data| {
            let all_bytes = data.len();
            let to = data.get_mut(start..).and_then(|rest| rest.get_mut(..source.len()));
            source.copy_to(
                py,
                to.ok_or_else(|| invalid_input("the part ends beyond the draft"))?,
                all_bytes,
            )
        })
    }

    /// Fills the draft with what `join_parts` would give.
    fn _write_parts(&self, py: Python<'_>, parts: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
        self.fill(|data| parts::write_run(py, &parts, data))
    }

    /// Makes the array immutable and returns a ref to it. `name` and `ttl` are as for `put`.
    ///
    /// Raises BufferError while any array still refers to the draft. After any error, the draft is
    /// still there with its bytes.
    #[pyo3(signature = (*, name=None, ttl=None))]
    fn seal(&self, py: Python<'_>, name: Option<&str>, ttl: Option<f64>) -> PyResult<Ref> {
        let naming = Naming::new(name, ttl)?;
        let mut slot = self.buffer();
        let mut draft = Buffer::take_draft(slot.as_mut().ok_or_else(already_sealed)?)
            .ok_or_else(|| {
                PyBufferError::new_err(
                    "cannot seal while an array still refers to the draft. Delete it and its slices first.",
                )
            })?;
        let emptied = slot.take();
        drop((slot, emptied));
        let sealed = self.seal_and_name(py, &mut draft, naming);
        if sealed.is_err() {
            let buffer = Py::new(py, Buffer::of_draft(draft))?;
            *self.buffer() = Some(Arc::new(buffer));
        }
        sealed
    }
}

//! What `ebbtide.cuda` needs of the store. The driver and the order of events are its business.

use std::ops::Range;

use ebbtide::internal::{self, Contents, Deadline, Object};
use pyo3::prelude::*;

use crate::errors::{OrRaise, exception};
use crate::memory::buffer::{Access, Buffer};
use crate::memory::source::Source;
use crate::values;
use crate::waiting::NO_WAIT;

/// Bytes of an object that could be shown in pinned memory. It holds the object.
#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Pinnable {
    object: Object,
    range: Range<usize>,
    #[pyo3(get)]
    is_writable: bool,
    /// Equal for all that one pin can show.
    #[pyo3(get)]
    key: (u64, u32, bool),
}

impl Pinnable {
    fn new(object: Object, range: Range<usize>, is_writable: bool) -> Option<Self> {
        let (store_id, slot) = internal::Pin::key_of(&object)?;
        Some(Self { object, range, is_writable, key: (store_id, slot, is_writable) })
    }
}

#[pymethods]
impl Pinnable {
    /// `None` unless the buffer shows the store's own pages, of a large object.
    #[staticmethod]
    fn of(buffer: &Buffer) -> Option<Self> {
        let (object, start) = buffer.place_in_store()?;
        Self::new(object.clone(), start..start + buffer.bytes().len(), buffer.is_writable())
    }

    /// A writable copy, in a block that nobody else reads. `None` if that is too small to pin.
    fn copy(&self, py: Python<'_>) -> PyResult<Option<Self>> {
        let session = self.object.to_ref().or_raise()?.session().clone();
        let bytes = Buffer::of_object(self.object.clone(), Access::Shared, self.range.clone());
        let source = Source::Fixed(bytes.bytes());
        let mut draft = values::write_plain(py, &session, Contents::Bytes, &source, NO_WAIT)?;
        let read = |copy| Object::read(&session, &copy, Deadline::now());
        let object = draft.seal().and_then(read).or_raise()?;
        let data = object.layout().or_raise()?.data;
        Ok(Self::new(object, data, true))
    }

    fn pin(&self, py: Python<'_>) -> PyResult<Option<Pin>> {
        let pin = py.detach(|| internal::Pin::new(&self.object, self.is_writable, Deadline::now()));
        Ok(pin.or_raise()?.map(|pin| Pin { pin, key: self.key }))
    }

    fn __len__(&self) -> usize {
        self.range.len()
    }
}

#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct Pin {
    pin: internal::Pin,
    key: (u64, u32, bool),
}

#[pymethods]
impl Pin {
    #[getter]
    fn address(&self) -> usize {
        self.pin.addresses().start
    }

    #[getter]
    fn nbytes(&self) -> usize {
        self.pin.addresses().len()
    }

    #[getter]
    fn is_recalled(&self) -> bool {
        self.pin.is_recalled()
    }

    fn show(this: &Bound<'_, Self>, bytes: &Bound<'_, Pinnable>) -> PyResult<Buffer> {
        let Pinnable { object, range, is_writable, key } = bytes.get();
        let start = this.get().pin.address_of(object).filter(|_| *key == this.get().key);
        let start =
            start.ok_or_else(|| exception("ProtocolError", "the object is outside its block"))?;
        let owner = (this, bytes).into_pyobject(this.py())?.into_any().unbind();
        Ok(Buffer::pinned(owner, start + range.start, range.len(), *is_writable))
    }

    fn release(&self, py: Python<'_>) {
        py.detach(|| self.pin.release());
    }
}

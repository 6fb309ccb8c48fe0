//! What `ebbtide.cuda` needs of the store. The driver and the order of events are its business.

use std::ops::Range;
use std::sync::OnceLock;

use ebbtide::internal::{self, Contents, Deadline, Object};
use pyo3::prelude::*;

use crate::buffer::{Access, Buffer};
use crate::calls::{NO_WAIT, OrRaise, cached, errors};
use crate::source::Source;
use crate::values::{self, Value};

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
        let (store_id, slot) = object.block_key()?;
        Some(Self { object, range, is_writable, key: (store_id, slot, is_writable) })
    }
}

/// A request that was cut short could leave a pin that nobody knows of.
fn uninterrupted() -> Deadline<'static> {
    Deadline::new(None, &|| false)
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
        let session = self.object.session();
        let source = Source::Bytes(&self.object.bytes()[self.range.clone()]);
        let mut draft = values::write_plain(py, session, Contents::Bytes, &source, NO_WAIT)?;
        let object = draft.seal().and_then(|copy| session.read(&copy)).or_raise()?;
        let data = object.layout().or_raise()?.data;
        Ok(Self::new(object, data, true))
    }

    fn pin(&self, py: Python<'_>) -> PyResult<Option<Pin>> {
        let pin = py.detach(|| internal::Pin::new(&self.object, self.is_writable, uninterrupted()));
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

    fn show(&self, bytes: &Bound<'_, Pinnable>) -> PyResult<Buffer> {
        let Pinnable { object, range, is_writable, key } = bytes.get();
        let start = self.pin.address_of(object).filter(|_| *key == self.key);
        let start = start
            .ok_or_else(|| errors::ProtocolError::new_err("the object is outside its block"))?;
        let owner = bytes.clone().into_any().unbind();
        Ok(Buffer::kept_by(owner, start + range.start, range.len(), *is_writable))
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        py.detach(|| self.pin.release(uninterrupted())).or_raise()
    }
}

#[pyfunction]
pub(crate) fn parse_size(text: &str) -> PyResult<u64> {
    Ok(text.parse::<ebbtide::Size>().or_raise()?.0)
}

/// The value for `Store.get(pinned=True)`.
#[cold]
pub(crate) fn read(py: Python<'_>, object: Object, writable: bool) -> PyResult<Bound<'_, PyAny>> {
    static VALUES: OnceLock<Py<PyModule>> = OnceLock::new();
    let module = cached(py, &VALUES, || py.import("ebbtide.cuda.values").map(Bound::unbind))?;
    match values::read(py, object, Access::Shared, false)? {
        Value::Plain(value) => module.bind(py).call_method1("pin_plain", (value, writable)),
        Value::Parts(parts) => module.bind(py).call_method1("unpack_pinned", (parts, writable)),
    }
}

//! Plain arrays and bytes, which have the layout that other languages read.

use std::sync::Arc;
use std::time::Duration;

use ebbtide::internal::{ArrayHeader, Contents, Layout, Object, RawDraft, Session, Writer};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::{OrRaise, exception};
use crate::memory::arrays;
use crate::memory::buffer::{Access, Buffer};
use crate::memory::source::Source;
use crate::reserve::reserve;

/// Filled in place, since moving one that was just written stalls the processor.
type Shape = smallvec::SmallVec<[u64; 8]>;

/// Calls `store` with a plain array or bytes. `None` for any other value.
#[inline]
pub(crate) fn with_plain<T>(
    value: &Bound<'_, PyAny>,
    store: impl FnOnce(Contents<'_>, &Source<'_, '_>) -> T,
) -> Option<T> {
    let Some(array) = arrays::as_array(value) else {
        let bytes = value.cast_exact::<PyBytes>().ok()?;
        return Some(store(Contents::Bytes, &Source::Fixed(bytes.as_bytes())));
    };
    let dtype = arrays::plain_dtype(&array.dtype())?;
    // A copy, because another thread may reshape the array while we wait for room.
    let mut shape = Shape::new();
    array.shape().iter().for_each(|side| shape.push(*side as u64));
    let fortran_order = !array.is_c_contiguous() && array.is_fortran_contiguous();
    let header = ArrayHeader { dtype, shape: &shape, fortran_order };
    Some(store(Contents::Array(header), &Source::of_array(array)))
}

#[inline(always)]
pub(crate) fn write_plain(
    py: Python<'_>,
    session: &Arc<Session>,
    contents: Contents<'_>,
    source: &Source<'_, '_>,
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let layout = Layout::new(contents, source.len()).copied_from(source.address());
    let mut draft = reserve(py, session, &layout, Writer::Call, timeout)?;
    source.copy_to(py, draft.data_mut(), layout.data.len())?;
    Ok(draft)
}

pub(crate) enum Value<'py> {
    Plain(Bound<'py, PyAny>),
    /// Of parts, and read-only.
    Container(Bound<'py, Buffer>),
}

#[inline(always)]
pub(crate) fn read(
    py: Python<'_>,
    object: Object,
    access: Access,
    writable: bool,
) -> PyResult<Value<'_>> {
    let Layout { contents, data } = object.layout().or_raise()?;
    match contents {
        Contents::Array(header) => {
            let (dtype, fortran_order) =
                (arrays::dtype_named(py, header.dtype)?, header.fortran_order);
            let mut shape = Shape::new();
            header.shape.iter().for_each(|side| shape.push(*side));
            let buffer = Buffer::of_object(object, access, data);
            let buffer = if writable {
                Bound::new(py, buffer.writable(py)?)
            } else {
                Bound::new(py, buffer)
            };
            arrays::view(dtype, &shape, fortran_order, buffer?).map(Value::Plain)
        }
        Contents::Bytes => {
            let buffer = Buffer::of_object(object, access, data);
            Ok(Value::Plain(PyBytes::new(py, buffer.bytes()).into_any()))
        }
        Contents::Pickle => {
            Bound::new(py, Buffer::of_object(object, access, data)).map(Value::Container)
        }
        Contents::Forward | Contents::InUse => {
            Err(exception("ProtocolError", "the object is part of a message"))
        }
    }
}

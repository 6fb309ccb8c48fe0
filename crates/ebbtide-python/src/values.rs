//! Between Python values and stored objects.
//!
//! Plain arrays and bytes have the shared layout. Anything else is a list of *parts*, whose
//! meaning is the Python package's: a count, an offset and a length for each, and their bytes.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ebbtide::internal::{ArrayHeader, Contents, Layout, Object, RawDraft, Session};
use numpy::PyUntypedArrayMethods;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::buffer::{Access, Buffer};
use crate::calls::{OrRaise, blocking, cached, errors};
use crate::source::Source;
use crate::{allocator, arrays};

const WORD: usize = 8;

/// Filled in place, since moving one that was just written stalls the processor.
type Shape = smallvec::SmallVec<[u64; 8]>;

/// The functions of `ebbtide._values`.
pub(crate) struct Packing {
    pub pack: Py<PyAny>,
    pub unpack: Py<PyAny>,
    pub describe_array: Py<PyAny>,
    pub pack_empty_array: Py<PyAny>,
}

pub(crate) fn packing(py: Python<'_>) -> PyResult<&'static Packing> {
    static PACKING: OnceLock<Packing> = OnceLock::new();
    cached(py, &PACKING, || {
        let module = py.import("ebbtide._values")?;
        let function = |name| module.getattr(name).map(Bound::unbind);
        Ok(Packing {
            pack: function("pack")?,
            unpack: function("unpack")?,
            describe_array: function("describe_array")?,
            pack_empty_array: function("pack_empty_array")?,
        })
    })
}

/// Keeps the GIL if a block can be recycled.
#[inline(always)]
pub(crate) fn reserve(
    py: Python<'_>,
    session: &Arc<Session>,
    layout: &Layout<'_>,
    exposed: bool,
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let draft = match session.recycle_draft(layout, exposed).or_raise()? {
        Some(draft) => draft,
        None => blocking(py, timeout, |deadline| session.draft(layout, exposed, deadline))?,
    };
    crate::origin::note(py, &draft)?;
    Ok(draft)
}

/// Calls `store` with a plain array or bytes. `None` for any other value.
#[inline]
pub(crate) fn with_plain<T>(
    value: &Bound<'_, PyAny>,
    store: impl FnOnce(Contents<'_>, &Source<'_, '_>) -> T,
) -> Option<T> {
    let Some(array) = arrays::as_array(value) else {
        let bytes = value.cast_exact::<PyBytes>().ok()?;
        return Some(store(Contents::Bytes, &Source::Bytes(bytes.as_bytes())));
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
    let mut draft = reserve(py, session, &layout, false, timeout)?;
    source.copy_to(py, draft.data_mut(), 0..layout.data.len())?;
    Ok(draft)
}

/// For a message. `None` also for a loan, which travels without a copy as a part.
#[inline]
pub(crate) fn copy_plain(
    session: &Arc<Session>,
    value: &Bound<'_, PyAny>,
    timeout: Option<Duration>,
) -> PyResult<Option<RawDraft>> {
    let draft = with_plain(value, |contents, source| {
        (!allocator::is_loan(session, source))
            .then(|| write_plain(value.py(), session, contents, source, timeout))
    });
    draft.flatten().transpose()
}

/// Where each part goes, as offsets from the start of the data.
pub(crate) struct Plan {
    pub offsets: Vec<usize>,
    lens: Vec<usize>,
    pub layout: Layout<'static>,
}

impl Plan {
    pub(crate) fn new(parts: impl ExactSizeIterator<Item = (*const u8, usize)>) -> Self {
        let start = Layout::new(Contents::Pickle, 0).data.start;
        let mut end = start + WORD * (1 + 2 * parts.len());
        let place = |(address, len)| {
            let offset = Layout::fast_offset(end, address, len);
            // Far beyond any store, which then refuses it.
            end = offset.saturating_add(len).min(usize::MAX / 2);
            (offset - start, len)
        };
        let (offsets, lens) = parts.map(place).unzip();
        Self { offsets, lens, layout: Layout::new(Contents::Pickle, end - start) }
    }

    pub(crate) fn write_index(&self, data: &mut [u8]) {
        let entries = self.offsets.iter().zip(&self.lens).flat_map(|(offset, len)| [*offset, *len]);
        let words = std::iter::once(self.offsets.len()).chain(entries);
        data.chunks_exact_mut(WORD)
            .zip(words)
            .for_each(|(to, word)| to.copy_from_slice(&word.to_le_bytes()));
    }
}

pub(crate) fn write_parts(
    py: Python<'_>,
    session: &Arc<Session>,
    parts: &[Bound<'_, PyAny>],
    timeout: Option<Duration>,
) -> PyResult<RawDraft> {
    let sources = parts.iter().map(Source::of).collect::<PyResult<Vec<_>>>()?;
    let plan = Plan::new(sources.iter().map(|source| (source.address(), source.len())));
    let mut draft = reserve(py, session, &plan.layout, false, timeout)?;
    plan.write_index(draft.data_mut());
    for ((source, offset), len) in sources.iter().zip(&plan.offsets).zip(&plan.lens) {
        source.copy_to(py, draft.data_mut(), *offset..offset + len)?;
    }
    Ok(draft)
}

pub(crate) enum Value<'py> {
    Plain(Bound<'py, PyAny>),
    /// Read-only.
    Parts(Vec<Buffer>),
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
        Contents::Bytes => Ok(Value::Plain(PyBytes::new(py, &object.bytes()[data]).into_any())),
        Contents::Pickle => {
            read_parts(&Bound::new(py, Buffer::of_object(object, access, data))?).map(Value::Parts)
        }
        Contents::Forward | Contents::Lent => {
            Err(errors::ProtocolError::new_err("the object is part of a message"))
        }
    }
}

pub(crate) fn read_parts(whole: &Bound<'_, Buffer>) -> PyResult<Vec<Buffer>> {
    let mut words =
        whole.get().bytes().as_chunks::<WORD>().0.iter().map(|word| usize::from_le_bytes(*word));
    let count = words.next().unwrap_or(0);
    let ranges = std::iter::from_fn(|| words.next().zip(words.next())).take(count);
    ranges.map(|(offset, len)| Buffer::part(whole, offset..offset.saturating_add(len))).collect()
}

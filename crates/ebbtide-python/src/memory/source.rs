//! Python memory that is about to be copied into the store.
//!
//! Other threads run while a call waits for room, and during a long copy. So no address is kept
//! from before the copy, and each kind of owner is kept from freeing its memory during it.
//!
//! Without a GIL, NumPy and torch do not guard a resize against any reader, their own included.
//! There the program must not resize what another thread is storing.
#![allow(unsafe_code)]

use std::ops::Range;

use ebbtide::internal::{copy_into_object, copy_through_kernel};
use numpy::PyUntypedArray;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};

use super::arrays;
use super::buffer::{Buffer, LONG_COPY_BYTES};
use crate::waiting::handle_signals;

/// Copied between two chances to be interrupted.
const COPY_STEP_BYTES: usize = 1 << 30;
/// Freeing less than this leaves the memory mapped.
const UNMAPPED_FROM_BYTES: usize = 64 * 1024;
const TRIES: usize = 4;

/// Ranges of a torch storage, which are stored end to end.
///
/// Nothing can stop a storage from being resized or shared, and either moves its bytes.
#[pyclass(module = "ebbtide._native", frozen)]
pub(crate) struct StorageRanges {
    storage: Py<PyAny>,
    ranges: Vec<Range<usize>>,
    /// Only a hint, for placing the copy.
    first_address: usize,
    /// Whether an operation of another thread's may be under way, which the GIL would not stop.
    is_contended: bool,
}

#[pymethods]
impl StorageRanges {
    #[new]
    fn new(
        storage: Py<PyAny>,
        address: usize,
        ranges: Vec<(usize, usize)>,
        is_contended: bool,
    ) -> Self {
        let first_address = address.wrapping_add(ranges.first().map_or(0, |range| range.0));
        let ranges = ranges.into_iter().map(|(start, end)| start..end).collect();
        Self { storage, ranges, first_address, is_contended }
    }

    fn __len__(&self) -> usize {
        self.ranges.iter().fold(0, |sum, range| sum.saturating_add(range.len()))
    }

    /// Whether one range has the bytes that `copy` has.
    fn equals(&self, py: Python<'_>, copy: &Buffer) -> PyResult<bool> {
        let [range] = &self.ranges[..] else { return Ok(false) };
        let mut scratch = vec![0; LONG_COPY_BYTES];
        let starts = range.clone().step_by(LONG_COPY_BYTES);
        for (start, expected) in starts.zip(copy.bytes().chunks(LONG_COPY_BYTES)) {
            let piece = &mut scratch[..expected.len()];
            self.copy_from(py, start, piece, 0)?;
            if piece != expected {
                return Ok(false);
            }
        }
        Ok(range.len() == copy.bytes().len())
    }
}

impl StorageRanges {
    fn address(&self, py: Python<'_>) -> PyResult<usize> {
        self.storage.call_method0(py, intern!(py, "data_ptr"))?.extract(py)
    }

    fn copy_from(
        &self,
        py: Python<'_>,
        start: usize,
        to: &mut [u8],
        object_bytes: usize,
    ) -> PyResult<()> {
        let is_large = to.len() >= UNMAPPED_FROM_BYTES;
        for _ in 0..TRIES {
            let storage_bytes: usize =
                self.storage.call_method0(py, intern!(py, "nbytes"))?.extract(py)?;
            let address = self.address(py)?;
            if to.is_empty() {
                return Ok(());
            } else if address == 0 || start.saturating_add(to.len()) > storage_bytes {
                break;
            }
            let checked = (self.is_contended && is_large)
                .then(|| py.detach(|| copy_through_kernel(to, address + start)));
            match checked.map(|copied| copied.map_err(|error| error.raw_os_error())) {
                Some(Ok(())) => {}
                Some(Err(Some(libc::EFAULT))) => continue,
                // A sandbox has refused the call, and others have run meanwhile.
                Some(Err(_)) if self.address(py)? != address => continue,
                _ => {
                    let from = std::ptr::with_exposed_provenance(address + start);
                    // SAFETY: the storage has just said that it has these bytes, and with the GIL
                    // held no thread can start to move them. One that had started before would
                    // race with any of torch's own readers too.
                    let from = unsafe { std::slice::from_raw_parts(from, to.len()) };
                    copy_into_object(to, from, object_bytes);
                }
            }
            if !is_large || self.address(py)? == address {
                return Ok(());
            }
        }
        Err(PyBufferError::new_err("the tensor was resized while it was being stored"))
    }
}

pub(crate) enum Source<'a, 'py> {
    /// Of an owner that cannot be resized.
    Fixed(&'a [u8]),
    /// A contiguous one is taken in its own order, and any other in C order.
    Array(&'a Bound<'py, PyUntypedArray>, usize),
    /// End to end. An export keeps its owner from resizing.
    Exports(Vec<PyUntypedBuffer>),
    Storage(&'a StorageRanges),
}

fn export(value: &Bound<'_, PyAny>) -> PyResult<PyUntypedBuffer> {
    let exported = PyUntypedBuffer::get(value)?;
    match exported.is_c_contiguous() || exported.is_fortran_contiguous() {
        true => Ok(exported),
        false => Err(PyBufferError::new_err("cannot store a buffer that is not contiguous")),
    }
}

impl<'a, 'py> Source<'a, 'py> {
    #[inline]
    pub(crate) fn of_array(array: &'a Bound<'py, PyUntypedArray>) -> Self {
        Self::Array(array, arrays::size_bytes(array))
    }

    /// A list stands for the buffers in it.
    pub(crate) fn of(value: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        Ok(if let Ok(bytes) = value.cast_exact::<PyBytes>() {
            Self::Fixed(bytes.as_bytes())
        } else if let Ok(ranges) = value.cast_exact::<StorageRanges>() {
            Self::Storage(ranges.get())
        } else if let Ok(buffer) = value.cast_exact::<Buffer>() {
            Self::Fixed(buffer.get().bytes())
        } else if let Ok(chunks) = value.cast::<PyList>() {
            Self::Exports(chunks.iter().map(|chunk| export(&chunk)).collect::<PyResult<_>>()?)
        } else if let Some(array) = arrays::as_array(value) {
            Self::of_array(array)
        } else {
            Self::Exports(vec![export(value)?])
        })
    }

    /// Where the bytes are at the moment, if they lie side by side.
    #[inline]
    pub(crate) fn address(&self) -> *const u8 {
        match self {
            Self::Fixed(bytes) => bytes.as_ptr(),
            Self::Array(array, _) => {
                arrays::contiguous_bytes(array).map_or(std::ptr::null(), |b| b.cast())
            }
            Self::Exports(exports) if exports.len() == 1 => {
                exports[0].buf_ptr().cast_const().cast()
            }
            Self::Exports(_) => std::ptr::null(),
            Self::Storage(ranges) => std::ptr::without_provenance(ranges.first_address),
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Fixed(bytes) => bytes.len(),
            Self::Array(_, len) => *len,
            Self::Exports(exports) => exports.iter().map(PyUntypedBuffer::len_bytes).sum(),
            Self::Storage(ranges) => ranges.__len__(),
        }
    }

    /// `None` unless the bytes lie side by side. `read` must neither run Python code nor detach.
    #[inline(always)]
    pub(crate) fn read_at_once<T>(&self, read: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        read(match self {
            Self::Fixed(bytes) => bytes,
            Self::Array(array, _) => {
                let bytes = arrays::contiguous_bytes(array).filter(|bytes| !bytes.is_empty())?;
                // SAFETY: the array has just said where its bytes are, and this thread keeps the GIL.
                unsafe { &*bytes }
            }
            Self::Exports(_) | Self::Storage(_) => return None,
        })
    }

    /// Fills `to`, which has [`Self::len`] bytes and is part of an object of `object_bytes`.
    #[inline]
    pub(crate) fn copy_to(
        &self,
        py: Python<'_>,
        mut to: &mut [u8],
        object_bytes: usize,
    ) -> PyResult<()> {
        let mut next = |len| to.split_off_mut(..len).unwrap_or_default();
        match self {
            Self::Fixed(bytes) => copy(py, next(bytes.len()), bytes, object_bytes),
            Self::Array(array, len) => copy_array(array, next(*len), object_bytes),
            Self::Exports(exports) => {
                exports.iter().filter(|e| e.len_bytes() > 0).try_for_each(|e| {
                    // SAFETY: the export is contiguous, and stays valid until it is dropped.
                    let from =
                        unsafe { std::slice::from_raw_parts(e.buf_ptr().cast(), e.len_bytes()) };
                    copy(py, next(from.len()), from, object_bytes)
                })
            }
            Self::Storage(storage) => storage.ranges.iter().try_for_each(|range| {
                storage.copy_from(py, range.start, next(range.len()), object_bytes)
            }),
        }
    }
}

#[inline]
fn copy_array(
    array: &Bound<'_, PyUntypedArray>,
    to: &mut [u8],
    object_bytes: usize,
) -> PyResult<()> {
    let keeps_the_gil = to.len() < LONG_COPY_BYTES && arrays::contiguous_bytes(array).is_some();
    let _no_resizing = if keeps_the_gil { None } else { Some(arrays::forbid_resizing(array)?) };
    match arrays::contiguous_bytes(array) {
        Some(bytes) if bytes.len() != to.len() => Err(arrays::changed_meanwhile()),
        Some(bytes) if bytes.is_empty() => Ok(()),
        // SAFETY: the array has just said where its bytes are. Until the copy ends, either this
        // thread keeps the GIL or NumPy refuses to resize their owner.
        Some(bytes) => copy(array.py(), to, unsafe { &*bytes }, object_bytes),
        None => arrays::copy_strided(array, to),
    }
}

#[inline]
fn copy(py: Python<'_>, to: &mut [u8], from: &[u8], object_bytes: usize) -> PyResult<()> {
    if from.len() < LONG_COPY_BYTES {
        copy_into_object(to, from, object_bytes);
        return Ok(());
    }
    for (to, from) in to.chunks_mut(COPY_STEP_BYTES).zip(from.chunks(COPY_STEP_BYTES)) {
        py.detach(|| copy_into_object(to, from, object_bytes));
        handle_signals(py)?;
    }
    Ok(())
}

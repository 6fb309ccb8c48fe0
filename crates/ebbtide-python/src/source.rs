//! Python memory that is about to be copied into the store.
#![allow(unsafe_code)]

use std::ops::Range;

use ebbtide::internal::copy_into_object;
use numpy::PyUntypedArray;
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::arrays;
use crate::buffer::{Buffer, LONG_COPY_BYTES};
use crate::calls::handle_signals;

/// Copied between two chances to be interrupted.
const COPY_STEP_BYTES: usize = 1 << 30;

pub(crate) enum Source<'a, 'py> {
    Bytes(&'a [u8]),
    Exported(PyUntypedBuffer),
    Strided(&'a Bound<'py, PyUntypedArray>),
}

impl<'a, 'py> Source<'a, 'py> {
    /// A contiguous array is taken in its own order, and any other in C order.
    #[inline]
    pub(crate) fn of_array(array: &'a Bound<'py, PyUntypedArray>) -> Self {
        match arrays::contiguous_bytes(array) {
            Some(bytes) if bytes.is_empty() => Self::Bytes(&[]),
            // SAFETY: our reference keeps the data alive, and stops NumPy from resizing it.
            Some(bytes) => Self::Bytes(unsafe { &*bytes }),
            None => Self::Strided(array),
        }
    }

    pub(crate) fn of(value: &'a Bound<'py, PyAny>) -> PyResult<Self> {
        if let Some(array) = arrays::as_array(value) {
            return Ok(Self::of_array(array));
        }
        if let Ok(bytes) = value.cast::<PyBytes>() {
            return Ok(Self::Bytes(bytes.as_bytes()));
        }
        if let Ok(buffer) = value.cast::<Buffer>() {
            return Ok(Self::Bytes(buffer.get().bytes()));
        }
        let exported = PyUntypedBuffer::get(value)?;
        if !exported.is_c_contiguous() {
            return Err(PyBufferError::new_err("cannot store a buffer that is not contiguous"));
        }
        Ok(Self::Exported(exported))
    }

    #[inline]
    pub(crate) fn contiguous(&self) -> Option<&[u8]> {
        match self {
            Self::Bytes(bytes) => Some(bytes),
            Self::Exported(buffer) if buffer.len_bytes() == 0 => Some(&[]),
            // SAFETY: the export is contiguous, and stays valid until it is dropped.
            Self::Exported(buffer) => Some(unsafe {
                std::slice::from_raw_parts(buffer.buf_ptr().cast(), buffer.len_bytes())
            }),
            Self::Strided(_) => None,
        }
    }

    #[inline]
    pub(crate) fn address(&self) -> *const u8 {
        self.contiguous().map_or(std::ptr::null(), <[u8]>::as_ptr)
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Strided(array) => arrays::size_bytes(array),
            _ => self.contiguous().map_or(0, <[u8]>::len),
        }
    }

    /// Fills `range` of `object`.
    #[inline]
    pub(crate) fn copy_to(
        &self,
        py: Python<'_>,
        object: &mut [u8],
        range: Range<usize>,
    ) -> PyResult<()> {
        let object_bytes = object.len();
        let destination = &mut object[range];
        let source = match self {
            Self::Strided(array) => return arrays::copy_strided(array, destination),
            _ => self.contiguous().unwrap_or_default(),
        };
        if source.len() < LONG_COPY_BYTES {
            copy_into_object(destination, source, object_bytes);
            return Ok(());
        }
        for (to, from) in
            destination.chunks_mut(COPY_STEP_BYTES).zip(source.chunks(COPY_STEP_BYTES))
        {
            py.detach(|| copy_into_object(to, from, object_bytes));
            handle_signals(py)?;
        }
        Ok(())
    }
}

//! Memory that Python can read through the buffer protocol, with whatever keeps it valid.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use ebbtide::internal::{Object, RawDraft, Session, Writable};
use pyo3::buffer::PyUntypedBuffer;
use pyo3::exceptions::{PyBufferError, PyMemoryError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::errors::damaged;

const ALIGNMENT: usize = 64;
/// Writable values below this are plain copies. That spares mappings, and keeps a label from
/// holding on to the batch that it came with.
const COPY_BELOW_BYTES: usize = 64 * 1024;
/// A copy of this much is worth releasing the GIL for.
pub(crate) const LONG_COPY_BYTES: usize = 1 << 20;

/// Who may write an object in place, if the buffer's user asks for a writable one.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    /// Others may be reading it.
    Shared,
    /// A message, of which we are the only receiver.
    Sole,
}

enum Owner {
    /// The whole object. Its writable twin is made once, for all parts that want it.
    Object {
        object: Object,
        access: Access,
        twin: OnceLock<Option<Py<Buffer>>>,
    },
    Part {
        whole: Py<Buffer>,
    },
    Writable {
        writable: Writable,
        /// The object, unless it is written in place.
        copy_of: Option<Object>,
    },
    Heap {
        _bytes: Vec<u8>,
    },
    /// Empty only once nothing else refers to the buffer.
    Draft(Mutex<Option<RawDraft>>),
    /// One array's loan of a draft. Python's own count of references is not exact without a GIL.
    Loan {
        _draft: Arc<Py<Buffer>>,
    },
    /// A draft that the first message to have it seals.
    Reserved(Mutex<RawDraft>),
    /// One whose bytes never move.
    Python {
        _owner: Py<PyAny>,
    },
    Export {
        _export: PyUntypedBuffer,
    },
}

#[pyclass(module = "ebbtide._native", frozen, weakref)]
pub(crate) struct Buffer {
    owner: Owner,
    /// Valid for `len` bytes while `owner` lives, and writable if `is_writable`.
    address: usize,
    len: usize,
    is_writable: bool,
}

impl Buffer {
    fn new(owner: Owner, bytes: *const [u8], is_writable: bool) -> Self {
        Self {
            owner,
            address: bytes.cast::<u8>().expose_provenance(),
            len: bytes.len(),
            is_writable,
        }
    }

    /// Read-only. `range` is within the object.
    #[inline]
    pub(crate) fn of_object(object: Object, access: Access, range: Range<usize>) -> Self {
        let whole = object.as_ptr();
        assert!(range.start <= range.end && range.end <= whole.len(), "outside the object");
        let start = whole.cast::<u8>().wrapping_add(range.start);
        let bytes = std::ptr::slice_from_raw_parts(start, range.len());
        Self::new(Owner::Object { object, access, twin: OnceLock::new() }, bytes, false)
    }

    pub(crate) fn of_draft(draft: RawDraft) -> Self {
        let bytes = draft.data_ptr();
        Self::new(Owner::Draft(Mutex::new(Some(draft))), bytes, true)
    }

    pub(crate) fn reserved(draft: RawDraft) -> Self {
        let bytes = draft.data_ptr();
        Self::new(Owner::Reserved(Mutex::new(draft)), bytes, true)
    }

    pub(crate) fn of_bytes(bytes: Bound<'_, PyBytes>) -> Self {
        let span = std::ptr::from_ref(bytes.as_bytes());
        Self::new(Owner::Python { _owner: bytes.into_any().unbind() }, span, false)
    }

    /// Read-only.
    pub(crate) fn of_export(value: &Bound<'_, PyAny>) -> PyResult<Self> {
        let export = PyUntypedBuffer::get(value)?;
        if !export.is_c_contiguous() || export.len_bytes() == 0 {
            return Err(PyBufferError::new_err("the buffer is empty, or not contiguous"));
        }
        let bytes = std::ptr::slice_from_raw_parts(export.buf_ptr().cast(), export.len_bytes());
        Ok(Self::new(Owner::Export { _export: export }, bytes, false))
    }

    /// Pinned pages, which `owner` keeps both mapped and held.
    pub(crate) fn pinned(owner: Py<PyAny>, address: usize, len: usize, is_writable: bool) -> Self {
        Self { owner: Owner::Python { _owner: owner }, address, len, is_writable }
    }

    /// `range` is relative to `whole`.
    pub(crate) fn part(whole: &Bound<'_, Self>, range: Range<usize>) -> PyResult<Self> {
        let this = whole.get();
        if range.start > range.end || range.end > this.len {
            return Err(damaged("the object's list of parts"));
        }
        let (address, is_writable) = (this.address + range.start, this.is_writable);
        Ok(Self {
            owner: Owner::Part { whole: whole.clone().unbind() },
            address,
            len: range.len(),
            is_writable,
        })
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            std::ptr::with_exposed_provenance_mut(self.address),
            self.len,
        )
    }

    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        // SAFETY: no kind of owner can move, resize or free the range while it lives. Callers only
        // copy or compare these bytes, so a program that writes them meanwhile from another thread
        // gets a torn copy, as it would from any other reader of a buffer.
        unsafe { &*self.as_ptr() }
    }

    pub(crate) fn read_word(&self, offset: usize) -> Option<[u8; 8]> {
        self.bytes().get(offset..)?.first_chunk().copied()
    }

    pub(crate) fn draft(&self) -> Option<MutexGuard<'_, Option<RawDraft>>> {
        let Owner::Draft(draft) = &self.owner else { return None };
        Some(draft.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// What Python gets of a draft's buffer, which it never sees itself.
    pub(crate) fn loan_of(draft: Arc<Py<Self>>) -> Self {
        let bytes = draft.get().as_ptr();
        Self::new(Owner::Loan { _draft: draft }, bytes, true)
    }

    /// `None` while `this` is on loan. Otherwise the caller must drop it next.
    pub(crate) fn take_draft(this: &mut Arc<Py<Self>>) -> Option<RawDraft> {
        Arc::get_mut(this)?.get().draft()?.take()
    }

    /// `None` unless this is reserved in `session`, by this process, and has not been sent.
    pub(crate) fn seal_in_place(&self, session: &Arc<Session>) -> Option<ebbtide::Ref> {
        let Owner::Reserved(draft) = &self.owner else { return None };
        let mut draft = draft.lock().unwrap_or_else(PoisonError::into_inner);
        (Arc::ptr_eq(draft.session(), session) && !draft.is_sealed()).then(|| draft.seal().ok())?
    }

    /// The object that others may read too, and where in it this starts. `None` if it is any other
    /// memory, or has been written.
    pub(crate) fn unwritten_view(&self, py: Python<'_>) -> Option<(&Object, usize)> {
        let mut whole = self;
        while let Owner::Part { whole: outer } = &whole.owner {
            whole = outer.get();
        }
        let (object, start) = match &whole.owner {
            Owner::Object { object, access: Access::Shared, .. } => {
                (object, self.address - object.as_ptr().addr())
            }
            Owner::Writable { copy_of: Some(object), .. } => (object, self.address - whole.address),
            _ => return None,
        };
        let stored = || Self::of_object(object.clone(), Access::Shared, start..start + self.len);
        let is_written = self.is_writable && py.detach(|| self.bytes() != stored().bytes());
        (!is_written).then_some((object, start))
    }

    /// The object whose own pages this shows, and where in it this starts.
    pub(crate) fn place_in_store(&self) -> Option<(&Object, usize)> {
        let whole = if let Owner::Part { whole } = &self.owner { whole.get() } else { self };
        let (object, start) = match &whole.owner {
            Owner::Object { object, .. } => (object, object.as_ptr().addr()),
            Owner::Writable { writable, .. } => (writable.in_place()?, whole.address),
            _ => return None,
        };
        Some((object, self.address - start))
    }

    /// The same bytes in a writable mapping, unless a copy is better or the only way.
    fn mapped_writable(&self, py: Python<'_>) -> Option<PyResult<Self>> {
        let whole = if let Owner::Part { whole } = &self.owner { whole.get() } else { self };
        let Owner::Object { object, access, twin } = &whole.owner else { return None };
        if self.len < COPY_BELOW_BYTES {
            return None;
        }
        if twin.get().is_none() {
            let writable = match access {
                Access::Shared => Writable::private(object),
                Access::Sole => Writable::owned(object),
            };
            let buffer = writable.map(|writable| {
                let bytes = writable.as_ptr();
                let copy_of = matches!(access, Access::Shared).then(|| object.clone());
                Self::new(Owner::Writable { writable, copy_of }, bytes, true)
            });
            let _ = twin.set(buffer.and_then(|buffer| Py::new(py, buffer).ok()));
        }
        let start = self.address - object.as_ptr().addr();
        Some(Self::part(twin.get()?.as_ref()?.bind(py), start..start + self.len))
    }
}

#[pymethods]
impl Buffer {
    /// A writable copy on the heap.
    #[staticmethod]
    pub(crate) fn copy(py: Python<'_>, source: &[u8]) -> PyResult<Self> {
        let mut bytes = Vec::<u8>::new();
        bytes
            .try_reserve_exact(source.len() + ALIGNMENT)
            .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
        let start = bytes.as_ptr().align_offset(ALIGNMENT);
        bytes.resize(start, 0);
        if source.len() < LONG_COPY_BYTES {
            bytes.extend_from_slice(source);
        } else {
            py.detach(|| bytes.extend_from_slice(source));
        }
        let copy =
            std::ptr::slice_from_raw_parts(bytes.as_mut_ptr().wrapping_add(start), source.len());
        Ok(Self::new(Owner::Heap { _bytes: bytes }, copy, true))
    }

    /// A buffer with the same bytes, whose writes nobody else sees.
    pub(crate) fn writable(&self, py: Python<'_>) -> PyResult<Self> {
        self.mapped_writable(py).unwrap_or_else(|| Self::copy(py, self.bytes()))
    }

    /// Whether it came from `Scope.reserve`.
    #[getter]
    fn is_reserved(&self) -> bool {
        matches!(self.owner, Owner::Reserved(_))
    }

    #[getter]
    fn address(&self) -> usize {
        self.address
    }

    fn __len__(&self) -> usize {
        self.len
    }

    /// # Safety
    /// Called by the interpreter, with a `view` to fill.
    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let (bytes, readonly) = (this.get().as_ptr(), !this.get().is_writable);
        // SAFETY: the view takes a reference to `this`, which keeps the bytes valid.
        let status = unsafe {
            ffi::PyBuffer_FillInfo(
                view,
                this.as_ptr(),
                bytes.cast(),
                bytes.len().cast_signed(),
                readonly.into(),
                flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

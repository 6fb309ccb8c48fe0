//! Memory that Python can read through the buffer protocol, with whatever keeps it valid.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use ebbtide::internal::{Object, RawDraft, Writable};
use pyo3::exceptions::PyMemoryError;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::calls::{OrRaise, errors};
use crate::refs::Ref;
use crate::store::Store;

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
    Draft(Mutex<RawDraft>),
    Foreign {
        _owner: Py<PyAny>,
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

    /// Read-only.
    #[inline]
    pub(crate) fn of_object(object: Object, access: Access, range: Range<usize>) -> Self {
        let bytes = &raw const object.bytes()[range];
        Self::new(Owner::Object { object, access, twin: OnceLock::new() }, bytes, false)
    }

    pub(crate) fn of_draft(draft: RawDraft) -> Self {
        let bytes = draft.data_ptr();
        Self::new(Owner::Draft(Mutex::new(draft)), bytes, true)
    }

    /// Memory that stays valid, and writable if so flagged, while `owner` lives.
    pub(crate) fn kept_by(owner: Py<PyAny>, address: usize, len: usize, is_writable: bool) -> Self {
        Self { owner: Owner::Foreign { _owner: owner }, address, len, is_writable }
    }

    /// `range` is relative to `whole`.
    pub(crate) fn part(whole: &Bound<'_, Self>, range: Range<usize>) -> PyResult<Self> {
        let this = whole.get();
        if range.start > range.end || range.end > this.len {
            return Err(errors::ProtocolError::new_err("the object's list of parts is damaged"));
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
        // SAFETY: the owner keeps the range valid. A program that writes it meanwhile from
        // another thread gets a torn copy, as it would from any other reader of a buffer.
        unsafe { &*self.as_ptr() }
    }

    /// Whether anything but the caller has a reference to `this`.
    pub(crate) fn has_other_users(this: &Bound<'_, Self>) -> bool {
        // SAFETY: the pointer is to a live object.
        unsafe { ffi::Py_REFCNT(this.as_ptr()) > 1 }
    }

    pub(crate) fn draft(&self) -> Option<MutexGuard<'_, RawDraft>> {
        let Owner::Draft(draft) = &self.owner else { return None };
        Some(draft.lock().unwrap_or_else(PoisonError::into_inner))
    }

    /// The object whose own pages this shows, and where in it this starts.
    pub(crate) fn place_in_store(&self) -> Option<(&Object, usize)> {
        let whole = if let Owner::Part { whole } = &self.owner { whole.get() } else { self };
        let (object, start) = match &whole.owner {
            Owner::Object { object, .. } => (object, object.bytes().as_ptr().addr()),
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
        let start = self.address - object.bytes().as_ptr().addr();
        Some(Self::part(twin.get()?.as_ref()?.bind(py), start..start + self.len))
    }
}

#[pymethods]
impl Buffer {
    /// Memory that `owner` keeps valid, such as a tensor's storage.
    #[staticmethod]
    fn foreign(address: usize, len: usize, owner: Py<PyAny>) -> Self {
        let address = if len == 0 { ALIGNMENT } else { address };
        Self::kept_by(owner, address, len, false)
    }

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

    /// The arguments for `Store._read`, with the store first. `None` if this is not a view that
    /// others may share, or if it has been written.
    fn origin(&self, py: Python<'_>) -> PyResult<Option<(Store, Ref, usize, usize)>> {
        let mut whole = self;
        while let Owner::Part { whole: outer } = &whole.owner {
            whole = outer.get();
        }
        let (object, start) = match &whole.owner {
            Owner::Object { object, access: Access::Shared, .. } => {
                (object, self.address - object.bytes().as_ptr().addr())
            }
            Owner::Writable { copy_of: Some(object), .. } => (object, self.address - whole.address),
            _ => return Ok(None),
        };
        if self.is_writable && py.detach(|| self.bytes() != &object.bytes()[start..][..self.len]) {
            return Ok(None);
        }
        let store = Store::new(object.session().clone());
        Ok(Some((store, object.to_ref().or_raise()?.into(), start, self.len)))
    }

    fn has_bytes_of(&self, py: Python<'_>, other: &Self) -> bool {
        py.detach(|| self.bytes() == other.bytes())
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
                bytes.len() as isize,
                readonly.into(),
                flags,
            )
        };
        if status == 0 { Ok(()) } else { Err(PyErr::fetch(this.py())) }
    }
}

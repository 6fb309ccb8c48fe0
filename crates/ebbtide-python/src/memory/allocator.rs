//! A NumPy allocator (NEP 49) that places large arrays in a store.
//!
//! NumPy may call it without the GIL, so it touches no Python object.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};

use ebbtide::internal::{Contents, Heap, Session};
use pyo3::ffi;
use pyo3::prelude::*;

use super::source::Source;

const CAPSULE_NAME: &CStr = c"mem_handler";
const NAME: &[u8] = b"ebbtide";
/// Positions in NumPy's table of C functions, which never change.
const SET_HANDLER: usize = 304;
const DEFAULT_HANDLER: usize = 306;

/// Below this, remapping an array costs more than copying it.
const LEAST_THRESHOLD_BYTES: usize = 1 << 20;
/// From here on, glibc maps and faults in each array afresh, so the store wins even unsent.
const MOST_THRESHOLD_BYTES: usize = 32 << 20;
/// How many arrays in a row are freed unsent before the threshold doubles.
const UNSENT_STREAK: u32 = 64;

static THRESHOLD_BYTES: AtomicUsize = AtomicUsize::new(LEAST_THRESHOLD_BYTES);
static UNSENT: AtomicU32 = AtomicU32::new(0);

/// `PyDataMemAllocator`.
#[derive(Clone, Copy)]
#[repr(C)]
struct Functions {
    context: *mut c_void,
    malloc: unsafe extern "C" fn(*mut c_void, usize) -> *mut u8,
    calloc: unsafe extern "C" fn(*mut c_void, usize, usize) -> *mut u8,
    realloc: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut u8,
    free: unsafe extern "C" fn(*mut c_void, *mut u8, usize),
}

/// `PyDataMem_Handler`, version 1.
#[repr(C)]
struct Handler {
    name: [c_char; 127],
    version: u8,
    functions: Functions,
}

/// Owned by a capsule, to which NumPy keeps a reference for each array. It is its own context.
#[repr(C)]
struct Allocator {
    handler: Handler,
    heap: Functions,
    session: Arc<Session>,
}

impl Allocator {
    #[inline]
    fn allocate(&self, len: usize) -> Option<*mut u8> {
        (len >= THRESHOLD_BYTES.load(Relaxed)).then(|| Heap(&self.session).allocate(len))?
    }
}

unsafe extern "C" fn malloc(context: *mut c_void, len: usize) -> *mut u8 {
    // SAFETY: NumPy passes our context, and its own allocator gets its own.
    unsafe {
        let this = &*context.cast::<Allocator>();
        this.allocate(len).unwrap_or_else(|| (this.heap.malloc)(this.heap.context, len))
    }
}

unsafe extern "C" fn calloc(context: *mut c_void, count: usize, item_bytes: usize) -> *mut u8 {
    let len = count.saturating_mul(item_bytes);
    // SAFETY: as for `malloc`, and an allocation has the length that was asked for.
    unsafe {
        let this = &*context.cast::<Allocator>();
        let zeroed = this.allocate(len).inspect(|data| data.write_bytes(0, len));
        zeroed.unwrap_or_else(|| (this.heap.calloc)(this.heap.context, count, item_bytes))
    }
}

/// An array that is resized is likely to grow again, which the heap does without copying.
unsafe extern "C" fn realloc(context: *mut c_void, old: *mut u8, len: usize) -> *mut u8 {
    // SAFETY: as for `malloc`. The copy fits both blocks, and NumPy has given up the old one.
    unsafe {
        let this = &*context.cast::<Allocator>();
        let Some(old_len) = Heap(&this.session).len_at(old) else {
            return (this.heap.realloc)(this.heap.context, old, len);
        };
        let new = (this.heap.malloc)(this.heap.context, len);
        if !new.is_null() {
            ptr::copy_nonoverlapping(old, new, len.min(old_len));
            Heap(&this.session).free(old);
        }
        new
    }
}

unsafe extern "C" fn free(context: *mut c_void, data: *mut u8, len: usize) {
    // SAFETY: as for `malloc`, and NumPy has given up the memory.
    unsafe {
        let this = &*context.cast::<Allocator>();
        if Heap(&this.session).len_at(data).is_none() {
            (this.heap.free)(this.heap.context, data, len);
        } else if !Heap(&this.session).free(data) && len < MOST_THRESHOLD_BYTES {
            note_unsent();
        }
    }
}

fn note_unsent() {
    if UNSENT.fetch_add(1, Relaxed) >= UNSENT_STREAK {
        UNSENT.store(0, Relaxed);
        let doubled = 2 * THRESHOLD_BYTES.load(Relaxed);
        THRESHOLD_BYTES.store(doubled.min(MOST_THRESHOLD_BYTES), Relaxed);
    }
}

/// Sees all that is about to be sent, and tells whether it could go without a copy.
#[inline]
pub(crate) fn has(session: &Arc<Session>, source: &Source<'_, '_>) -> bool {
    let len = source.len();
    if len < LEAST_THRESHOLD_BYTES || !matches!(source, Source::Array(..) | Source::Exports(_)) {
        return false;
    }
    UNSENT.store(0, Relaxed);
    THRESHOLD_BYTES.fetch_min(len, Relaxed);
    Heap(session).len_at(source.address()) == Some(len)
}

/// `None` if `source` has to be copied.
#[inline]
pub(crate) fn send(
    session: &Arc<Session>,
    source: &Source<'_, '_>,
    contents: Contents<'_>,
) -> Option<ebbtide::Ref> {
    let bytes = || ptr::slice_from_raw_parts(source.address(), source.len());
    has(session, source).then(|| Heap(session).send(bytes(), contents))?
}

/// An entry of NumPy's table, which lasts as long as the process.
fn numpy_api(py: Python<'_>, position: usize) -> PyResult<*mut c_void> {
    super::arrays::numpy(py)?;
    let package = if numpy::npyffi::is_numpy_2(py) { "numpy._core" } else { "numpy.core" };
    let capsule = py.import(format!("{package}.multiarray"))?.getattr("_ARRAY_API")?;
    // SAFETY: this capsule holds the table, which has had these entries since NumPy 1.22.
    unsafe {
        let table = ffi::PyCapsule_GetPointer(capsule.as_ptr(), ptr::null()).cast::<*mut c_void>();
        if table.is_null() { Err(PyErr::fetch(py)) } else { Ok(*table.add(position)) }
    }
}

/// A handler for `set_numpy_handler`.
pub(crate) fn numpy_handler(py: Python<'_>, session: Arc<Session>) -> PyResult<Bound<'_, PyAny>> {
    let default = numpy_api(py, DEFAULT_HANDLER)?.cast::<*mut ffi::PyObject>();
    // SAFETY: the entry is the address of NumPy's own handler, a capsule that is never freed.
    let default = unsafe {
        ffi::PyCapsule_GetPointer(*default, CAPSULE_NAME.as_ptr()).cast::<Handler>().as_ref()
    };
    let heap = default.ok_or_else(|| PyErr::fetch(py))?.functions;
    let name =
        std::array::from_fn(|at| NAME.get(at).map_or(0, |byte| c_char::from_ne_bytes([*byte])));
    let functions = Functions { context: ptr::null_mut(), malloc, calloc, realloc, free };
    let handler = Handler { name, version: 1, functions };
    let allocator = Box::into_raw(Box::new(Allocator { handler, heap, session }));
    // SAFETY: the box starts with a handler, and from here on belongs to the capsule.
    unsafe {
        (*allocator).handler.functions.context = allocator.cast();
        let capsule = ffi::PyCapsule_New(allocator.cast(), CAPSULE_NAME.as_ptr(), Some(destroy));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

unsafe extern "C" fn destroy(capsule: *mut ffi::PyObject) {
    // SAFETY: this is a capsule from `numpy_handler`, and no array uses it any more.
    drop(unsafe {
        Box::from_raw(ffi::PyCapsule_GetPointer(capsule, CAPSULE_NAME.as_ptr()).cast::<Allocator>())
    });
}

/// Sets the current context's handler, and returns the one that it had.
#[pyfunction]
pub(crate) fn set_numpy_handler<'py>(handler: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    type SetHandler = unsafe extern "C" fn(*mut ffi::PyObject) -> *mut ffi::PyObject;
    let (py, entry) = (handler.py(), numpy_api(handler.py(), SET_HANDLER)?);
    // SAFETY: the entry has this signature, and returns a new reference. The caller passes only
    // handlers that came from NumPy or from `numpy_handler`.
    unsafe {
        let set = std::mem::transmute::<*mut c_void, SetHandler>(entry);
        Bound::from_owned_ptr_or_err(py, set(handler.as_ptr()))
    }
}

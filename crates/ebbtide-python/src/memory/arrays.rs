//! NumPy's C interface. NumPy is never imported for a program that has no use for it.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::ptr;
use std::sync::OnceLock;

use numpy::npyffi::{
    self, NPY_ARRAY_C_CONTIGUOUS, NPY_ARRAY_F_CONTIGUOUS, NPY_ARRAY_WRITEABLE, PY_ARRAY_API,
};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyBufferError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyWeakrefReference};

use super::buffer::Buffer;
use crate::errors::damaged;
use crate::hooks::cached;

const PLAIN_DTYPES: [&str; 14] = [
    "<f4", "<i8", "|u1", "<f8", "<i4", "<f2", "|b1", "|i1", "<i2", "<u2", "<u4", "<u8", "<c8",
    "<c16",
];

pub(crate) struct Numpy {
    pub ndarray: Py<PyAny>,
    /// NumPy's own instance of each plain dtype. Any other, even an equal one, may carry metadata.
    descriptors: Vec<Py<PyArrayDescr>>,
}

static NUMPY: OnceLock<Numpy> = OnceLock::new();

/// Comes before any other use of the C interface.
#[inline]
pub(crate) fn numpy(py: Python<'_>) -> PyResult<&'static Numpy> {
    cached(py, &NUMPY, || {
        let ndarray = py.import("numpy")?.getattr("ndarray")?.unbind();
        npyffi::is_numpy_2(py);
        let descriptors = PLAIN_DTYPES.iter().map(|name| Ok(PyArrayDescr::new(py, name)?.unbind()));
        Ok(Numpy { ndarray, descriptors: descriptors.collect::<PyResult<_>>()? })
    })
}

/// `value`, if it is exactly an `ndarray`.
#[inline]
pub(crate) fn as_array<'a, 'py>(
    value: &'a Bound<'py, PyAny>,
) -> Option<&'a Bound<'py, PyUntypedArray>> {
    let Numpy { ndarray, .. } = NUMPY.get().or_else(|| {
        let is_named_so = value.get_type().name().is_ok_and(|name| name == "ndarray");
        is_named_so.then(|| numpy(value.py()).ok())?
    })?;
    // SAFETY: the object's type has just been compared.
    (value.get_type_ptr().cast() == ndarray.as_ptr()).then(|| unsafe { value.cast_unchecked() })
}

/// The type string of a dtype that the shared layout describes in full.
#[inline]
pub(crate) fn plain_dtype(dtype: &Bound<'_, PyArrayDescr>) -> Option<&'static [u8]> {
    Some(PLAIN_DTYPES[number_of_plain(dtype)?].as_bytes())
}

#[inline]
fn number_of_plain(dtype: &Bound<'_, PyArrayDescr>) -> Option<usize> {
    let descriptors = &numpy(dtype.py()).ok()?.descriptors;
    descriptors.iter().position(|plain| plain.is(dtype)).or_else(|| {
        // An unpickled dtype is a new object.
        let same = |plain: &Py<PyArrayDescr>| plain.bind(dtype.py()).num() == dtype.num();
        let is_bare = dtype.is_native_byteorder() != Some(false) && !dtype.has_fields();
        descriptors
            .iter()
            .position(same)
            .filter(|_| is_bare && dtype.getattr("metadata").is_ok_and(|m| m.is_none()))
    })
}

/// `value` and its dtype's number, if it is a writable `ndarray` of a plain dtype, in C order.
pub(crate) fn as_usual_array<'a, 'py>(
    value: &'a Bound<'py, PyAny>,
) -> Option<(&'a Bound<'py, PyUntypedArray>, usize)> {
    const USUAL: c_int = NPY_ARRAY_C_CONTIGUOUS | NPY_ARRAY_WRITEABLE;
    /// What `broadcast_arrays` sets. Pickling takes such an array for read-only.
    const WARNS_ON_WRITE: c_int = c_int::MIN;
    let array = as_array(value)?;
    // SAFETY: this is an array, whose fields may be read while the GIL is held.
    let flags = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).flags };
    (flags & (USUAL | WARNS_ON_WRITE) == USUAL).then_some((array, number_of_plain(&array.dtype())?))
}

/// A copy of a contiguous array's bytes, if they are less than `below_bytes`.
pub(crate) fn to_bytes<'py>(
    array: &Bound<'py, PyUntypedArray>,
    below_bytes: usize,
) -> Option<Bound<'py, PyBytes>> {
    let bytes = contiguous_bytes(array).filter(|bytes| bytes.len() < below_bytes)?;
    // SAFETY: the array has just said where its bytes are, and this thread keeps the GIL.
    Some(PyBytes::new(array.py(), if bytes.is_empty() { &[] } else { unsafe { &*bytes } }))
}

/// A new array in C order that owns a copy of `bytes`. `dtype` is from [`as_usual_array`].
pub(crate) fn from_bytes<'py>(
    py: Python<'py>,
    bytes: &[u8],
    dtype: usize,
    shape: &[u64],
) -> PyResult<Bound<'py, PyAny>> {
    let dtype = numpy(py)?.descriptors.get(dtype).ok_or_else(|| damaged("the array"))?;
    // SAFETY: given no data, NumPy checks the shape and allocates for it.
    let array = unsafe { new_array(dtype.bind(py).clone(), shape, ptr::null_mut(), 0)? };
    let room = as_array(&array).and_then(contiguous_bytes).filter(|room| room.len() == bytes.len());
    let room = room.ok_or_else(|| damaged("the array"))?.cast_mut();
    // SAFETY: the new array has room for exactly these bytes, and nobody else has seen it.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), room.cast(), bytes.len()) };
    Ok(array)
}

/// The array's bytes, if they lie side by side in either order.
#[inline]
pub(crate) fn contiguous_bytes(array: &Bound<'_, PyUntypedArray>) -> Option<*const [u8]> {
    // SAFETY: this is an array, whose fields may be read while the GIL is held.
    let data = unsafe { (*npyffi::_PyArray_GET_ITEM_DATA(array.as_array_ptr())).data };
    array
        .is_contiguous()
        .then(|| ptr::slice_from_raw_parts(data.cast_const().cast(), size_bytes(array)))
}

#[inline]
pub(crate) fn size_bytes(array: &Bound<'_, PyUntypedArray>) -> usize {
    array.len() * array.dtype().itemsize()
}

pub(crate) fn changed_meanwhile() -> PyErr {
    PyBufferError::new_err("the array changed while it was being stored")
}

/// NumPy refuses to resize an array to which there is a weak reference, even with `refcheck=False`.
pub(crate) fn forbid_resizing<'py>(
    array: &Bound<'py, PyUntypedArray>,
) -> PyResult<Bound<'py, PyWeakrefReference>> {
    let mut owner = array.clone();
    while let Ok(base) = owner.getattr("base")?.cast_into::<PyUntypedArray>() {
        owner = base;
    }
    PyWeakrefReference::new(&owner)
}

/// Copies an array of any strides to `destination`, in C order.
pub(crate) fn copy_strided(
    array: &Bound<'_, PyUntypedArray>,
    destination: &mut [u8],
) -> PyResult<()> {
    let py = array.py();
    if size_bytes(array) != destination.len() || array.dtype().has_object() {
        return Err(changed_meanwhile());
    }
    // SAFETY: the size matches, and the temporary array does not outlive `destination`.
    unsafe {
        let target =
            new_array(array.dtype(), array.shape(), destination.as_mut_ptr(), NPY_ARRAY_WRITEABLE)?;
        match PY_ARRAY_API.PyArray_CopyInto(py, target.as_ptr().cast(), array.as_array_ptr()) {
            0 => Ok(()),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

#[inline]
pub(crate) fn dtype_named<'py>(py: Python<'py>, name: &[u8]) -> PyResult<Bound<'py, PyArrayDescr>> {
    let descriptors = &numpy(py)?.descriptors;
    match PLAIN_DTYPES.iter().position(|plain| plain.as_bytes() == name) {
        Some(position) => Ok(descriptors[position].bind(py).clone()),
        None => PyArrayDescr::new(py, String::from_utf8_lossy(name)),
    }
}

/// An array over all of `buffer`, which was checked to have the array's size.
#[inline]
pub(crate) fn view<'py>(
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[u64],
    fortran_order: bool,
    buffer: Bound<'py, Buffer>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = buffer.py();
    let order = if fortran_order { NPY_ARRAY_F_CONTIGUOUS } else { 0 };
    let flags = order | if buffer.get().is_writable() { NPY_ARRAY_WRITEABLE } else { 0 };
    // SAFETY: the buffer has the array's size and becomes its base, so it lives as long.
    unsafe {
        let array = new_array(dtype, shape, buffer.get().as_ptr().cast(), flags)?;
        match PY_ARRAY_API.PyArray_SetBaseObject(py, array.as_ptr().cast(), buffer.into_ptr()) {
            0 => Ok(array),
            _ => Err(PyErr::fetch(py)),
        }
    }
}

/// # Safety
/// `Side` is a 64-bit integer, and `data` is null or has room for the array while that lives.
#[inline]
unsafe fn new_array<'py, Side>(
    dtype: Bound<'py, PyArrayDescr>,
    shape: &[Side],
    data: *mut u8,
    flags: c_int,
) -> PyResult<Bound<'py, PyAny>> {
    let py = dtype.py();
    let ndarray = numpy(py)?.ndarray.as_ptr().cast();
    // SAFETY: NumPy copies the shape, and takes over our reference to the dtype.
    unsafe {
        let array = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            ndarray,
            dtype.into_dtype_ptr(),
            shape.len().try_into().unwrap_or(c_int::MAX),
            shape.as_ptr().cast_mut().cast(),
            ptr::null_mut(),
            data.cast(),
            flags,
            ptr::null_mut(),
        );
        Bound::from_owned_ptr_or_err(py, array)
    }
}

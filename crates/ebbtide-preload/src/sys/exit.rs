//! Learning the status that the process exits with.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_void};
use core::mem::transmute;

use super::symbols;

type Handler = extern "C" fn(c_int, *mut c_void);
type OnExit = unsafe extern "C" fn(Handler, *mut c_void) -> c_int;

/// Flushes every stream, as `exit` is about to.
pub(crate) fn flush_streams() {
    if let Some(flush) = symbols::next(c"fcloseall") {
        // SAFETY: that is its type. In spite of its name, glibc's leaves the streams usable.
        unsafe { transmute::<*mut c_void, unsafe extern "C" fn() -> c_int>(flush.as_ptr())() };
    }
}

/// Has `exit` call `work`. Says whether it will, since musl has no way.
pub(crate) fn call_at_exit(work: fn(i32)) -> bool {
    extern "C" fn handler(status: c_int, work: *mut c_void) {
        // SAFETY: it is the function that `call_at_exit` passed.
        let work = unsafe { transmute::<*mut c_void, fn(i32)>(work) };
        work(status);
    }
    // SAFETY: `OnExit` is that function's type, and this library is never unloaded.
    symbols::next(c"on_exit").is_some_and(|on_exit| unsafe {
        transmute::<*mut c_void, OnExit>(on_exit.as_ptr())(handler, work as *mut c_void) == 0
    })
}

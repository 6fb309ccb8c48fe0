//! A thread of our own, in a program that has threads.
#![allow(unsafe_code)]

use core::ffi::{c_int, c_void};
use core::mem::{MaybeUninit, transmute};
use core::ptr::{null, null_mut};

use super::symbols;

type Body = extern "C" fn(*mut c_void) -> *mut c_void;
type Create = unsafe extern "C" fn(*mut libc::pthread_t, *const c_void, Body, *mut c_void) -> c_int;

/// Runs `work` on a thread that takes none of the program's signals. Says whether it started.
pub fn spawn(work: fn()) -> bool {
    extern "C" fn body(work: *mut c_void) -> *mut c_void {
        // SAFETY: it is the function that `spawn` passed.
        let work = unsafe { transmute::<*mut c_void, fn()>(work) };
        work();
        null_mut()
    }
    let Some(create) = symbols::next(c"pthread_create") else { return false };
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `Create` is that function's type, and each set is filled before it is read. On
    // Linux `sigprocmask` acts on the calling thread, whose mask the new one inherits.
    unsafe {
        let create = transmute::<*mut c_void, Create>(create.as_ptr());
        libc::sigfillset(all.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let failure = create(MaybeUninit::uninit().as_mut_ptr(), null(), body, work as *mut c_void);
        libc::sigprocmask(libc::SIG_SETMASK, before.as_ptr(), null_mut());
        failure == 0
    }
}

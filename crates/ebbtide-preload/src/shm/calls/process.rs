//! What the library has to know about the process.

use core::ffi::c_int;

use crate::shm::{job, region};
use crate::sys::arguments::{Fd, Opaque, Str};
use crate::sys::interpose::interpose;

interpose! {
    [chdir] (path: Str) -> c_int, |real| {
        let outcome = super::through::following(Fd::CWD, path, |path| real(path));
        region::note_new_working_folder();
        outcome
    }
    [fchdir] (folder: Fd) -> c_int, |real| {
        let outcome = real(folder);
        region::note_new_working_folder();
        outcome
    }
    [execv] (path: Str, arguments: Opaque) -> c_int, |real| {
        job::replacing(&|| real(path, arguments))
    }
    [execvp] (name: Str, arguments: Opaque) -> c_int, |real| {
        job::replacing(&|| real(name, arguments))
    }
    [execve] (path: Str, arguments: Opaque, environment: Opaque) -> c_int, |real| {
        job::replacing(&|| real(path, arguments, environment))
    }
    [execvpe] (name: Str, arguments: Opaque, environment: Opaque) -> c_int, |real| {
        job::replacing(&|| real(name, arguments, environment))
    }
    [fexecve] (file: Fd, arguments: Opaque, environment: Opaque) -> c_int, |real| {
        job::replacing(&|| real(file, arguments, environment))
    }
    [_exit _Exit quick_exit] (status: c_int) -> (), |real| {
        job::exiting(status);
        real(status);
    }
}

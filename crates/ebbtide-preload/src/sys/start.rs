//! The moment before `main`, when the process has one thread and may change its environment.
#![allow(unsafe_code)]

use core::ffi::{CStr, c_char, c_int, c_void};
use core::mem::transmute;
use core::ptr::NonNull;

use super::symbols;

unsafe extern "C" {
    static mut environ: *const *const c_char;
    static program_invocation_short_name: *const c_char;
}

/// Proof that the library's constructor is running.
pub struct Start {
    /// Only glibc passes this to a constructor. Under musl it is any value.
    arguments: *const *const c_char,
}

/// Has the loader call `$function(&Start)`.
#[cfg(preloaded)]
macro_rules! constructor {
    ($function:path) => {
        #[used]
        #[allow(unsafe_code)]
        #[unsafe(link_section = ".init_array")]
        static CONSTRUCTOR: extern "C" fn(i32, *const *const core::ffi::c_char) = {
            extern "C" fn run(_: i32, arguments: *const *const core::ffi::c_char) {
                // SAFETY: the loader calls this, with these arguments.
                $function(&unsafe { $crate::sys::start::Start::new(arguments) });
            }
            run
        };
    };
}
#[cfg(preloaded)]
pub(crate) use constructor;

impl Start {
    /// # Safety
    /// Only for a constructor, whose second argument `arguments` must be.
    pub unsafe fn new(arguments: *const *const c_char) -> Self {
        Self { arguments }
    }

    /// The last part of `argv[0]`.
    pub fn program_name(&self) -> &'static [u8] {
        // SAFETY: the C library has pointed it into the arguments, or left it null.
        unsafe { c_str(program_invocation_short_name) }.map_or(&[], CStr::to_bytes)
    }

    /// The path that was given to `exec`.
    pub fn program_path(&self) -> Option<&'static CStr> {
        // SAFETY: the kernel put that string on the first stack, and a missing entry reads as 0.
        unsafe { c_str(libc::getauxval(libc::AT_EXECFN) as *const c_char) }
    }

    /// Copy what is needed after `main` has begun: programs write their titles over this memory.
    pub fn variable(&self, name: &CStr) -> Option<&CStr> {
        early_variable(name)
    }

    /// Sets a variable of the environment, or with `None` removes it.
    pub fn set_variable(&self, name: &CStr, value: Option<&CStr>) {
        type Set = unsafe extern "C" fn(*const c_char, *const c_char, c_int) -> c_int;
        type Unset = unsafe extern "C" fn(*const c_char) -> c_int;
        // The C library's own: bash exports functions of these names that do nothing this early.
        let function = symbols::next(if value.is_some() { c"setenv" } else { c"unsetenv" });
        let Some(function) = function.map(NonNull::as_ptr) else { return };
        // SAFETY: these are their types. No other thread runs yet, and both strings are copied.
        unsafe {
            match value {
                Some(value) => {
                    transmute::<*mut c_void, Set>(function)(name.as_ptr(), value.as_ptr(), 1)
                }
                None => transmute::<*mut c_void, Unset>(function)(name.as_ptr()),
            }
        };
    }

    /// Starts the program again, with the environment as it is now. Returns if that fails.
    pub fn restart(&self) {
        if let Some(path) = self.program_path().filter(|_| symbols::is_glibc()) {
            // SAFETY: under glibc `arguments` is the program's own `argv`.
            unsafe { libc::execv(path.as_ptr(), self.arguments) };
        }
    }
}

/// [`Start::variable`], for calls that come before the constructor, and for no later ones.
pub(crate) fn early_variable(name: &CStr) -> Option<&'static CStr> {
    // SAFETY: no other thread runs yet, the list ends with a null, and `setenv` frees no string.
    let mut all =
        (0..).map_while(|index| unsafe { c_str(*environ.as_ref().map(|_| environ.add(index))?) });
    all.find_map(|entry| {
        let value = entry.to_bytes_with_nul().strip_prefix(name.to_bytes())?;
        CStr::from_bytes_with_nul(value.strip_prefix(b"=")?).ok()
    })
}

/// # Safety
/// `text` must be null, or a C string that lasts for `'a`.
pub unsafe fn c_str<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

#[cfg(preloaded)]
#[panic_handler]
fn abort(_: &core::panic::PanicInfo) -> ! {
    // SAFETY: it takes nothing, and may be called anywhere.
    unsafe { libc::abort() }
}

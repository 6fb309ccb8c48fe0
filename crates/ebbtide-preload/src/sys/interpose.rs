//! Standing in front of the C library's functions.

use core::ffi::{CStr, c_void};
use core::ptr::{NonNull, null_mut};
use core::sync::atomic::{AtomicPtr, Ordering::Relaxed};

use super::symbols;

/// The function that one of ours hides, looked up at its first use.
pub(crate) struct Hidden(AtomicPtr<c_void>);

impl Hidden {
    pub(crate) const fn new() -> Self {
        Self(AtomicPtr::new(null_mut()))
    }

    /// `names` ends each with a NUL. The first that exists counts: musl has no `open64`.
    #[inline]
    pub(crate) fn get(&self, names: &str) -> Option<NonNull<c_void>> {
        NonNull::new(self.0.load(Relaxed)).or_else(|| self.look_up(names.as_bytes()))
    }

    #[cold]
    fn look_up(&self, names: &[u8]) -> Option<NonNull<c_void>> {
        let mut names = names.split_inclusive(|byte| *byte == 0);
        let function =
            names.find_map(|name| symbols::next(CStr::from_bytes_with_nul(name).ok()?))?;
        self.0.store(function.as_ptr(), Relaxed);
        Some(function)
    }
}

/// `[name aliases] (parameters) -> result, |real| { body }` exports a function by each name, in
/// whose body `real` calls the one that it hides. The signature must be the C library's.
///
/// A variadic function is declared with all that it can take, which on x86-64 and AArch64 is
/// passed in the same registers.
macro_rules! interpose {
    ($([$first:ident $($alias:ident)*] $parameters:tt -> $result:ty, |$real:ident| $body:block)*) => {$(
        interpose!(@one $first $first $parameters $result, $real $body);
        $(interpose!(@one $alias $first $parameters $result, $real $body);)*
    )*};
    (@one $name:ident $first:ident ($($argument:ident: $type:ty),*) $result:ty, $real:ident $body:block) => {
        #[doc = concat!("The C library's `", stringify!($name), "`.")]
        #[allow(unsafe_code, non_snake_case, clippy::unused_unit)]
        #[cfg_attr(preloaded, unsafe(no_mangle))]
        pub extern "C" fn $name($($argument: $type),*) -> $result {
            use $crate::sys::{arguments::Outcome, interpose::Hidden};
            static HIDDEN: Hidden = Hidden::new();
            let names = concat!(stringify!($name), "\0", stringify!($first), "\0");
            let Some(hidden) = HIDDEN.get(names) else {
                return Outcome::fail(rustix::io::Errno::NOSYS);
            };
            type Function = extern "C" fn($($type),*) -> $result;
            // SAFETY: it has this signature, and the types of `arguments` hold only what it takes.
            let $real = unsafe { core::mem::transmute::<*mut core::ffi::c_void, Function>(hidden.as_ptr()) };
            $body
        }
    };
}
pub(crate) use interpose;

//! What `ebbtide run` loads into programs that know nothing of ebbtide.
//!
//! The command's build script builds this crate with `--cfg preloaded` as a shared library, and
//! embeds it. Without that setting it exports no symbol and runs no constructor.
//!
//! The library enters every process of a job, and is called between `fork` and `exec`, in signal
//! handlers and while allocators start. So only `ray` has a heap, and of the C library it imports
//! only what both musl and glibc 2.17 have in `libc.so` itself. The rest is from [`sys::symbols`].

#![cfg_attr(not(test), no_std)]
#![warn(clippy::cast_possible_truncation, clippy::cast_possible_wrap, clippy::cast_sign_loss)]

extern crate alloc;

mod jemalloc;
mod ray;
pub mod shm;
pub mod sys;

use sys::start::Start;

/// Runs before the program's `main`.
pub fn start(start: &Start) {
    jemalloc::keep_in_ray(start);
    shm::start(start);
    ray::attach_to_raylet(start);
}

#[cfg(preloaded)]
sys::start::constructor!(start);

//! The C library and the dynamic loader, behind safe types.

pub(crate) mod arguments;
pub(crate) mod exit;
#[cfg(preloaded)]
mod heap;
pub(crate) mod interpose;
pub mod locks;
pub(crate) mod once;
pub mod peer;
pub(crate) mod semaphore;
pub mod start;
pub mod symbols;
pub mod text;
pub mod thread;
pub(crate) mod walks;

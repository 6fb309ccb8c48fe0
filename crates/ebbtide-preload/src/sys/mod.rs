//! The C library and the dynamic loader, behind safe types.

#[cfg(preloaded)]
mod heap;
pub mod start;
pub mod symbols;
pub mod text;
pub mod thread;

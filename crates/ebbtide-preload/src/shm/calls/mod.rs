//! The C library's functions that the library stands in front of.
//!
//! For other paths they add no system call: most call the real function first, which follows a
//! marker by itself, and step in only if its result shows that it may have met one.

pub mod attributes;
pub mod listing;
pub mod named;
pub mod open;
pub mod paths;
pub mod process;
pub mod size;
pub mod space;
pub mod status;
mod through;

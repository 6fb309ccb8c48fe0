//! The keeper: the one process that owns a store's space.
//!
//! `core` decides, with the clock and the kernel passed in. `driver` makes the system calls.
#![forbid(unsafe_code)]

mod config;
mod core;
mod driver;

#[cfg(any(test, fuzzing))]
pub(crate) use self::core::sim::mischief;
pub use config::Config;
pub use driver::{Node, Server, become_private_keeper};
pub(crate) use driver::{ORDERS_VARIABLE, Orders};

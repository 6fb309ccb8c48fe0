//! The figures that a job's processes keep for `ebbtide run`.
//!
//! A process writes them on *sheets*: small memory files, each of which it posts once to the
//! watcher that `run` leaves behind. Counting then needs no system call, and `kill -9` loses nothing.
//!
//! This crate is a part of the `ebbtide` command and its Python package, and changes without notice.

mod figures;
mod growth;
mod lock;
mod meter;
mod post;
pub mod route;
mod sheet;
mod spans;
pub mod traffic;
mod usage;

pub use figures::{Figure, Figures};
pub use lock::lock_briefly;
pub use meter::Meter;
pub use post::{Claim, Label, LoaderLabel, Message, TRACE_VARIABLE};
pub use sheet::{Sheet, SlowSample};
pub use spans::{Activity, Span};
pub use usage::{Resident, cpu_time, minor_faults, now};

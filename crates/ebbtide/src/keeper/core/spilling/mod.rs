//! Sending the coldest objects that nobody views to disk.
//!
//! An object is flagged as spilled before it is written, so nobody can change it meanwhile, and
//! its block is freed only once the write has succeeded. A reader who comes in between gets the
//! block back at once. An object that has been read back keeps its copy, to leave for free.

mod disk;
mod evicting;
mod records;
mod restoring;

pub(super) use records::Spills;

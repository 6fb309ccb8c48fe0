//! Sending the coldest objects that nobody views to disk.
//!
//! An object is flagged as spilled before it is written, so nobody can change it meanwhile, and
//! its block is freed only once the write has succeeded. A reader who comes in between gets the
//! block back at once. An object that has been read back keeps its copy, to leave for free.
//!
//! - The reader allocates a draft and hands its block to the object, so that the usual limits and
//!   fairness apply, and the reader's cgroup pays.
//! - Writes are direct, or else flushed, so that errors show before the memory is freed, and the
//!   page cache does not hold what was meant to leave memory.
//! - Use is seen by a mark that the keeper leaves on each candidate. Every taker swaps marks away
//!   already, so coldest-first costs the fast path nothing.

mod disk;
mod evicting;
mod records;
mod restoring;

pub(super) use records::Spills;

//! The keeper's decisions, as a state machine with no system call.
//!
//! The driver feeds it requests, ticks and finished work, each with the time, and collects its
//! replies. Everything that it reads from the shared table is untrusted.
//!
//! Each part owns its state, and is handed the parts that it works on. A line uses only those below:
//!
//! ```text
//! dispatch                          the Keeper: which part gets a request, and what a tick does
//! report, waiting                   figures; requests that have no answer yet
//! admission, returning, ending      granting blocks; giving memory back; a store's last steps
//! clearance                         the room that caches leave to others
//! tenancy, inspection, budget       the store's limit, and its part of a node
//! objects                           finding what nobody holds, and taking it back
//! members, names, spilling, caches
//! custody, pins, origins, heap
//! memory                            the store's files, and the keeper's books of them:
//! ledger, space, runs               which slots and which bytes are granted; retention
//! host                              the clock and the kernel
//! ```

mod admission;
mod budget;
mod caches;
mod clearance;
mod custody;
mod dispatch;
mod ending;
mod heap;
mod host;
mod inspection;
mod ledger;
mod members;
mod memory;
mod names;
mod objects;
mod origins;
mod pins;
mod report;
mod returning;
mod runs;
#[cfg(any(test, fuzzing))]
pub(crate) mod sim;
mod space;
mod spilling;
mod tenancy;
#[cfg(test)]
mod tests;
mod waiting;

pub(crate) use budget::{Budget, Share};
pub(crate) use dispatch::Keeper;
pub(crate) use host::{Host, Millis, Punch, Transfer, Transferred};
pub(crate) use waiting::ClientId;

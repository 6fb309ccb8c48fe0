//! The keeper against a simulated kernel, clock and members.

mod admission;
mod caches;
mod custody;
mod ending;
mod gvisor;
mod hostile;
mod origins;
mod pins;
mod report;
mod retention;
mod seeds;
mod simulation;
mod spilling;
mod tenants;

use super::sim;

//! The keeper against a simulated kernel, clock and members.

mod admission;
mod custody;
mod hostile;
mod model;
mod origins;
mod pins;
mod report;
mod retention;
mod sim;
mod spilling;
mod steps;
mod tenants;

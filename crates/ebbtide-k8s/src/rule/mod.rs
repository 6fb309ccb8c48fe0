//! The rule: a container with nothing at `/dev/shm` gets a memory-backed volume there.

mod changes;
pub(crate) mod exemptions;
mod kinds;
mod mistakes;
mod place;
pub(crate) mod pod;
mod quantity;
mod unknown;

pub(crate) use changes::UNRENDERED;
pub use changes::{Addition, Changes, Remark, Rule, Verdict};
pub use place::Malformed;
pub use quantity::SizeLimit;

//! Letting requests for memory in: within every limit, or after a wait, or not at all.

mod backing;
mod caching;
mod granting;
mod room;

pub(super) use granting::{Admission, Grantor};
pub(super) use room::{LONGEST_WAIT_MS, Need, RoomWait};

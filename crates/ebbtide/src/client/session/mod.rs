//! What a process's refs, views, drafts and queues in one store share.
//!
//! From the bottom up: parts that each own some state, the [`Session`] that has them behind one
//! lock, holds, and then joining, forking and getting blocks.

mod exposures;
mod fork;
mod grants;
mod held;
mod holdings;
mod job;
mod join;
mod link;
mod links;
mod locator;
mod mappings;
mod member;
mod pins;
mod pool;
mod restore;
mod state;

pub(super) use exposures::{Allocation, ExposedPages, ViewCount};
pub(super) use grants::{
    read_headroom_afresh, recycle_block, request_block, request_chunk, return_spare_blocks,
};
pub(super) use held::Held;
pub use job::{JOB_VARIABLE, Job, RUN_VARIABLE, SOCKET_VARIABLE};
pub use join::{find_session, join, reach};
pub(super) use link::{Link, unexpected};
pub use locator::Locator;
pub(super) use locator::StoreFile;
pub(super) use mappings::Side;
pub(super) use pool::block_bytes;
pub(super) use restore::{Restored, Room, is_passing, restore};
pub use state::Session;

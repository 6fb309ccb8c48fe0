//! What members and the keeper say to each other, and how they find each other.

mod address;
mod caches;
mod frame;
mod inventory;
mod messages;
mod node;

pub use address::Address;
pub(crate) use address::{Nonce, Proof, Secret, Side};
pub use caches::CacheSize;
pub(crate) use caches::{ChunkOrder, LEAST_CACHE_MARGIN_BYTES, cache_margin_bytes};
pub(crate) use frame::{GREETING, Inbox, encode};
pub(crate) use inventory::InventoryPage;
pub use inventory::{Inventory, ListedMember, ListedObject};
pub(crate) use messages::*;
pub use messages::{NamedObject, Stats};
pub use node::{Ending, NodeConfig, Quota, RunningNode, SpillConfig, TenantConfig};

/// Covers the messages and the table's layout. Any change to either needs a new number.
pub(crate) const VERSION: u32 = 2;

pub(crate) const MAX_MESSAGE_BYTES: usize = 64 * 1024;
pub(crate) const MAX_NAME_BYTES: usize = 1024;
/// Ids in one `Nest` request. An object may contain any number of refs.
pub(crate) const MAX_NESTED_PER_REQUEST: usize = 4096;
pub(crate) const MAX_BLOCKS_PER_GRANT: u16 = 256;
/// Of a spilled object in one `Bytes` reply.
pub(crate) const PIECE_BYTES: u64 = 60 * 1024;
pub(crate) const STRETCH_BYTES: usize = 1 << 20;
/// Blocks start and end at multiples of this.
pub(crate) const BLOCK_ALIGNMENT: u64 = 64;

/// Of spilled bytes. Stretches are summed, so that several threads can each take some.
pub(crate) fn checksum(bytes: &[u8], first_stretch: u64) -> u64 {
    let stretches = (first_stretch..).zip(bytes.chunks(STRETCH_BYTES));
    let hashes =
        stretches.map(|(seed, bytes)| twox_hash::XxHash3_64::oneshot_with_seed(seed, bytes));
    hashes.fold(0, u64::wrapping_add)
}

/// Refuses a name that is empty or too long.
pub fn check_name(name: &str) -> crate::Result<()> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        bytes => Err(crate::Error::InvalidInput(format!(
            "a name must be 1 to {MAX_NAME_BYTES} bytes of UTF-8, and this one is {bytes}"
        ))),
    }
}

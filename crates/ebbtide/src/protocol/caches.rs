//! What members and the keeper agree on about caches.

use serde::{Deserialize, Serialize};

use crate::table::ObjectId;
use crate::units::{GIB, MIB};

/// What makes a block that is asked for into a chunk of a cache.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct ChunkOrder {
    /// The cache's scope.
    pub cache: ObjectId,
    /// The most that the cache may hold with it.
    pub limit_bytes: Option<u64>,
    /// A level of the index, without which the other chunks are of no use.
    pub is_index: bool,
}

/// What a cache holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CacheSize {
    /// Those that are whole.
    pub entries: u64,
    /// With its index, and the unused ends of its chunks.
    pub bytes: u64,
}

pub(crate) const LEAST_CACHE_MARGIN_BYTES: u64 = 128 * MIB;

/// The headroom that caches leave alone, where the store could have `reach_bytes` in all. A heap
/// grows into it for as long as it takes to notice, and to punch.
pub(crate) fn cache_margin_bytes(reach_bytes: u64, least_bytes: u64) -> u64 {
    (reach_bytes / 5).min(8 * GIB).max(least_bytes)
}

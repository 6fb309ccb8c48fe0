//! Blocks that this process wrote and has let go of, and may recycle without asking.
//!
//! These are only notes. The keeper may have taken any of them back, which a claim finds out.

use std::collections::{BTreeMap, VecDeque};

use crate::format::PAGED_FROM_BYTES;
use crate::protocol::{BLOCK_ALIGNMENT, MAX_BLOCKS_PER_GRANT};
use crate::table::{MemberId, ObjectId, Table};
use crate::units::KIB;

/// Beyond this many of one size, blocks are left to the keeper.
const MAX_NOTES: usize = 16 * 1024;
const MAX_SIZES: usize = 256;
const SIZES_TRIED: usize = 32;
/// How many blocks still held elsewhere to look past, which costs less than asking for more.
const HELD_SKIPPED: usize = 1024;
const BATCH_BYTES: u64 = 256 * KIB;
/// A producer that uses up its batches may get this many, if they are small enough to batch.
const BRISK_BATCH_BLOCKS: u64 = 16;

/// The block for an object: whole pages if it is large, and otherwise one of eight sizes for
/// each doubling, so that a block's slack is never a whole page.
#[inline]
pub(crate) fn block_bytes(object_bytes: u64, page_bytes: u64, own_pages: bool) -> Option<u64> {
    let step = match object_bytes {
        bytes if own_pages || bytes > PAGED_FROM_BYTES => page_bytes,
        bytes => (bytes.next_power_of_two() / 16).max(BLOCK_ALIGNMENT),
    };
    object_bytes.max(1).checked_next_multiple_of(step)
}

#[derive(Debug, Default)]
struct Bucket {
    /// In the order that they were let go of here. Others may still hold them.
    sent: VecDeque<ObjectId>,
    /// Never sent, or seen unheld. Reused newest first, so that a surplus goes idle and is taken back.
    spare: Vec<ObjectId>,
    next_batch: u16,
    /// Whether the keeper has taken back a spare since the last batch.
    had_surplus: bool,
}

#[derive(Debug, Default)]
pub(super) struct Pool {
    buckets: BTreeMap<u64, Bucket>,
}

impl Pool {
    /// A block that was never sealed, such as the rest of a grant, has no other holders to await.
    #[inline]
    pub(super) fn add(&mut self, block: ObjectId, bytes: u64, was_sealed: bool) {
        let Bucket { sent, spare, .. } = self.bucket(bytes);
        if !was_sealed && spare.len() < MAX_NOTES {
            return spare.push(block);
        }
        if sent.len() == MAX_NOTES {
            sent.pop_front();
        }
        sent.push_back(block);
    }

    #[inline]
    fn bucket(&mut self, bytes: u64) -> &mut Bucket {
        if self.buckets.len() >= MAX_SIZES && !self.buckets.contains_key(&bytes) {
            self.buckets.retain(|_, bucket| !bucket.is_empty());
            if self.buckets.len() >= MAX_SIZES {
                self.buckets.pop_last();
            }
        }
        self.buckets.entry(bytes).or_default()
    }

    /// Claims a block of at least `bytes`, and returns its new id and its size. A large one may
    /// be twice too big, which the keeper corrects if the object lasts.
    #[inline]
    pub(super) fn claim(
        &mut self,
        table: Table<'_>,
        member: MemberId,
        bytes: u64,
    ) -> Option<(ObjectId, u64)> {
        if bytes <= PAGED_FROM_BYTES {
            return Some((self.buckets.get_mut(&bytes)?.claim(table, member)?, bytes));
        }
        let mut fitting = self.buckets.range_mut(bytes..=bytes.saturating_mul(2)).take(SIZES_TRIED);
        fitting.find_map(|(bytes, bucket)| Some((bucket.claim(table, member)?, *bytes)))
    }

    /// A roomier size to ask for, if blocks that this process has let go of are a little too small.
    /// Sizes that creep up would otherwise leave a trail of blocks, each used once.
    pub(super) fn size_to_grow_into(&self, bytes: u64, page_bytes: u64) -> Option<u64> {
        let mut outgrown = self.buckets.range(bytes - bytes / 4..bytes);
        let is_growing = bytes > PAGED_FROM_BYTES && outgrown.any(|(_, bucket)| !bucket.is_empty());
        is_growing.then(|| bytes.checked_add(bytes / 8)?.checked_next_multiple_of(page_bytes))?
    }

    /// Claims any block at all, and returns its new id and its size.
    pub(super) fn claim_any(
        &mut self,
        table: Table<'_>,
        member: MemberId,
    ) -> Option<(ObjectId, u64)> {
        let mut buckets = self.buckets.iter_mut();
        buckets.find_map(|(bytes, bucket)| Some((bucket.claim(table, member)?, *bytes)))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.buckets.values().all(Bucket::is_empty)
    }

    /// How many blocks to ask for: one the first time, and twice as many each time after.
    pub(super) fn next_batch(&mut self, bytes: u64) -> u16 {
        let bucket = self.bucket(bytes);
        let is_brisk = !std::mem::take(&mut bucket.had_surplus);
        let most = match BATCH_BYTES / bytes {
            0 | 1 => 1,
            count if is_brisk => count.max(BRISK_BATCH_BLOCKS),
            count => count,
        };
        let most = u16::try_from(most).unwrap_or(u16::MAX).min(MAX_BLOCKS_PER_GRANT);
        bucket.next_batch = (2 * bucket.next_batch).clamp(1, most);
        bucket.next_batch
    }
}

impl Bucket {
    fn is_empty(&self) -> bool {
        self.sent.is_empty() && self.spare.is_empty()
    }

    #[inline]
    fn claim(&mut self, table: Table<'_>, member: MemberId) -> Option<ObjectId> {
        let claim = |block: ObjectId| {
            let claimed = table.backed_slot(block.slot())?.claim(member, block.generation());
            claimed.then(|| ObjectId::new(block.slot(), block.generation() + 1))
        };
        // The block let go of last is the likeliest to be in the cache.
        if let Some(id) = self.sent.back().copied().and_then(claim) {
            self.sent.pop_back();
            return Some(id);
        }
        self.harvest(table);
        while let Some(block) = self.spare.pop() {
            match claim(block) {
                Some(id) => return Some(id),
                None => self.had_surplus = true,
            }
        }
        None
    }

    /// Receivers mostly release in order, so the oldest blocks are looked at first.
    fn harvest(&mut self, table: Table<'_>) {
        let mut skips = HELD_SKIPPED.min(self.sent.len());
        while let Some(&block) = self.sent.front() {
            let slot = table.backed_slot(block.slot());
            match slot.filter(|slot| slot.state().is_claimable(block.generation())) {
                Some(slot) if slot.is_held() => {
                    if skips == 0 || !self.spare.is_empty() {
                        return;
                    }
                    skips -= 1;
                    self.sent.rotate_left(1);
                    continue;
                }
                Some(_) if self.spare.len() < MAX_NOTES => self.spare.push(block),
                _ => {}
            }
            self.sent.pop_front();
        }
    }
}

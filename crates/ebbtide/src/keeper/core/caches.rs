//! Which blocks are the chunks of which cache, and which of them go first.
//!
//! A cache is a scope, and ends with it. Members fill its chunks and keep its index, so to the
//! keeper it is just blocks that nobody holds, and that stay until it *sheds* them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::custody::Custody;
use super::host::{Host, Millis};
use super::memory::Memory;
use crate::protocol::{CacheSize, ChunkOrder, Payer};
use crate::table::{MemberId, ObjectId, Shared, Table};

/// A reader lets go of a chunk within this time, unless it is stopped or keeps a view.
const LEAVING_MS: Millis = 500;

/// Whether it is of the index, and its serial number: the order in which chunks go.
type Rank = (bool, u64);

#[derive(Clone, Copy, Debug)]
struct Chunk {
    cache: u32,
    rank: Rank,
    bytes: u64,
    payer: Payer,
}

#[derive(Debug)]
struct Cache {
    scope: ObjectId,
    /// The keeper holds the scope of such a one for as long as it has chunks.
    is_named: bool,
    is_held: bool,
    bytes: u64,
    chunks: BTreeMap<Rank, u32>,
}

/// Which chunks may be shed.
#[derive(Clone, Copy, Debug)]
pub(super) enum Among {
    All,
    /// Those of the caches that no process has open.
    Unused,
    ChargedTo(Payer),
}

/// Caches and chunks are by slot.
#[derive(Debug, Default)]
pub(super) struct Caches {
    caches: BTreeMap<u32, Cache>,
    chunks: BTreeMap<u32, Chunk>,
    bytes_by_payer: BTreeMap<Payer, u64>,
    last_serial: u64,
    pub peak_bytes: u64,
    /// Hits and misses that no cache counts any more.
    past_lookups: [u64; 2],
    /// Chunks that have been shed, and are still in somebody's view.
    leaving: usize,
    shed_at: Millis,
}

impl Caches {
    pub(super) fn is_empty(&self) -> bool {
        self.chunks.is_empty()
    }

    pub(super) fn record_count(&self) -> usize {
        self.caches.len() + self.chunks.len()
    }

    pub(super) fn keeps(&self, slot: u32) -> bool {
        self.chunks.contains_key(&slot)
    }

    pub(super) fn bytes(&self) -> u64 {
        self.bytes_by_payer.values().sum()
    }

    pub(super) fn payers(&self) -> impl Iterator<Item = Payer> {
        self.bytes_by_payer.keys().copied()
    }

    /// Whether room is about to come from chunks that were being read when they were shed.
    pub(super) fn is_making_room(&self, now: Millis) -> bool {
        self.leaving > 0 && now < self.shed_at + LEAVING_MS
    }

    fn find(&self, scope: ObjectId) -> Option<&Cache> {
        self.caches.get(&scope.slot()).filter(|cache| cache.scope == scope)
    }

    /// Makes a scope into a cache, unless it is one.
    pub(super) fn open(&mut self, table: Table<'_>, scope: ObjectId, is_named: bool) {
        self.caches.entry(scope.slot()).or_insert_with(|| {
            take_lookups(table, scope);
            Cache { scope, is_named, is_held: false, bytes: 0, chunks: BTreeMap::new() }
        });
    }

    /// Whether the cache is open, and its own limit allows it `bytes` more.
    pub(super) fn admits(&self, order: &ChunkOrder, bytes: u64) -> bool {
        let limit_bytes = order.limit_bytes.unwrap_or(u64::MAX);
        self.find(order.cache).is_some_and(|cache| cache.bytes.saturating_add(bytes) <= limit_bytes)
    }

    /// For a block that has just been granted.
    pub(super) fn add(
        &mut self,
        memory: &mut Memory<'_, impl Host>,
        custody: &mut Custody,
        order: &ChunkOrder,
        index: u32,
    ) {
        let Some(cache) = self.caches.get_mut(&order.cache.slot()) else { return };
        let Some((slot, block)) = memory.table.slot(index).zip(memory.ledger.get_mut(index)) else {
            return;
        };
        (block.is_chunk, block.orphaned) = (true, true);
        slot.mark_cached();
        self.last_serial += 1;
        let (rank, bytes, payer) = ((order.is_index, self.last_serial), block.bytes, block.payer);
        cache.chunks.insert(rank, index);
        cache.bytes += bytes;
        if cache.is_named && !cache.is_held {
            cache.is_held = custody.hold(memory, cache.scope).is_ok();
        }
        self.chunks.insert(index, Chunk { cache: order.cache.slot(), rank, bytes, payer });
        *self.bytes_by_payer.entry(payer).or_default() += bytes;
        self.peak_bytes = self.peak_bytes.max(self.bytes());
    }

    /// Sheds chunks of at least `bytes` if there are that many, and returns their size. Unused caches
    /// go first, then the largest, and of each its oldest chunks. A sweep then frees them.
    pub(super) fn shed(
        &mut self,
        memory: &Memory<'_, impl Host>,
        custody: &mut Custody,
        among: Among,
        bytes: u64,
    ) -> u64 {
        if bytes == 0 || self.is_empty() {
            return 0;
        }
        let is_used = |cache: &Cache| {
            let slot = memory.table.slot(cache.scope.slot());
            slot.is_some_and(|slot| slot.holders().any(|holder| holder != MemberId::KEEPER))
        };
        let mut order: Vec<_> = (self.caches.iter())
            .map(|(slot, cache)| (is_used(cache), Reverse(cache.bytes), *slot))
            .filter(|(is_used, ..)| !(*is_used && matches!(among, Among::Unused)))
            .collect();
        order.sort_unstable();
        let mut shed_bytes = 0;
        for (.., cache) in order {
            for chunk in self.choose(cache, among, bytes.saturating_sub(shed_bytes)) {
                shed_bytes += self.let_go(memory, custody, chunk);
            }
        }
        shed_bytes
    }

    pub(super) fn choose(&self, cache: u32, among: Among, mut bytes: u64) -> Vec<u32> {
        let all = || self.caches.get(&cache).into_iter().flat_map(|cache| cache.chunks.values());
        let (mut chosen, mut has_spared_entries) = (Vec::new(), false);
        for (slot, chunk) in all().filter_map(|slot| Some((*slot, self.chunks.get(slot)?))) {
            match (bytes, among, chunk.rank) {
                (0, ..) => break,
                (_, Among::ChargedTo(payer), (is_index, _)) if payer != chunk.payer => {
                    has_spared_entries |= !is_index;
                    continue;
                }
                // The index is small, and would take others' entries with it.
                (.., (true, _)) if has_spared_entries => break,
                (.., (true, _)) => return all().copied().collect(),
                _ => chosen.push(slot),
            }
            bytes = bytes.saturating_sub(chunk.bytes);
        }
        chosen
    }

    fn let_go(&mut self, memory: &Memory<'_, impl Host>, custody: &mut Custody, index: u32) -> u64 {
        memory.table.slot(index).inspect(|slot| slot.unmark_cached());
        memory.table.mark_dirty(index);
        (self.leaving, self.shed_at) = (self.leaving + 1, memory.now);
        self.remove(memory.table, custody, index)
    }

    fn remove(&mut self, table: Table<'_>, custody: &mut Custody, index: u32) -> u64 {
        let Some(chunk) = self.chunks.remove(&index) else { return 0 };
        match self.bytes_by_payer.get_mut(&chunk.payer) {
            Some(bytes) if *bytes > chunk.bytes => *bytes -= chunk.bytes,
            _ => _ = self.bytes_by_payer.remove(&chunk.payer),
        }
        if let Some(cache) = self.caches.get_mut(&chunk.cache) {
            cache.chunks.remove(&chunk.rank);
            cache.bytes -= chunk.bytes;
            if cache.chunks.is_empty() && std::mem::take(&mut cache.is_held) {
                custody.release(table, cache.scope);
            }
        }
        chunk.bytes
    }

    /// For a chunk whose block has been taken back: one that was shed, or that a member gave up.
    pub(super) fn forget(&mut self, table: Table<'_>, custody: &mut Custody, index: u32) {
        if self.remove(table, custody, index) == 0 {
            self.leaving -= 1;
        }
    }

    /// Empties a cache, and starts its counts again. Returns whether there is such a one.
    pub(super) fn clear(
        &mut self,
        memory: &Memory<'_, impl Host>,
        custody: &mut Custody,
        scope: ObjectId,
    ) -> bool {
        if self.find(scope).is_none() {
            return false;
        }
        self.past_lookups = sum(self.past_lookups, take_lookups(memory.table, scope));
        for chunk in self.choose(scope.slot(), Among::All, u64::MAX) {
            self.let_go(memory, custody, chunk);
        }
        true
    }

    /// For a scope that has been freed, which may be a cache's.
    pub(super) fn end(&mut self, memory: &Memory<'_, impl Host>, custody: &mut Custody, slot: u32) {
        if let Some(scope) = self.caches.get(&slot).map(|cache| cache.scope) {
            self.clear(memory, custody, scope);
            self.caches.remove(&slot);
        }
    }

    pub(super) fn size(&self, table: Table<'_>, scope: ObjectId) -> CacheSize {
        let size = |cache: &Cache| {
            let slots = cache.chunks.values().filter_map(|index| table.slot(*index));
            let entries = slots.map(|slot| slot.entry_count().get()).fold(0, u64::saturating_add);
            CacheSize { entries, bytes: cache.bytes }
        };
        self.find(scope).map(size).unwrap_or_default()
    }

    /// Hits and misses, since the store started.
    pub(super) fn lookups(&self, table: Table<'_>) -> [u64; 2] {
        let words = self.caches.keys().filter_map(|index| Some(table.slot(*index)?.cache_words()));
        words.map(|words| [words.hits.get(), words.misses.get()]).fold(self.past_lookups, sum)
    }
}

fn sum(a: [u64; 2], b: [u64; 2]) -> [u64; 2] {
    [a[0].saturating_add(b[0]), a[1].saturating_add(b[1])]
}

/// Resets a cache's words, and returns its hits and misses.
fn take_lookups(table: Table<'_>, scope: ObjectId) -> [u64; 2] {
    let Some(words) = table.slot(scope.slot()).map(|slot| slot.cache_words()) else {
        return [0; 2];
    };
    words.root.write(0);
    words.notes.write(0);
    [words.hits.replace(0), words.misses.replace(0)]
}

//! A process's handle on a cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Instant;

use super::super::scope::Scope;
use super::super::session::{Session, unexpected};
use super::super::view::{Memory, Object};
use super::chunk::{BODY_START, Chunk, Key, LINE_BYTES, Record};
use super::index::{Entered, Index, REACH_BYTES};
use super::relief;
use crate::deadline::Deadline;
use crate::protocol::{CacheSize, ChunkOrder, Nonce, Reply, Request};
use crate::sys::process::ProcessId;
use crate::table::{CacheWords, ObjectId, Shared};
use crate::units::{millis, to_usize};
use crate::{Error, Result, sys};

/// A chunk is at most this part of what its process has written, which bounds the unused ends.
const PARTS_OF_WRITTEN: usize = 16;
const LEAST_CHUNK_BYTES: usize = 16 << 10;
const PLACED_ALIGNMENT: usize = 4096;
const LOOK_MS: u64 = 100;

/// A thing that the processes of a cache remember together, until it is cleared.
#[derive(Clone, Copy, Debug)]
pub enum Note {
    /// An entry has found no room.
    WasFull = 1,
    /// The user has been told so.
    WasTold = 2,
    /// A value could not be made into an entry.
    WasSkipped = 4,
}

/// What came of asking for room for an entry.
#[derive(Debug)]
pub enum Admitted {
    /// There is room.
    Draft(EntryDraft),
    /// The key has an entry, or another process is writing one.
    Already,
    /// The cache is full. A shortage that is about to pass is an error.
    NoRoom,
}

/// It keeps the cache open. Threads and forked children may share it.
#[derive(Debug)]
pub struct Cache {
    scope: Scope,
    limit_bytes: Option<u64>,
    /// The id of the chunk that is being filled.
    filling: AtomicU64,
    written_bytes: AtomicUsize,
    opened: Instant,
    next_look_ms: AtomicU64,
}

impl Cache {
    /// An entry of this size or more has a chunk to itself, so a lasting view of it keeps no other.
    const ALONE_FROM_BYTES: usize = 1 << 20;
    /// One of this size or more starts where an object's data would within 4 KiB.
    pub const PLACED_FROM_BYTES: usize = 128 << 10;

    /// The same cache for all who know `key`. It is open at least while `root` runs.
    pub fn open(
        session: &Arc<Session>,
        key: Nonce,
        is_named: bool,
        root: Option<ProcessId>,
        limit_bytes: Option<u64>,
        deadline: Deadline<'_>,
    ) -> Result<Self> {
        let request = Request::OpenCache { key, is_named, root: root.unwrap_or(ProcessId::NOBODY) };
        Ok(Self {
            scope: Scope::ask(session, &request, deadline)?,
            limit_bytes,
            filling: 0.into(),
            written_bytes: 0.into(),
            opened: Instant::now(),
            next_look_ms: 0.into(),
        })
    }

    /// The store that it is in.
    #[inline]
    pub fn session(&self) -> &Arc<Session> {
        self.scope.0.session()
    }

    #[inline]
    fn words(&self) -> Result<CacheWords<'_>> {
        Ok(self.session().slot(self.scope.0.id())?.cache_words())
    }

    #[inline]
    fn index(&self) -> Result<Index<'_>> {
        Ok(Index { session: self.session(), cache: self.scope.0.id(), root: self.words()?.root })
    }

    /// An entry's chunk, and where in that it is. Counts a hit or a miss.
    pub fn get(&self, key: Key) -> Result<Option<(Object, Range<usize>)>> {
        self.session().check_keeper()?;
        let record = self.index()?.find(key).filter(Record::is_whole);
        let found = record.and_then(|record| Some((record.entry()?, record.chunk.0)));
        let Some((entry, mut block)) = found else {
            self.words()?.misses.increment();
            return Ok(None);
        };
        self.words()?.hits.increment();
        block.held.hand_out(&mut self.session().lock())?;
        Ok(Some((Object(Memory::Arena(block)), entry)))
    }

    /// Room for an entry of `len` bytes. `deadline` is only for a keeper that does not answer.
    pub fn admit(&self, key: Key, len: usize, deadline: Deadline<'_>) -> Result<Admitted> {
        let index = self.index()?;
        if index.find(key).is_some() {
            return Ok(Admitted::Already);
        }
        let add_level = |bytes| self.add_chunk(bytes, true, deadline);
        let enter = |record| {
            index.enter(key, record, add_level, |id| _ = relief::give_back(self.session(), id))
        };
        let refusal = |entered| match entered {
            Entered::Already => Admitted::Already,
            _ => Admitted::NoRoom,
        };
        match enter(None)? {
            Entered::Yes => {}
            entered => return Ok(refusal(entered)),
        }
        let Some((chunk, room)) = self.reserve(len, deadline)? else { return Ok(Admitted::NoRoom) };
        let record = Record::begin(chunk, room.start, key, len)?;
        // Before the copy, so that ranks in step do not each make one.
        let entered = enter(Some(&record));
        if matches!(entered, Ok(Entered::Yes)) {
            self.written_bytes.fetch_add(room.len(), Relaxed);
            let entry = room.start + LINE_BYTES..room.end;
            return Ok(Admitted::Draft(EntryDraft { record, entry }));
        }
        record.give_up();
        record.chunk.unreserve(&room);
        // It was made for this entry alone, and the next may not fit.
        if record.chunk.has_no_entries() && record.chunk.spare_bytes() < 2 * room.len() {
            let id = record.chunk.id();
            drop(record);
            relief::give_back(self.session(), id);
        }
        entered.map(refusal)
    }

    fn reserve(&self, len: usize, deadline: Deadline<'_>) -> Result<Option<(Chunk, Range<usize>)>> {
        let is_alone = len >= Self::ALONE_FROM_BYTES;
        let alignment = if len >= Self::PLACED_FROM_BYTES { PLACED_ALIGNMENT } else { LINE_BYTES };
        let filling = ObjectId(if is_alone { 0 } else { self.filling.load(Relaxed) });
        let mut spare_bytes = 0;
        if let Some(chunk) = Chunk::view(self.session(), filling) {
            match chunk.reserve(len, alignment) {
                Some(room) => return Ok(Some((chunk, room))),
                None => spare_bytes = chunk.spare_bytes(),
            }
        }
        let start = BODY_START.next_multiple_of(alignment);
        let record_bytes = (LINE_BYTES + len).next_multiple_of(alignment);
        let wanted_bytes = self.written_bytes.load(Relaxed) / PARTS_OF_WRITTEN;
        // Less a page, so that rounding takes it no further than a cell can point.
        let most_bytes = REACH_BYTES - to_usize(sys::page_bytes());
        let fitting = (wanted_bytes.clamp(LEAST_CHUNK_BYTES, most_bytes) - start) / record_bytes;
        let mut count = if is_alone { 1 } else { fitting.max(1) };
        let chunk = loop {
            match self.add_chunk(start + count * record_bytes, false, deadline)? {
                Some(chunk) => break chunk,
                None if count > 1 => count = 1,
                None => return Ok(None),
            }
        };
        let room = chunk.reserve(len, alignment).ok_or_else(Error::table_damaged)?;
        if !is_alone && chunk.spare_bytes() >= spare_bytes {
            self.filling.store(chunk.id().0, Relaxed);
        }
        Ok(Some((chunk, room)))
    }

    fn add_chunk(
        &self,
        bytes: usize,
        is_index: bool,
        deadline: Deadline<'_>,
    ) -> Result<Option<Chunk>> {
        let order =
            ChunkOrder { cache: self.scope.0.id(), limit_bytes: self.limit_bytes, is_index };
        let bytes = bytes.next_multiple_of(to_usize(sys::page_bytes()));
        Chunk::create(self.session(), bytes, order, deadline)
    }

    /// Whether [`Self::look_at_headroom`] should be called. It is true once for each time.
    #[inline]
    pub fn is_look_due(&self) -> bool {
        let (now_ms, due_ms) = (millis(self.opened.elapsed()), self.next_look_ms.load(Relaxed));
        let postpone =
            || self.next_look_ms.compare_exchange(due_ms, now_ms + LOOK_MS, Relaxed, Relaxed);
        due_ms <= now_ms && postpone().is_ok()
    }

    /// Gives back chunks if this process is short of memory, and the keeper has not.
    pub fn look_at_headroom(&self) -> Result<()> {
        let began = Instant::now();
        relief::keep_margin(self.index()?)?;
        // Searching a large index in vain takes at most a tenth of the time.
        self.next_look_ms.fetch_add(10 * millis(began.elapsed()), Relaxed);
        Ok(())
    }

    /// For a cache whose keeper has died. Its members would keep the memory for as long as they live.
    pub fn wind_down(&self) {
        if let (Err(_), Ok(index)) = (self.session().check_keeper(), self.index()) {
            relief::give_back_all(index);
        }
    }

    /// Hits and misses, of all processes together.
    pub fn lookups(&self) -> Result<(u64, u64)> {
        self.words().map(|words| (words.hits.get(), words.misses.get()))
    }

    /// If the keeper does not answer, this counts the chunks itself.
    pub fn size(&self, deadline: Deadline<'_>) -> Result<CacheSize> {
        match self.session().call(&Request::MeasureCache(self.scope.0.id()), deadline) {
            Ok(Reply::CacheSize(size)) => Ok(size),
            Ok(other) => Err(unexpected(&other)),
            Err(Error::StoreGone(_)) => {
                let (index, mut size) = (self.index()?, CacheSize::default());
                for id in index.chunks().into_iter().chain(index.levels().map(|level| level.id())) {
                    let Ok(slot) = self.session().slot(id) else { continue };
                    size.entries = size.entries.saturating_add(slot.entry_count().get());
                    size.bytes = size.bytes.saturating_add(slot.len());
                }
                Ok(size)
            }
            Err(error) => Err(error),
        }
    }

    /// No entry is found from now on, whatever state the keeper is in.
    pub fn clear(&self, deadline: Deadline<'_>) -> Result<()> {
        match self.session().call_for_done(&Request::ClearCache(self.scope.0.id()), deadline) {
            Err(Error::StoreGone(_)) => {
                relief::give_back_all(self.index()?);
                self.words()?.root.replace(0);
            }
            answer => _ = answer?,
        }
        self.filling.store(0, Relaxed);
        self.written_bytes.store(0, Relaxed);
        Ok(())
    }

    /// Whether any process has added it.
    #[inline]
    pub fn has_note(&self, note: Note) -> bool {
        self.words().is_ok_and(|words| words.notes.get() & note as u64 != 0)
    }

    /// Returns whether no process had added it yet.
    pub fn add_note(&self, note: Note) -> bool {
        self.words().is_ok_and(|words| words.notes.set_bits(note as u64) & note as u64 == 0)
    }
}

/// An entry that nobody can read until it is finished. Dropping it leaves the key to others.
#[derive(Debug)]
pub struct EntryDraft {
    record: Record,
    entry: Range<usize>,
}

impl EntryDraft {
    /// As many bytes as were asked for.
    pub fn data_mut(&mut self) -> &mut [u8] {
        self.record.chunk.0.unpublished_mut(self.entry.clone())
    }

    /// Lets every process find it.
    pub fn finish(self) {
        self.record.finish();
    }
}

impl Drop for EntryDraft {
    fn drop(&mut self) {
        self.record.give_up();
    }
}

//! A cache's blocks, and the records in them.
//!
//! After the object's header comes a line of the chunk's own words. The rest is either a level of
//! the index or a run of records, each a line of words and then an entry's bytes.

use std::ops::Range;
use std::sync::Arc;

use super::super::block::Block;
use super::super::session::{Held, Session, Side, request_chunk};
use crate::deadline::Deadline;
use crate::format::{Contents, Layout};
use crate::protocol::{ChunkOrder, Payer};
use crate::table::{MemberId, ObjectId, Shared, Table, Word};
use crate::units::to_usize;
use crate::{Error, Result, sys};

pub(super) const LINE_BYTES: usize = 64;
pub(super) const BODY_START: usize = 2 * LINE_BYTES;

const END: usize = 0;
const PAYER: usize = 1;
const NEXT: usize = 2;
/// The id of the cache that has entries in it. Zero in a level.
const ENTRIES_OF: usize = 3;

/// The chunk's id once the entry is whole. No id repeats, so older bytes never pass for a record.
const SEAL: usize = 0;
const KEY: Range<usize> = 1..3;
const LEN: usize = 3;
/// The member that is writing the entry and its incarnation, or zero once it has given up.
const WRITER: usize = 4;

/// A hash of what an entry is for, long enough that two never collide.
pub type Key = [u64; 2];

/// A view of a chunk, for the length of a call. A forked child does not inherit it.
#[derive(Debug)]
pub(super) struct Chunk(pub Block);

impl Chunk {
    /// `None` if there is no room for it.
    pub(super) fn create(
        session: &Arc<Session>,
        bytes: usize,
        order: ChunkOrder,
        deadline: Deadline<'_>,
    ) -> Result<Option<Self>> {
        let Some((held, payer)) = request_chunk(session, bytes as u64, order, deadline)? else {
            return Ok(None);
        };
        session.slot(held.id)?.set_len(bytes as u64);
        let mut chunk = Self::of(held).filter(|chunk| chunk.bytes() == bytes);
        let Some(Self(block)) = &mut chunk else { return Err(Error::table_damaged()) };
        let head = block.unpublished_mut(0..if order.is_index { bytes } else { BODY_START });
        head.fill(0);
        Layout::new(Contents::InUse, bytes - LINE_BYTES).write(head);
        let words = block.words(LINE_BYTES..BODY_START);
        words[END].write(BODY_START as u64);
        words[PAYER].write(payer.0.into());
        words[ENTRIES_OF].write(if order.is_index { 0 } else { order.cache.0 });
        let sealed = block.held.seal(&mut session.lock());
        drop(sealed?);
        Ok(chunk)
    }

    /// `None` if the cache no longer has it.
    #[inline]
    pub(super) fn view(session: &Arc<Session>, id: ObjectId) -> Option<Self> {
        let is_cached = || session.slot(id).is_ok_and(|slot| slot.state().is_cached());
        (id.0 != 0 && is_cached()).then_some(())?;
        let mut held = Held::view(session, id, Side::Writable).ok()?;
        held.confine(&mut session.lock());
        is_cached().then(|| Self::of(held))?
    }

    #[inline]
    fn of(held: Held) -> Option<Self> {
        let chunk = Self(Block::new(held, Side::Writable).ok()?);
        (chunk.bytes() as u64 >= sys::page_bytes()).then_some(chunk)
    }

    #[inline]
    pub(super) fn id(&self) -> ObjectId {
        self.0.held.id
    }

    #[inline]
    pub(super) fn bytes(&self) -> usize {
        self.0.as_ptr().len()
    }

    #[inline]
    fn word(&self, which: usize) -> &Word {
        &self.0.words(LINE_BYTES..BODY_START)[which]
    }

    #[inline]
    pub(super) fn has_entries_of(&self, cache: ObjectId) -> bool {
        self.word(ENTRIES_OF).get() == cache.0
    }

    pub(super) fn is_charged_to(&self, payer: Payer) -> bool {
        self.word(PAYER).get() == u64::from(payer.0)
    }

    /// Of a level: the id of the next one.
    #[inline]
    pub(super) fn next(&self) -> &Word {
        self.word(NEXT)
    }

    /// Of a level.
    #[inline]
    pub(super) fn cells(&self) -> &[Word] {
        self.0.words(BODY_START..self.bytes() / 8 * 8)
    }

    pub(super) fn has_no_entries(&self) -> bool {
        self.0.held.session.slot(self.id()).is_ok_and(|slot| slot.entry_count().get() == 0)
    }

    pub(super) fn spare_bytes(&self) -> usize {
        self.bytes().saturating_sub(to_usize(self.word(END).get()))
    }

    /// Sets aside room for a record. Forked processes and threads may share a chunk.
    pub(super) fn reserve(&self, len: usize, alignment: usize) -> Option<Range<usize>> {
        loop {
            let before = self.word(END).get();
            let start = to_usize(before).max(BODY_START).checked_next_multiple_of(alignment)?;
            let end = start.checked_add(LINE_BYTES + len).filter(|end| *end <= self.bytes())?;
            if self.word(END).swap_if(before, end as u64) {
                return Some(start..end);
            }
        }
    }

    /// Undoes [`Self::reserve`], unless another has followed it.
    pub(super) fn unreserve(&self, record: &Range<usize>) {
        self.word(END).swap_if(record.end as u64, record.start as u64);
    }
}

/// A record, or what a stale cell of the index takes for one.
#[derive(Debug)]
pub(super) struct Record {
    pub chunk: Chunk,
    pub start: usize,
}

fn writer_word(table: Table<'_>, member: MemberId) -> Option<u64> {
    Some(table.incarnation(member)? << 16 | u64::from(member.index()))
}

impl Record {
    /// In room that `chunk` has set aside.
    pub(super) fn begin(chunk: Chunk, start: usize, key: Key, len: usize) -> Result<Self> {
        let record = Self { start, chunk };
        let session = &record.chunk.0.held.session;
        let writer = writer_word(session.table(), session.lock().member_id()?).unwrap_or(0);
        let values = [0, key[0], key[1], len as u64, writer];
        record.words().iter().zip(values).for_each(|(word, value)| word.write(value));
        Ok(record)
    }

    /// `None` unless it is for `key`.
    #[inline]
    pub(super) fn at(chunk: Chunk, start: usize, key: Key) -> Option<Self> {
        let fits = start >= BODY_START && start + LINE_BYTES <= chunk.bytes();
        let record = fits.then_some(Self { chunk, start })?;
        record.words()[KEY].iter().map(Shared::get).eq(key).then_some(record)
    }

    #[inline]
    fn words(&self) -> &[Word] {
        self.chunk.0.words(self.start..self.start + LINE_BYTES)
    }

    /// Where the entry is in the chunk.
    #[inline]
    pub(super) fn entry(&self) -> Option<Range<usize>> {
        let start = self.start + LINE_BYTES;
        let end = start.checked_add(to_usize(self.words()[LEN].get()))?;
        (end <= self.chunk.bytes()).then_some(start..end)
    }

    #[inline]
    pub(super) fn is_whole(&self) -> bool {
        self.words()[SEAL].get() == self.chunk.id().0
    }

    /// Whether it will never be whole.
    pub(super) fn is_abandoned(&self) -> bool {
        let (table, word) = (self.chunk.0.held.session.table(), self.words()[WRITER].get());
        let writer = MemberId::new((word & 0xffff) as u16);
        writer.and_then(|writer| writer_word(table, writer)) != Some(word) && !self.is_whole()
    }

    pub(super) fn finish(&self) {
        self.words()[SEAL].replace(self.chunk.id().0);
        let held = &self.chunk.0.held;
        _ = held.session.slot(held.id).map(|slot| slot.entry_count().increment());
    }

    pub(super) fn give_up(&self) {
        self.words()[WRITER].replace(0);
    }
}

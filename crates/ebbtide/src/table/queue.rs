//! A many-to-many queue of objects: a Michael-Scott list through their slots.
//!
//! Each message has a ticket in the queue's scope, so that it outlives its sender and ends with
//! the queue. `head` is the last message taken, which keeps its ticket until the next is taken.
//! One swap commits a push or a pop, and anyone may finish what a dead process left. Ids never
//! repeat, so reading `head` or `tail` again proves that what was read between was current.

use super::{ObjectId, Shared, Slot, Table, Word};

pub(crate) const QUEUE_WORDS: usize = 32;
// A cache line each.
const HEAD: usize = 0;
const TAIL: usize = 8;
const ARRIVALS: usize = 16;
const DEPARTURES: usize = 24;

/// With the object's own id, the link of the last message. No id has this bit.
const LAST: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(crate) struct SharedQueue<'a> {
    table: Table<'a>,
    words: &'a [Word; QUEUE_WORDS],
}

/// The shared words name a slot that does not exist, or a message that is gone.
#[derive(Debug)]
pub(crate) struct Damaged;

impl<'a> SharedQueue<'a> {
    #[inline]
    pub(crate) fn new(table: Table<'a>, words: &'a [Word; QUEUE_WORDS]) -> Self {
        Self { table, words }
    }

    /// `first` is an object with a ticket, which stands for the last message taken.
    pub(crate) fn initialise(self, first: ObjectId) -> Result<(), Damaged> {
        let slot = self.slot(first.0)?;
        slot.link().write(LAST | first.0);
        slot.counter().write(0);
        self.words.iter().for_each(|word| word.write(0));
        self.words[HEAD].write(first.0);
        self.words[TAIL].write(first.0);
        Ok(())
    }

    /// The word that those waiting for a message sleep on.
    pub(crate) fn arrivals(self) -> &'a Word {
        &self.words[ARRIVALS]
    }

    /// The word that those waiting for room sleep on.
    pub(crate) fn departures(self) -> &'a Word {
        &self.words[DEPARTURES]
    }

    #[inline]
    fn slot(self, id: u64) -> Result<Slot<'a>, Damaged> {
        self.table.slot(ObjectId(id).slot()).ok_or(Damaged)
    }

    /// The id, link and position of the message that `end` names.
    #[inline]
    fn read(self, end: usize) -> Result<(u64, u64, u64), Damaged> {
        loop {
            let id = self.words[end].get();
            let slot = self.slot(id)?;
            let (link, position) = (slot.link().get(), slot.counter().get());
            if self.words[end].get() == id {
                return if link == 0 || link == id {
                    Err(Damaged)
                } else {
                    Ok((id, link, position))
                };
            }
        }
    }

    /// The id and position of the last message, moving `tail` up to it.
    #[inline]
    fn last(self) -> Result<(u64, u64), Damaged> {
        let mut passed = None;
        loop {
            let (id, link, position) = self.read(TAIL)?;
            if link == LAST | id {
                return Ok((id, position));
            }
            // Positions only grow, so links that go round in a circle cannot trap us.
            if passed.replace(position) >= Some(position) {
                return Err(Damaged);
            }
            self.words[TAIL].swap_if(id, link);
        }
    }

    pub(crate) fn len(self) -> Result<u64, Damaged> {
        // The tail first: positions only grow, so this never counts more than were ever there.
        let (_, last) = self.last()?;
        Ok(last.saturating_sub(self.read(HEAD)?.2))
    }

    #[inline]
    pub(crate) fn is_empty(self) -> Result<bool, Damaged> {
        Ok(self.read(HEAD)?.1 & LAST != 0)
    }

    /// Appends a message that the caller holds and has ticketed, unless `max_len` are waiting.
    #[inline]
    pub(crate) fn push(self, message: ObjectId, max_len: Option<u64>) -> Result<bool, Damaged> {
        let slot = self.slot(message.0)?;
        slot.link().write(LAST | message.0);
        loop {
            let (last, position) = self.last()?;
            if let Some(max_len) = max_len
                && position.saturating_sub(self.read(HEAD)?.2) >= max_len
            {
                return Ok(false);
            }
            slot.counter().write(position.wrapping_add(1));
            // The link names its own object, so this fails if the slot has been recycled.
            if self.slot(last)?.link().swap_if(LAST | last, message.0) {
                self.words[TAIL].swap_if(last, message.0);
                return Ok(true);
            }
        }
    }

    /// Removes the oldest message. `take` must hold it first: once `head` has moved to it,
    /// another receiver may move on and drop its ticket.
    #[inline]
    pub(crate) fn pop<H>(self, take: impl Fn(ObjectId) -> Option<H>) -> Result<Option<H>, Damaged> {
        loop {
            let (head, next, _) = self.read(HEAD)?;
            if next & LAST != 0 {
                return Ok(None);
            }
            let Some(held) = take(ObjectId(next)) else {
                if self.words[HEAD].get() == head {
                    return Err(Damaged);
                }
                continue;
            };
            // `tail` must never name a message that has lost its ticket.
            if self.words[TAIL].get() == head {
                self.words[TAIL].swap_if(head, next);
            }
            if self.words[HEAD].swap_if(head, next) {
                let passed = self.slot(head)?;
                passed.ticket_word().replace(0);
                self.table.mark_dirty(passed.index);
                return Ok(Some(held));
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLOTS: u32 = 4;

    fn link() -> impl Strategy<Value = u64> {
        let id = || (0..=SLOTS).prop_map(|slot| ObjectId::new(slot, 1).0);
        prop_oneof![4 => id(), 1 => id().prop_map(|id| LAST | id), 1 => any::<u64>()]
    }

    proptest! {
        #[test]
        fn damage_is_an_error_and_never_a_hang(
            ends in [link(), link()],
            records in prop::collection::vec((link(), prop_oneof![0..4u64, any::<u64>()]), 4),
        ) {
            let table_words: Vec<_> = (0..Table::word_count(SLOTS)).map(|_| Word::new(0)).collect();
            let (table, words) = (Table::new(&table_words, SLOTS), Default::default());
            let queue = SharedQueue::new(table, &words);
            words[HEAD].write(ends[0]);
            words[TAIL].write(ends[1]);
            for (slot, (link, position)) in (0..).map_while(|i| table.slot(i)).zip(&records) {
                slot.link().write(*link);
                slot.counter().write(*position);
            }
            let has_last = (0..).zip(&records).any(|(i, r)| r.0 == LAST | ObjectId::new(i, 1).0);
            prop_assert!(queue.len().is_err() || has_last);
            prop_assert!(!matches!(queue.pop(|_| None::<()>), Ok(Some(()))));
        }
    }
}

//! Holds on objects. A process's bits in the table follow its counts of them.
//!
//! A get and a put are inlined by force, here and in their callers: passing a hold through memory
//! from call to call costs a fifth of their time.

use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use super::mappings::Side;
use super::state::{Parts, Session};
use crate::guards::Guard;
use crate::protocol::BLOCK_ALIGNMENT;
use crate::sys::{Mapping, futex};
use crate::table::{Hold, ObjectId};
use crate::{Error, Result};

/// One count of one hold, given up on drop. Never drop one with the session's lock held.
///
/// Each field is a word, since moving a narrower one that was just written stalls the processor.
#[derive(Debug)]
pub(crate) struct Held {
    pub session: Arc<Session>,
    pub id: ObjectId,
    hold: Hold,
    /// The lineage of the process, if this belongs to a call that is under way. A forked child
    /// never finishes such a call, and so does not inherit the hold.
    confined_to: Option<NonZeroU64>,
    /// For a view: a mapping of the block, if the session had one when it was taken, or since `map`.
    pub mapping: Option<Arc<Mapping>>,
}

#[inline(always)]
fn lineage_of(parts: &Parts) -> NonZeroU64 {
    NonZeroU64::MIN.saturating_add(parts.lineage.into())
}

impl Held {
    /// Holds a sealed object.
    #[inline]
    pub(crate) fn take(session: &Arc<Session>, id: ObjectId, hold: Hold) -> Result<Self> {
        Self::take_under(session, &mut session.lock(), id, hold)
    }

    /// Holds a sealed object in memory, to be read through `side`.
    #[inline(always)]
    pub(crate) fn view(session: &Arc<Session>, id: ObjectId, side: Side) -> Result<Self> {
        let mut parts = session.lock();
        let mut held = Self::take_under(session, &mut parts, id, Hold::View)?;
        held.mapping = held.extent().ok().and_then(|extent| parts.mappings.find(side, &extent));
        Ok(held)
    }

    #[inline(always)]
    fn take_under(
        session: &Arc<Session>,
        parts: &mut Parts,
        id: ObjectId,
        hold: Hold,
    ) -> Result<Self> {
        let (slot, member) = (session.slot(id)?, parts.member_id()?);
        if !slot.back_holds(member, futex::back) {
            return Err(Error::table_refused());
        }
        let holding = parts.holdings.entry(id.slot());
        let is_held = match holding.has(hold) {
            true => slot.state().is_sealed(id.generation()),
            false => slot.take(member, hold, id.generation()),
        };
        if !is_held {
            return Err(Error::object_gone());
        }
        Ok(Self::count(session, parts, id, hold))
    }

    /// Adds to the count of a hold whose bit is set.
    #[inline(always)]
    fn count(session: &Arc<Session>, parts: &mut Parts, id: ObjectId, hold: Hold) -> Self {
        parts.holdings.entry(id.slot()).add(hold);
        Self { session: session.clone(), id, hold, confined_to: None, mapping: None }
    }

    /// Takes over a count that [`Self::keep`] has left.
    pub(crate) fn kept(session: &Arc<Session>, id: ObjectId, hold: Hold) -> Self {
        Self { session: session.clone(), id, hold, confined_to: None, mapping: None }
    }

    /// Adds a count that outlasts `self`.
    pub(crate) fn keep(&self, parts: &mut Parts) {
        parts.holdings.entry(self.id.slot()).add(self.hold);
    }

    /// Makes a block that the keeper has granted into a draft. `None` if it has been taken back.
    pub(crate) fn claim(
        session: &Arc<Session>,
        granted: ObjectId,
        block_bytes: u64,
    ) -> Result<Option<Self>> {
        let mut parts = session.lock();
        let (slot, member) = match session.slot(granted) {
            Err(Error::ObjectGone(_)) => return Ok(None),
            slot => (slot?, parts.member_id()?),
        };
        if !slot.back_holds(member, futex::back) {
            return Err(Error::table_refused());
        }
        let id = ObjectId::new(granted.slot(), granted.generation() + 1);
        let is_claimed = slot.claim(member, granted.generation());
        Ok(is_claimed.then(|| Self::claimed(session, &mut parts, id, block_bytes)))
    }

    /// Counts the view hold that a successful claim has set.
    #[inline(always)]
    pub(super) fn claimed(
        session: &Arc<Session>,
        parts: &mut Parts,
        id: ObjectId,
        block_bytes: u64,
    ) -> Self {
        parts.holdings.entry(id.slot()).recyclable_bytes = block_bytes;
        let mut held = Self::count(session, parts, id, Hold::View);
        held.confine(parts);
        if let Ok(start) = session.slot(id).map(|slot| slot.offset()) {
            let end = start.saturating_add(block_bytes).min(session.welcome.arena_bytes);
            held.mapping = parts.mappings.find(Side::Writable, &(start.min(end)..end));
        }
        held
    }

    /// Claims a block from the pool, has `fill` write its first `len` bytes, and seals it, in one
    /// turn of the lock. No `fork` can come between, so the draft needs no count of its own.
    #[inline(always)]
    pub(crate) fn recycle_and_seal(
        session: &Arc<Session>,
        block_bytes: u64,
        len: u64,
        fill: impl FnOnce(*mut [u8]),
    ) -> Option<Self> {
        session.check_keeper().ok()?;
        let mut parts = session.lock();
        let member = parts.member.as_ref()?.id;
        let (id, block_bytes) = parts.pool.claim(session.table(), member, block_bytes)?;
        let slot = session.table().backed_slot(id.slot())?;
        let start = slot.offset();
        let extent = start..start.saturating_add(len);
        let Some(mapping) = (parts.mappings.main(Side::Writable))
            .filter(|mapping| start.is_multiple_of(BLOCK_ALIGNMENT) && mapping.covers(&extent))
        else {
            slot.release(member, Hold::View);
            parts.pool.add(id, block_bytes, false);
            return None;
        };
        slot.set_len(len);
        fill(mapping.slice(&extent));
        slot.seal(member);
        slot.release(member, Hold::View);
        parts.holdings.entry(id.slot()).recyclable_bytes = block_bytes;
        Some(Self::count(session, &mut parts, id, Hold::Ref))
    }

    /// Keeps this hold from forked children, for a call that may take long.
    #[inline]
    pub(crate) fn confine(&mut self, parts: &mut Parts) {
        if self.confined_to.is_none() {
            self.confined_to = Some(lineage_of(parts));
            parts.holdings.confine(self.id.slot(), self.hold);
        }
    }

    /// Undoes [`Self::confine`], before the program gets the hold. Fails in a forked child.
    #[inline]
    pub(crate) fn hand_out(&mut self, parts: &mut Parts) -> Result<()> {
        match self.confined_to {
            Some(lineage) if lineage != lineage_of(parts) => return Err(Error::object_gone()),
            Some(_) => parts.holdings.unconfine(self.id.slot(), self.hold),
            None => {}
        }
        self.confined_to = None;
        Ok(())
    }

    /// Seals the draft that this holds, and returns a ref hold beside it.
    #[inline]
    pub(crate) fn seal(&self, parts: &mut Parts) -> Result<Self> {
        self.session.slot(self.id)?.seal(parts.member_id()?);
        Ok(Self::count(&self.session, parts, self.id, Hold::Ref))
    }

    /// As `seal` and then a drop, in one turn of the lock.
    #[inline(always)]
    pub(crate) fn turn_into_ref(&mut self) -> Result<()> {
        let mut parts = self.session.lock();
        if self.confined_to.is_some_and(|lineage| lineage != lineage_of(&parts)) {
            return Err(Error::object_gone());
        }
        self.session.slot(self.id)?.seal(parts.member_id()?);
        parts.holdings.entry(self.id.slot()).add(Hold::Ref);
        self.release(&mut parts);
        parts.mappings.give_back(&mut self.mapping);
        drop(parts);
        (self.hold, self.confined_to, self.mapping) = (Hold::Ref, None, None);
        Ok(())
    }

    /// Read after the hold is confirmed, and checked, since any member can write the table.
    #[inline(always)]
    pub(crate) fn extent(&self) -> Result<Range<u64>> {
        let slot = self.session.slot(self.id)?;
        let extent = slot.offset()..slot.offset().saturating_add(slot.len());
        let is_sound = extent.start.is_multiple_of(BLOCK_ALIGNMENT)
            && extent.end <= self.session.welcome.arena_bytes;
        is_sound.then_some(extent).ok_or_else(Error::table_damaged)
    }

    /// Makes `mapping` cover `extent`. `side` is the one that the hold was taken for.
    #[inline(always)]
    pub(crate) fn map(&mut self, side: Side, extent: &Range<u64>) -> Result<()> {
        if !self.mapping.as_ref().is_some_and(|mapping| mapping.covers(extent)) {
            self.mapping = Some(self.session.map(side, extent)?);
        }
        Ok(())
    }

    /// Only under a view does `false` stay so.
    #[inline(always)]
    pub(crate) fn is_spilled(&self) -> bool {
        Guard::SpillFlag.is_on()
            && self.session.welcome.spills
            && self.session.slot(self.id).is_ok_and(|slot| slot.state().is_spilled())
    }

    /// Whether no other process holds the object, not even a child that this one stands in for.
    pub(crate) fn is_alone(&self) -> bool {
        let mut parts = self.session.lock();
        let (slot, member) = (self.session.slot(self.id), parts.member_id().ok());
        !parts.holdings.entry(self.id.slot()).covers_a_child
            && slot.is_ok_and(|slot| slot.holders().all(|holder| Some(holder) == member))
    }

    #[inline(always)]
    fn release(&self, parts: &mut Parts) {
        match self.confined_to {
            Some(lineage) if lineage != lineage_of(parts) => return,
            Some(_) => parts.holdings.unconfine(self.id.slot(), self.hold),
            None => {}
        }
        let (Some(member), Some(slot)) = (&parts.member, self.session.table().slot(self.id.slot()))
        else {
            return;
        };
        let holding = parts.holdings.entry(self.id.slot());
        holding.remove(self.hold);
        if !holding.has(self.hold) || Guard::CountHolds.is_off() {
            slot.release(member.id, self.hold);
        }
        if holding.is_empty() && holding.recyclable_bytes > 0 {
            let was_sealed = slot.state().is_sealed(self.id.generation());
            parts.pool.add(self.id, std::mem::take(&mut holding.recyclable_bytes), was_sealed);
        }
    }
}

impl Clone for Held {
    fn clone(&self) -> Self {
        let mut held = Self::count(&self.session, &mut self.session.lock(), self.id, self.hold);
        held.mapping.clone_from(&self.mapping);
        held
    }
}

impl Drop for Held {
    #[inline]
    fn drop(&mut self) {
        let mut parts = self.session.lock();
        self.release(&mut parts);
        parts.mappings.give_back(&mut self.mapping);
    }
}

//! Tickets: holds that belong to a scope rather than to a process, for objects in transit.
//!
//! A slot has room for one; the keeper records any more. From the low bits up, the word is a
//! serial number (18), a bit for [`Stay::InMemory`], a set bit, the low bits of the scope's
//! generation (20) and its slot (24).

use super::{ObjectId, Shared, Slot};
use crate::guards::widen_race;

const SERIAL_BITS: u32 = 18;
const IN_MEMORY: u64 = 1 << SERIAL_BITS;
const IS_SET: u64 = IN_MEMORY << 1;
const SCOPE_SHIFT: u32 = SERIAL_BITS + 2;
const SCOPE_GENERATION_BITS: u32 = 20;

/// Where a ticket's object may be while it is in transit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stay {
    /// It may be spilled.
    Anywhere,
    /// The ticket counts as a view, so the object can be received even if the keeper dies. The
    /// sender has a view until it is issued.
    InMemory,
}

/// Cutting the generation short can only make an ended scope look open, which delays freeing.
fn scope_bits(scope: ObjectId) -> u64 {
    let generation = scope.generation() % (1 << SCOPE_GENERATION_BITS);
    u64::from(scope.slot()) << SCOPE_GENERATION_BITS | generation
}

impl Slot<'_> {
    #[inline]
    pub(crate) fn has_ticket(self) -> bool {
        widen_race();
        self.ticket_word().get() != 0
    }

    pub(crate) fn has_ticket_in(self, scope: ObjectId) -> bool {
        let ticket = self.ticket_word().get();
        ticket != 0 && ticket >> SCOPE_SHIFT == scope_bits(scope)
    }

    pub(super) fn has_viewing_ticket(self) -> bool {
        self.ticket_word().get() & IN_MEMORY != 0
    }

    #[cfg(any(test, fuzzing))]
    pub(crate) fn issue_ticket(self, scope: ObjectId) -> Option<u64> {
        self.issue_ticket_to(Stay::Anywhere, scope)
    }

    /// The caller holds the object and the scope. `None` if the slot has a ticket already.
    #[inline]
    pub(crate) fn issue_ticket_to(self, stay: Stay, scope: ObjectId) -> Option<u64> {
        // A queue's message has a ticket, and its counter is its position, which must not change.
        if self.has_ticket() {
            return None;
        }
        let serial = self.counter().increment() % (1 << SERIAL_BITS);
        let flags = IS_SET | if stay == Stay::InMemory { IN_MEMORY } else { 0 };
        let ticket = scope_bits(scope) << SCOPE_SHIFT | flags | serial;
        self.ticket_word().swap_if(0, ticket).then(|| {
            self.confirm_held();
            ticket
        })
    }

    /// The caller holds the object. Succeeds once for each ticket.
    #[inline]
    pub(crate) fn redeem_ticket(self, ticket: u64) -> bool {
        ticket != 0 && self.ticket_word().swap_if(ticket, 0)
    }

    /// For the keeper: drops the ticket unless `scope_in` finds its scope still in its slot.
    pub(crate) fn void_ticket_unless_open(self, scope_in: impl FnOnce(u32) -> Option<ObjectId>) {
        let ticket = self.ticket_word().get();
        let bits = ticket >> SCOPE_SHIFT;
        if ticket != 0
            && scope_in((bits >> SCOPE_GENERATION_BITS) as u32).map(scope_bits) != Some(bits)
        {
            self.ticket_word().swap_if(ticket, 0);
        }
    }
}

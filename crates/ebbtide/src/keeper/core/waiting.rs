//! Requests that cannot be answered at once, and replies that have yet to be sent.

use super::admission::{LONGEST_WAIT_MS, Need, RoomWait};
use super::host::Millis;
use super::returning::Trim;
use crate::protocol::{Refusal, Reply};
use crate::table::ObjectId;

/// Names a connection.
pub(crate) type ClientId = u64;

const WAITING_TICK_MS: Millis = 1;

#[derive(Debug)]
pub(super) enum Awaited {
    Room(RoomWait),
    Name(String),
    Trim(Trim),
    /// The return of pinned blocks, which a trim then follows.
    Recalls,
    Restore(ObjectId),
    Peek(u64),
}

impl From<Need> for Awaited {
    fn from(need: Need) -> Self {
        Self::Room(need.into())
    }
}

#[derive(Debug)]
pub(super) struct Waiter {
    pub client: ClientId,
    pub awaited: Awaited,
    pub deadline: Millis,
}

impl Waiter {
    pub(super) fn new(client: ClientId, awaited: Awaited, now: Millis, wait_ms: u16) -> Self {
        Self { client, awaited, deadline: now + Millis::from(wait_ms).min(LONGEST_WAIT_MS) }
    }
}

#[derive(Debug, Default)]
pub(super) struct Clients {
    pub waiters: Vec<Waiter>,
    pub replies: Vec<(ClientId, Reply)>,
    /// Calls that have failed for want of room or of the right, since the start.
    pub refusals: u64,
}

impl Clients {
    pub(super) fn reply(&mut self, client: ClientId, reply: Reply) {
        let is_refusal = matches!(reply, Reply::Holders(_) | Reply::Refused(Refusal::Full(_)));
        self.refusals += u64::from(is_refusal);
        self.replies.push((client, reply));
    }

    pub(super) fn reply_to_all(&mut self, is_answered: impl Fn(&Awaited) -> bool, reply: &Reply) {
        let answered = self.waiters.extract_if(.., |waiter| is_answered(&waiter.awaited));
        self.replies.extend(answered.map(|waiter| (waiter.client, reply.clone())));
    }

    pub(super) fn count_waiting_for_room(&self) -> usize {
        self.waiters.iter().filter(|waiter| matches!(waiter.awaited, Awaited::Room(_))).count()
    }

    /// When a waiter next has to be looked at.
    pub(super) fn next_look(&self, ticked_at: Millis) -> Millis {
        let looks = self.waiters.iter().map(|waiter| match waiter.awaited {
            // Releases make no system call, so nothing but looking will show them.
            Awaited::Room(_) | Awaited::Recalls => ticked_at + WAITING_TICK_MS,
            Awaited::Name(_) | Awaited::Restore(_) => waiter.deadline,
            Awaited::Trim(_) | Awaited::Peek(_) => Millis::MAX,
        });
        looks.fold(Millis::MAX, Millis::min)
    }
}

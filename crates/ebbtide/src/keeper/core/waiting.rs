//! Requests that cannot be answered at once.

use super::admission::cost_bytes;
use super::budget::Share;
use super::{ClientId, Host, Keeper, Millis};
use crate::protocol::{Allocation, Limit, Nonce, Refusal, Reply, Shortage};
use crate::sys::process::ProcessId;
use crate::table::{MemberId, ObjectId};

const WAITING_TICK_MS: Millis = 1;
/// Members ask again, with their headroom read afresh, if they want to wait longer.
const LONGEST_WAIT_MS: Millis = 1_000;
const TRIM_REPEATS: u8 = 2;

/// What room is wanted for.
#[derive(Debug)]
pub(super) enum Need {
    Blocks(MemberId, Allocation),
    Scope(MemberId),
    JobScope(Nonce, ProcessId),
}

#[derive(Debug)]
pub(super) enum Awaited {
    Room {
        need: Need,
        has_appealed: bool,
    },
    Name(String),
    /// The end of this many punches since the start, and then of `repeats` more if they help.
    Trim {
        punches: u64,
        repeats: u8,
    },
    /// The return of pinned blocks, which a trim then follows.
    Recalls,
    Restore(ObjectId),
    Peek(u64),
}

#[derive(Debug)]
pub(super) struct Waiter {
    pub client: ClientId,
    pub awaited: Awaited,
    deadline: Millis,
}

impl Waiter {
    pub(super) fn next_look(&self, ticked_at: Millis) -> Millis {
        match self.awaited {
            // Releases make no system call, so nothing but looking will show them.
            Awaited::Room { .. } | Awaited::Recalls => ticked_at + WAITING_TICK_MS,
            Awaited::Name(_) | Awaited::Restore(_) => self.deadline,
            Awaited::Trim { .. } | Awaited::Peek(_) => Millis::MAX,
        }
    }
}

impl<H: Host> Keeper<'_, H> {
    pub(super) fn wait(
        &mut self,
        client: ClientId,
        awaited: Awaited,
        wait_ms: u16,
    ) -> Option<Reply> {
        let deadline = self.now + Millis::from(wait_ms).min(LONGEST_WAIT_MS);
        let mut waiter = Waiter { client, awaited, deadline };
        let reply = self.try_to_serve(&mut waiter);
        self.waiters.extend(reply.is_none().then_some(waiter));
        reply
    }

    pub(super) fn serve_waiters(&mut self) {
        for mut waiter in std::mem::take(&mut self.waiters) {
            match self.try_to_serve(&mut waiter) {
                Some(reply) => self.replies.push((waiter.client, reply)),
                None => self.waiters.push(waiter),
            }
        }
        self.flush_punches();
        self.report_use();
    }

    fn try_to_serve(&mut self, waiter: &mut Waiter) -> Option<Reply> {
        let is_due = waiter.deadline <= self.now;
        match &mut waiter.awaited {
            Awaited::Room { need, has_appealed } => {
                self.try_for_room(need, has_appealed, waiter.deadline)
            }
            Awaited::Name(name) => {
                let object = self.names.lookup(name);
                (object.is_some() || is_due).then_some(Reply::Object(object))
            }
            Awaited::Trim { punches, repeats } => {
                let has_ended = |keeper: &Self, punches| {
                    keeper.punches_started - keeper.punches_running >= punches
                };
                if has_ended(self, *punches) && *repeats > 0 && self.excess_bytes() > 0 {
                    self.punch_again();
                    self.flush_punches();
                    (*punches, *repeats) = (self.punches_started, *repeats - 1);
                }
                has_ended(self, *punches).then_some(Reply::Done(true))
            }
            Awaited::Recalls if self.is_recalling() && !is_due => None,
            Awaited::Recalls => {
                waiter.awaited = self.start_trim();
                self.try_to_serve(waiter)
            }
            Awaited::Restore(object) => {
                self.restore(*object, None).or(is_due.then_some(Reply::Done(false)))
            }
            Awaited::Peek(_) => None,
        }
    }

    pub(super) fn start_trim(&mut self) -> Awaited {
        self.trim();
        self.flush_punches();
        Awaited::Trim { punches: self.punches_started, repeats: TRIM_REPEATS }
    }

    fn share(&self) -> Option<&Share> {
        self.tenancy.as_ref().map(|tenancy| &tenancy.share)
    }

    fn try_for_room(
        &mut self,
        need: &Need,
        has_appealed: &mut bool,
        deadline: Millis,
    ) -> Option<Reply> {
        // Asked first, so that what a lender gives up during the attempt is not missed.
        let was_answered = *has_appealed && !self.share().is_some_and(Share::awaits_answer);
        let (block_bytes, bytes) = match need {
            Need::Blocks(_, request) => {
                (request.block_bytes, cost_bytes(request, self.space.page_bytes()))
            }
            _ => (0, self.scope_cost_bytes()),
        };
        let served = match need {
            Need::Blocks(member, request) => self.allocate(*member, request).map(Reply::Granted),
            Need::Scope(member) => self.open_scope(*member).map(Some).map(Reply::Object),
            Need::JobScope(job, root) => self.job_scope(*job, *root).map(|scope| match scope {
                Some(_) => Reply::Object(scope),
                None => Reply::Refused(Refusal::ObjectGone),
            }),
        };
        let shortage = match served {
            Ok(reply) => {
                self.share().inspect(|share| share.served(bytes));
                self.spill_ahead(block_bytes);
                return Some(reply);
            }
            Err(shortage) if shortage.hopeless => return Some(Reply::Short(shortage)),
            Err(shortage) => shortage,
        };
        let mut awaits_lenders = false;
        if let (Some(share), Limit::Pool { .. }) = (self.share(), shortage.limit) {
            share.want(self.now, bytes, !std::mem::replace(has_appealed, true));
            awaits_lenders = !was_answered;
        }
        if shortage.limit.is_on_memory() && !awaits_lenders {
            self.spill_for(block_bytes, bytes, shortage.room_bytes);
        }
        // Room that is already on its way is worth waiting for, even with no timeout.
        let is_punching = self.punches_running > 0 || !self.to_punch.is_empty();
        let is_coming = is_punching || awaits_lenders || self.is_spilling() || self.is_recalling();
        let gives_up = deadline + if is_coming { LONGEST_WAIT_MS } else { 0 } <= self.now;
        let shortage = Shortage { disk: self.disk_fault(), ..shortage };
        gives_up.then_some(match need {
            Need::Blocks(..) => Reply::Short(shortage),
            _ => Reply::Refused(Refusal::Full(shortage)),
        })
    }
}

//! Requests that may have to wait, and what their members do with the replies.

use super::model::Stage;
use super::steps::{NOBODY, Run};
use crate::keeper::core::sim::{Block, Call};
use crate::keeper::core::{ClientId, Millis};
use crate::protocol::{Allocation, Grant, Refusal, Reply, Request};
use crate::table::{Hold, MemberId, ObjectId};

/// The longest wait, the same again for room that is on its way, and the slowest disk.
const REPLY_MS: Millis = 1_000 + 1_000 + 5_000;

/// What blocks are wanted for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Purpose {
    /// Later steps claim and back them.
    Later,
    Put,
    Hoard,
    Restore(ObjectId),
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Question {
    Room { bytes: u64, count: u16, purpose: Purpose },
    Restore { object: ObjectId, has_block: bool },
    Peek(ObjectId),
    Trim,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Open {
    pub client: ClientId,
    pub member: MemberId,
    question: Question,
    asked_at: Millis,
}

/// A grant that its member has yet to claim, or to back.
pub(super) struct Pending {
    pub member: MemberId,
    bytes: u64,
    grant: Grant,
    claimed: Vec<Block>,
}

impl Run<'_> {
    pub(super) fn start(&mut self, member: MemberId, request: Request, question: Question) {
        let client = self.sim.send(request);
        self.open.push(Open { client, member, question, asked_at: self.sim.now });
    }

    pub(super) fn ask(
        &mut self,
        member: MemberId,
        bytes: u64,
        count: u16,
        wait_ms: u16,
        purpose: Purpose,
    ) {
        let mut request = Allocation { wait_ms, ..self.sim.allocation(member, bytes, count) };
        // Pages that are stuck can take the arena beyond what a real cgroup would let it reach.
        let backed_bytes = &mut request.room.arena_backed_bytes;
        *backed_bytes = self.sim.kernel().capacity_bytes.min(*backed_bytes);
        self.start(member, Request::Allocate(request), Question::Room { bytes, count, purpose });
    }

    /// The member lets go of its draft at once, as when it is interrupted.
    pub(super) fn restore(&mut self, member: MemberId, object: ObjectId, into: Option<ObjectId>) {
        let question = Question::Restore { object, has_block: into.is_some() };
        self.start(member, Request::Restore { object, into }, question);
        into.inspect(|draft| self.release(*draft, member, Hold::View));
    }

    pub(super) fn is_waiting(&self) -> bool {
        !self.open.is_empty()
    }

    pub(super) fn check_replies_come(&self) {
        let overdue = self.open.iter().find(|open| open.asked_at + REPLY_MS < self.sim.now);
        assert!(overdue.is_none(), "{overdue:?} gets no reply");
    }

    pub(super) fn hang_up(&mut self, position: usize) {
        self.sim.keeper.disconnected(self.open.remove(position).client);
    }

    /// Returns whether there was a reply to act on.
    pub(super) fn take_reply(&mut self) -> bool {
        if self.sim.keeper.clients.replies.is_empty() {
            return false;
        }
        let (client, reply) = self.sim.keeper.clients.replies.remove(0);
        let position = self.open.iter().position(|open| open.client == client);
        let Open { member, question, .. } = self.open.remove(position.expect("a second reply"));
        if member == NOBODY {
            return true;
        }
        // A reader that has let go may hear anything, as may one whose object has ended.
        let is_viewing = |id| self.model.objects[&id].holds.contains(&(member, Hold::View));
        match (question, reply) {
            (Question::Room { bytes, count, purpose }, Reply::Granted(grant)) => {
                assert!((1..=count.into()).contains(&grant.blocks.len()));
                self.granted(Pending { member, bytes, grant, claimed: Vec::new() }, purpose);
            }
            (Question::Room { .. }, Reply::Short(shortage)) => {
                let limit = format!("{:?}", shortage.limit);
                self.tally.add(&format!("short of {}", limit.split(' ').next().unwrap()), 1);
                self.last_shortage = Some(shortage);
            }
            (Question::Restore { object, .. } | Question::Peek(object), _)
                if !is_viewing(object) || self.unviewed.contains(&client) => {}
            (Question::Restore { object, has_block: false }, Reply::Spilled { bytes, .. }) => {
                match self.recycle_fitting(member, bytes) {
                    Some(draft) => self.restore(member, object, Some(draft)),
                    None => self.ask(member, bytes, 1, 0, Purpose::Restore(object)),
                }
            }
            (Question::Restore { object, has_block }, Reply::Done(true)) => {
                assert!(!self.sim.slot(object).state().is_spilled());
                self.tally.add("restores", has_block.into());
            }
            (Question::Peek(object), Reply::Bytes(bytes)) => {
                let is_spilled = self.sim.slot(object).state().is_spilled();
                assert!(bytes == object.0.to_le_bytes() || !is_spilled, "another's bytes");
                self.tally.add("peeks", 1);
            }
            (Question::Restore { .. } | Question::Peek(_), Reply::Done(false)) => {}
            (
                Question::Restore { .. } | Question::Peek(_),
                Reply::Refused(Refusal::Unreadable(_)),
            ) => {
                let faults = &self.sim.keeper.memory.host.faults;
                assert!(faults.failures(Call::Read) + faults.failures(Call::Integrity) > 0);
            }
            (Question::Trim, Reply::Done(true)) => {}
            other => panic!("{other:?}"),
        }
        true
    }

    /// Notes that the member's view has not lasted through what it is asking about the object.
    pub(super) fn note_unviewed(&mut self, member: MemberId, id: ObjectId) {
        let is_affected = |open: &&Open| match open.question {
            Question::Restore { object, .. } | Question::Peek(object) => {
                (open.member, object) == (member, id)
            }
            _ => false,
        };
        self.unviewed.extend(self.open.iter().filter(is_affected).map(|open| open.client));
    }

    pub(super) fn note_grant(&mut self, member: MemberId, grant: &Grant, bytes: u64) {
        let payer = self.sim.payer(member);
        let all = grant.offset..grant.offset + bytes * grant.blocks.len() as u64;
        self.payers.extend(grant.cold.iter().map(|pages| (pages.clone(), payer)));
        assert!(self.payers.overlapping(&all).all(|(_, paying)| *paying == payer));
        grant.blocks.iter().for_each(|id| self.model.note_id(*id));
    }

    fn granted(&mut self, pending: Pending, purpose: Purpose) {
        let Pending { member, bytes, ref grant, .. } = pending;
        self.note_grant(member, grant, bytes);
        if purpose == Purpose::Later {
            return self.pending.push(pending);
        }
        let Some(draft) = self.claim(pending).and_then(|claimed| self.back(claimed)) else {
            return;
        };
        match purpose {
            Purpose::Hoard => {
                self.seal(draft, bytes);
                self.release(draft, member, Hold::View);
            }
            Purpose::Restore(object) => self.restore(member, object, Some(draft)),
            Purpose::Put | Purpose::Later => {}
        }
    }

    pub(super) fn accept(&mut self, position: usize) {
        let pending = self.pending.remove(position);
        if pending.claimed.is_empty() {
            let claimed = self.claim(pending);
            self.pending.extend(claimed);
        } else {
            self.back(pending);
        }
    }

    /// Returns whether there was anything to accept.
    pub(super) fn accept_all(&mut self) -> bool {
        let was_pending = !self.pending.is_empty();
        while !self.pending.is_empty() {
            self.accept(0);
        }
        was_pending
    }

    /// `None` if the keeper has taken part of the grant back.
    fn claim(&mut self, pending: Pending) -> Option<Pending> {
        let Pending { member, bytes, ref grant, .. } = pending;
        let claimed = self.sim.claim_all(member, grant, bytes);
        claimed.iter().for_each(|block| self.model.add(member, block, Stage::Claimed));
        if claimed.len() < grant.blocks.len() {
            claimed.iter().for_each(|block| self.release(block.id, member, Hold::View));
            return None;
        }
        Some(Pending { claimed, ..pending })
    }

    /// Returns the first block's draft, and leaves the others to be recycled.
    fn back(&mut self, Pending { member, grant, claimed, .. }: Pending) -> Option<ObjectId> {
        for (position, _) in grant.cold.iter().enumerate() {
            if self.sim.kernel().faults.fails(Call::Back) {
                grant.cold[..position].iter().for_each(|done| self.sim.kernel().back(done.clone()));
                claimed.iter().for_each(|block| self.release(block.id, member, Hold::View));
                return None;
            }
        }
        self.sim.back(&grant);
        for block in &claimed {
            assert!(self.sim.is_backed(&block.range), "{block:?} would be written while cold");
            self.model.object(block.id).stage = Stage::Draft;
        }
        claimed[1..].iter().for_each(|block| self.release(block.id, member, Hold::View));
        Some(claimed[0].id)
    }
}

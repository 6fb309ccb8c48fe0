//! Waiting for room: appealing to other tenants, spilling, and when to give up.

use super::super::budget::Share;
use super::super::host::{Host, Millis};
use super::super::memory::Memory;
use super::granting::{Admission, Grantor};
use crate::protocol::{
    Allocation, BLOCK_ALIGNMENT, Limit, MAX_BLOCKS_PER_GRANT, Nonce, Payer, Refusal, Reply,
    Shortage,
};
use crate::sys::process::ProcessId;
use crate::table::MemberId;

/// Members ask again, with their headroom read afresh, if they want to wait longer.
pub(in super::super) const LONGEST_WAIT_MS: Millis = 1_000;
/// How long past its wait a request stays for room that is on its way. A member takes a keeper that
/// is silent for much longer to be stopped.
const OVERTIME_MS: Millis = 600;
const SCOPE_TRIES: usize = 16;

/// What room is wanted for.
#[derive(Debug)]
pub(in super::super) enum Need {
    Blocks(MemberId, Allocation),
    Scope(MemberId),
    JobScope(Nonce, ProcessId),
    Cache { key: Nonce, root: ProcessId, is_named: bool },
}

impl Need {
    fn allocation(&mut self) -> Option<(MemberId, &mut Allocation)> {
        if let Self::Blocks(member, request) = self { Some((*member, request)) } else { None }
    }
}

#[derive(Debug)]
pub(in super::super) struct RoomWait {
    need: Need,
    has_appealed: bool,
    has_shed: bool,
}

impl From<Need> for RoomWait {
    fn from(need: Need) -> Self {
        Self { need, has_appealed: false, has_shed: false }
    }
}

impl Admission {
    /// Checks a member's request, and fits it to what the kernel can do.
    pub fn accept(
        &mut self,
        memory: &Memory<'_, impl Host>,
        mut request: Allocation,
    ) -> Result<(MemberId, Allocation), Refusal> {
        let is_sound = request.block_bytes > 0
            && request.block_bytes.is_multiple_of(BLOCK_ALIGNMENT)
            && (1..=MAX_BLOCKS_PER_GRANT).contains(&request.count);
        let Some(member) = MemberId::new(request.member).filter(|_| is_sound) else {
            return Err(Refusal::Protocol(format!("not a valid allocation: {request:?}")));
        };
        if !memory.abilities.counts_pages {
            request.room.arena_backed_bytes = self.backings.seen_bytes(memory);
        }
        // Another cgroup's warm memory could never become cold for this one.
        if !memory.abilities.punches_holes {
            request.payer = Payer::default();
        }
        Ok((member, request))
    }
}

impl<H: Host> Grantor<'_, '_, H> {
    /// `None` if it is to go on waiting.
    pub fn serve(mut self, wait: &mut RoomWait, deadline: Millis) -> Option<Reply> {
        // Asked first, so that what a borrower gives up during the attempt is not missed.
        let was_answered =
            wait.has_appealed && !self.tenancy.share.as_ref().is_some_and(Share::awaits_answer);
        let (block_bytes, cost_bytes) = match &wait.need {
            Need::Blocks(_, request) => (request.block_bytes, self.block_cost_bytes(request)),
            _ => (0, self.scope_cost_bytes()),
        };
        let mut outcome = self.meet(&wait.need);
        while let Err(shortage) = outcome
            && !shortage.hopeless
            && self.shed_for(wait.need.allocation(), cost_bytes, &shortage, wait.has_shed)
        {
            wait.has_shed = true;
            outcome = self.meet(&wait.need);
        }
        let Self { memory, objects, tenancy, .. } = self;
        let (spills, pins, caches) = (&mut objects.spills, &objects.pins, &objects.caches);
        let shortage = match outcome {
            Ok(reply) => {
                tenancy.share.as_ref().inspect(|share| share.served(cost_bytes));
                spills.spill_ahead(memory, pins, block_bytes);
                return Some(reply);
            }
            Err(shortage) if shortage.hopeless => return Some(Reply::Short(shortage)),
            Err(shortage) => shortage,
        };
        let mut awaits_borrowers = false;
        if let (Some(share), Limit::Pool { .. }) = (&tenancy.share, shortage.limit) {
            share.want(memory.now, cost_bytes, !std::mem::replace(&mut wait.has_appealed, true));
            awaits_borrowers = !was_answered;
        }
        // Nothing goes to disk for a cache's sake.
        let awaits_caches = caches.is_making_room(memory.now)
            || memory.is_punching() && (wait.has_shed || !caches.is_empty());
        if shortage.limit.is_on_memory() && !awaits_borrowers && !awaits_caches {
            spills.spill_for(memory, pins, block_bytes, cost_bytes, shortage.room_bytes);
        }
        // Room that is already on its way is worth waiting for, even with no timeout.
        let is_coming = memory.is_punching()
            || awaits_borrowers
            || awaits_caches
            || spills.is_making_room()
            || pins.is_recalling(memory.now);
        let gives_up = deadline + if is_coming { OVERTIME_MS } else { 0 } <= memory.now;
        let shortage = Shortage { disk: spills.disk_fault(), ..shortage };
        gives_up.then_some(match wait.need {
            Need::Blocks(..) => Reply::Short(shortage),
            _ => Reply::Refused(Refusal::Full(shortage)),
        })
    }

    fn meet(&mut self, need: &Need) -> Result<Reply, Shortage> {
        match need {
            Need::Blocks(member, request) => self.allocate(*member, request).map(Reply::Granted),
            Need::Scope(member) => self.open_scope(*member).map(Some).map(Reply::Object),
            Need::JobScope(job, root) => self.job_scope(*job, *root),
            Need::Cache { key, root, is_named } => self.job_scope(*key, *root).inspect(|reply| {
                if let Reply::Object(Some(scope)) = reply {
                    self.objects.caches.open(self.memory.table, *scope, *is_named);
                }
            }),
        }
    }

    fn job_scope(&mut self, job: Nonce, root: ProcessId) -> Result<Reply, Shortage> {
        let mut scope = self.objects.custody.job_scope(self.memory.table, job);
        for _ in 0..SCOPE_TRIES {
            if scope.is_none() {
                let granted = self.open_scope(MemberId::KEEPER)?;
                scope = self.objects.custody.open_job_scope(self.memory, granted, job, root);
            }
        }
        Ok(if scope.is_some() { Reply::Object(scope) } else { Reply::Refused(Refusal::ObjectGone) })
    }
}

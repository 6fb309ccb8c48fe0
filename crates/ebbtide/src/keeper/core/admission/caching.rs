//! Granting chunks from room that nobody needs, and taking them back for whoever does.

use super::super::caches::Among;
use super::super::clearance::Clearances;
use super::super::host::Host;
use super::granting::Grantor;
use crate::protocol::{Allocation, ChunkOrder, Grant, Limit, Reply, Room, Shortage};
use crate::table::MemberId;

impl<H: Host> Grantor<'_, '_, H> {
    /// Never waits, and takes from nobody but caches that no process has open.
    pub fn answer_for_chunk(
        mut self,
        member: MemberId,
        request: &Allocation,
        order: &ChunkOrder,
    ) -> Reply {
        if let Some(grant) = self.grant_chunk(member, request, order) {
            return Reply::Granted(grant);
        }
        let caches = &self.objects.caches;
        let is_room_coming =
            self.memory.space.returning_bytes() > 0 || caches.is_making_room(self.memory.now);
        let may_pass = is_room_coming && caches.admits(order, request.block_bytes);
        if may_pass { Reply::NotYet } else { Reply::Done(false) }
    }

    fn grant_chunk(
        &mut self,
        member: MemberId,
        request: &Allocation,
        order: &ChunkOrder,
    ) -> Option<Grant> {
        let (bytes, memory) = (request.block_bytes, &mut *self.memory);
        let is_admitted = self.objects.caches.admits(order, bytes)
            && bytes.is_multiple_of(memory.space.page_bytes())
            && bytes <= memory.space.arena_bytes()
            && memory.ledger.len() < memory.ledger.capacity() as usize / 2
            // Memory that can never go back is not taken unasked.
            && (memory.abilities.punches_holes || order.limit_bytes.is_some());
        is_admitted.then_some(())?;
        memory.release_margins();
        self.note_payer(request.payer);
        let free_bytes = self.headroom_bytes(request);
        let clearances = [
            Some(self.admission.clearances.of_headroom(self.memory, free_bytes)),
            Clearances::of_limits(self.memory, self.tenancy),
        ];
        let nearest = clearances.into_iter().flatten().max_by_key(|clearance| {
            i128::from(clearance.margin_bytes) - i128::from(clearance.free_bytes)
        })?;
        // Ahead of need, since this request will not wait for the punch.
        let wanted_bytes = nearest.lack_bytes(bytes + nearest.margin_bytes / 4);
        let wanted_bytes = wanted_bytes.saturating_sub(self.memory.space.returning_bytes());
        self.objects.shed(self.memory, Among::Unused, wanted_bytes);
        let lack_bytes = nearest.lack_bytes(bytes);
        (lack_bytes <= self.memory.space.aging_bytes()).then_some(())?;
        self.objects.caches.admits(order, bytes).then_some(())?;
        let grant = match self.grant_warm(member, request, 1) {
            None if lack_bytes == 0 => self.grant_cold(member, request, 1).ok(),
            warm => warm,
        }?;
        let objects = &mut *self.objects;
        objects.caches.add(self.memory, &mut objects.custody, order, grant.blocks.first()?.slot());
        self.admission.clearances.note_witness(request.payer, self.memory.table.pid(member));
        Some(grant)
    }

    /// Sheds what warm memory does not cover of a shortage. Returns whether to try again.
    pub(super) fn shed_for(
        &mut self,
        request: Option<(MemberId, &mut Allocation)>,
        cost_bytes: u64,
        shortage: &Shortage,
        has_shed: bool,
    ) -> bool {
        let Self { admission, memory, objects, .. } = self;
        let coming_bytes = match shortage.limit {
            Limit::Objects { .. } => 0,
            Limit::Arena { .. } => memory.space.returning_bytes(),
            _ => shortage.room_bytes.saturating_add(memory.space.reusable_bytes()),
        };
        let wanted_bytes = cost_bytes.saturating_sub(coming_bytes);
        let is_for_a_cgroup = shortage.limit == Limit::Headroom && admission.has_several_payers;
        let Some((member, request)) = request.filter(|_| is_for_a_cgroup) else {
            return objects.shed(memory, Among::All, wanted_bytes) > 0;
        };
        // Of what is punched, only its own cgroup's is sure to be room for this writer. Whether
        // another's has helped takes a new reading, which is the writer's if ours is impossible.
        let arena_backed_bytes = memory.arena_backed_bytes();
        let read = || memory.host.headroom_bytes_of(request.payer, memory.table.pid(member));
        let reading = has_shed.then(read).flatten();
        if let Some(free_bytes) = reading.filter(|bytes| *bytes > request.room.free_bytes) {
            let arena_backed_bytes = arena_backed_bytes.min(memory.arena_backed_bytes());
            request.room = Room { arena_backed_bytes, free_bytes };
            return true;
        }
        let own_bytes = objects.shed(memory, Among::ChargedTo(request.payer), wanted_bytes);
        let moved_bytes = own_bytes.min(request.room.arena_backed_bytes);
        request.room.arena_backed_bytes -= moved_bytes;
        request.room.free_bytes = request.room.free_bytes.saturating_add(moved_bytes);
        let rest_bytes =
            if has_shed && reading.is_none() { 0 } else { wanted_bytes.saturating_sub(own_bytes) };
        own_bytes + objects.shed(memory, Among::All, rest_bytes) > 0
    }
}

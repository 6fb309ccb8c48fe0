//! The steps that members take with a cache.

use super::{Block, Sim};
use crate::protocol::{ChunkOrder, Grant, Reply, Request};
use crate::sys::process::ProcessId;
use crate::table::{Hold, MemberId, ObjectId};

impl Sim<'_> {
    /// The caller has yet to take its hold. `None` if it would have to wait.
    pub(in super::super) fn open_cache(
        &mut self,
        key: u8,
        root: ProcessId,
        is_named: bool,
    ) -> Option<ObjectId> {
        match self.call_or_hang_up(Request::OpenCache { key: [key; 16], root, is_named })? {
            Reply::Object(scope) => scope,
            _ => None,
        }
    }

    pub(in super::super) fn ask_for_chunk(
        &mut self,
        member: MemberId,
        bytes: u64,
        order: ChunkOrder,
    ) -> Option<Grant> {
        let mut request = self.allocation(member, bytes, 1);
        let backed_bytes = &mut request.room.arena_backed_bytes;
        *backed_bytes = self.kernel().capacity_bytes.min(*backed_bytes);
        match self.call_or_hang_up(Request::AllocateChunk(request, order)) {
            Some(Reply::Granted(grant)) => Some(grant),
            Some(Reply::Done(false) | Reply::NotYet) => None,
            other => panic!("a chunk is granted or refused at once, not {other:?}"),
        }
    }

    /// Leaves the member with a view.
    pub(in super::super) fn accept_chunk(
        &mut self,
        member: MemberId,
        grant: &Grant,
        bytes: u64,
    ) -> Option<Block> {
        let chunk = self.claim_all(member, grant, bytes).pop()?;
        self.back(grant);
        self.slot(chunk.id).set_len(bytes);
        self.slot(chunk.id).seal(member);
        self.slot(chunk.id).release(member, Hold::Ref);
        Some(chunk)
    }

    pub(in super::super) fn is_cached(&self, chunk: ObjectId) -> bool {
        let state = self.slot(chunk).state();
        state.is_cached() && state.generation() == chunk.generation()
    }

    /// As a member does that is short of memory. Returns whether nobody was viewing the chunk.
    pub(in super::super) fn give_back(&mut self, member: MemberId, chunk: &Block) -> bool {
        let Some(claimed) = self.claim(member, chunk) else { return false };
        self.kernel().backed.remove(claimed.range.clone());
        self.kernel().contents.remove(claimed.range);
        self.slot(claimed.id).release(member, Hold::View);
        true
    }
}

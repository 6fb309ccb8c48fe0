//! What members do with caches, and what must hold of their chunks.

use proptest::sample::Index;

use super::model::Stage;
use super::steps::{NOBODY, Run};
use crate::keeper::core::sim::{Block, owner};
use crate::protocol::{ChunkOrder, Reply, Request};
use crate::table::{Hold, MemberId, ObjectId};

impl Run<'_> {
    pub(super) fn open_cache(&mut self, member: MemberId, which: Index) -> Option<()> {
        let (key, root) = (u8::try_from(which.index(3)).unwrap(), self.job_root());
        let id = self.sim.open_cache(u8::MAX - key, root, key == 0)?;
        if !self.model.objects.contains_key(&id) {
            self.model.add(NOBODY, &Block { id, range: 0..0 }, Stage::Cache);
        }
        assert!(self.take(member, id, Hold::Ref));
        Some(())
    }

    /// One writer in eight is too slow to claim its chunk, and one dies before it has backed it.
    pub(super) fn add_chunk(
        &mut self,
        member: MemberId,
        bytes: u64,
        a: Index,
        b: Index,
    ) -> Option<()> {
        self.open_cache(member, a)?;
        let cache = self.held(a, Stage::Cache)?;
        let limit_bytes = (b.index(5) == 0).then_some(4 * bytes);
        let order = ChunkOrder { cache, limit_bytes, is_index: b.index(64) % 8 == 2 };
        let grant = self.sim.ask_for_chunk(member, bytes, order)?;
        self.note_grant(member, &grant, bytes);
        match b.index(64) % 8 {
            0 => {}
            1 => {
                let claimed = self.sim.claim_all(member, &grant, bytes).pop()?;
                self.model.add(member, &claimed, Stage::Claimed);
                self.kill(member);
            }
            rest => {
                let chunk = self.sim.accept_chunk(member, &grant, bytes)?;
                self.model.add(member, &chunk, Stage::Chunk);
                self.model.object(chunk.id).len = bytes;
                self.tally.add("chunks", 1);
                if rest > 3 {
                    self.release(chunk.id, member, Hold::View);
                }
            }
        }
        Some(())
    }

    pub(super) fn cached(&self) -> impl Iterator<Item = Block> {
        let chunks = self.model.objects.iter().filter(|(_, object)| object.stage == Stage::Chunk);
        let cached = chunks.filter(|(id, _)| self.sim.is_cached(**id));
        cached.map(|(id, object)| Block { id: *id, range: object.block.clone() })
    }

    pub(super) fn give_back(&mut self, member: MemberId, chunk: &Block) {
        if self.sim.give_back(member, chunk) {
            assert!(self.model.object(chunk.id).holds.is_empty(), "punched under a reader");
            self.model.note_id(ObjectId::new(chunk.id.slot(), chunk.id.generation() + 1));
            self.tally.add("chunks given back", 1);
        }
    }

    pub(super) fn clear_caches(&mut self) {
        let caches = self.model.objects.iter().filter(|(_, object)| object.stage == Stage::Cache);
        for cache in Vec::from_iter(caches.map(|(id, _)| *id)) {
            assert!(matches!(self.sim.call(Request::ClearCache(cache)), Reply::Done(_)));
        }
        assert_eq!(self.cached().count(), 0);
    }

    /// P1 and P2: whatever a reader may take a view of is there, and will stay.
    pub(super) fn check_chunks(&self) {
        let keeper = &self.sim.keeper;
        for Block { id, range } in self.cached() {
            assert!(
                keeper.objects.caches.keeps(id.slot()) && !self.sim.slot(id).state().is_spilled()
            );
            assert_eq!(owner(&keeper.memory.host.contents, &range), id, "{id:?} is overwritten");
            self.check_stays_backed(&range);
        }
    }
}

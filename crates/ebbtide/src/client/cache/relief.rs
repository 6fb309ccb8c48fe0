//! Giving chunks back without the keeper: one that is stopped or dead, or that cannot see this
//! process's cgroup.

use std::sync::Arc;

use super::super::session::{Held, Session, read_headroom_afresh};
use super::chunk::Chunk;
use super::index::Index;
use crate::protocol::{LEAST_CACHE_MARGIN_BYTES, cache_margin_bytes};
use crate::table::ObjectId;
use crate::units::MIB;
use crate::{Result, sys};

/// Given back between two readings, since other processes are doing the same.
const STEP_BYTES: u64 = 16 * MIB;

/// Claims a chunk that nobody is viewing, as a producer would to recycle it, and punches it. The
/// keeper then finds a draft that was abandoned. Returns its size, or zero.
pub(super) fn give_back(session: &Arc<Session>, id: ObjectId) -> u64 {
    let Ok(Some(claimed)) = Held::claim(session, id, 0) else { return 0 };
    let (Ok(pages), Ok(files)) = (claimed.extent(), session.files()) else { return 0 };
    let punched = files.arena.get().and_then(|arena| sys::punch(arena, &pages));
    punched.map_or(0, |()| pages.end - pages.start)
}

/// Acts later than a keeper would have: once half of the margin has gone.
pub(super) fn keep_margin(index: Index<'_>) -> Result<()> {
    let (mut chunks, mut spared_quarters) = (None, 2);
    loop {
        let reading = read_headroom_afresh(index.session)?;
        let free_bytes = reading.headroom.free_bytes;
        let reach_bytes = free_bytes.saturating_add(reading.arena_backed_bytes);
        let margin_bytes = cache_margin_bytes(reach_bytes, LEAST_CACHE_MARGIN_BYTES);
        if free_bytes >= margin_bytes / 4 * std::mem::replace(&mut spared_quarters, 4) {
            return Ok(());
        }
        let (chunks, mut bytes) = (chunks.get_or_insert_with(|| index.chunks()), 0);
        while bytes < STEP_BYTES {
            let Some(id) = chunks.pop() else { return Ok(()) };
            let is_own =
                Chunk::view(index.session, id).is_some_and(|c| c.is_charged_to(reading.payer));
            bytes += if is_own { give_back(index.session, id) } else { 0 };
        }
    }
}

/// The index goes last, so that another process can finish what this one could not.
pub(super) fn give_back_all(index: Index<'_>) {
    index.chunks().into_iter().for_each(|id| _ = give_back(index.session, id));
    if index.chunks().is_empty() {
        let levels: Vec<_> = index.levels().map(|level| level.id()).collect();
        levels.into_iter().rev().for_each(|id| _ = give_back(index.session, id));
    }
}

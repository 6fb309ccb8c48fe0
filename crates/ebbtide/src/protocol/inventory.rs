//! Who holds what in a tenant's store. It is fetched in pages, so that no request is long work
//! for the keeper, and is therefore no snapshot.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::table::ObjectId;

/// Process ids are as each member reports them, and so in its own PID namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Inventory {
    /// Every connected process, largest holder first.
    pub members: Vec<ListedMember>,
    /// Largest first, counting for a container what only it keeps.
    pub objects: Vec<ListedObject>,
    /// Whether the store is set to keep freed memory for longer than it would by itself.
    pub retains_long: bool,
}

/// An object with several holders counts for each.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ListedMember {
    /// In the member's own PID namespace.
    pub pid: u32,
    /// The memory of the objects that it holds.
    pub bytes: u64,
    /// How many those are.
    pub objects: u64,
    /// The memory that nothing else keeps, and that so goes when this member does.
    pub sole_bytes: u64,
}

/// One of a store's largest objects.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ListedObject {
    /// Its slot and generation.
    pub id: ObjectId,
    /// The first of its names, cut to [`Inventory::MAX_NAME_BYTES`]. Observers get none.
    pub name: Option<String>,
    /// Whether the name goes on.
    pub is_name_cut: bool,
    /// Whether it has one, be that shown or not.
    pub has_name: bool,
    /// Its size.
    pub bytes: u64,
    /// Whether it is on disk and not in memory.
    pub is_spilled: bool,
    /// The memory that goes when its first name and all of its holders let go: its own, and that
    /// of the objects which only it contains. Zero if anything else keeps it.
    pub frees_bytes: u64,
    /// Since the keeper first saw it, which is within a quarter of a second of its creation.
    pub age: Duration,
    /// In that process's own PID namespace.
    pub creator_pid: u32,
    /// At most [`Inventory::MAX_HOLDERS`]. Empty if only a name, a container or a ticket holds it.
    pub holder_pids: Vec<u32>,
    /// Whether that list is cut.
    pub has_more_holders: bool,
    /// The line of code that created it, if its creator said.
    pub origin: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct InventoryPage {
    /// By member record.
    pub members: BTreeMap<u16, ListedMember>,
    pub objects: Vec<ListedObject>,
    pub next_slot: Option<u32>,
    pub retains_long: bool,
}

impl Inventory {
    // Together these keep a page within one message.
    /// How many of the largest objects are listed.
    pub const MAX_OBJECTS: usize = 80;
    /// A longer name is cut.
    pub const MAX_NAME_BYTES: usize = 256;
    /// A longer origin is cut.
    pub const MAX_ORIGIN_BYTES: usize = 100;
    /// How many holders an object lists.
    pub const MAX_HOLDERS: usize = 8;

    /// Adds up the pages that `fetch` gives for each starting slot.
    pub(crate) fn gather<E>(
        largest: usize,
        mut fetch: impl FnMut(u32) -> Result<InventoryPage, E>,
    ) -> Result<Self, E> {
        let (mut members, mut objects) = (BTreeMap::<u16, ListedMember>::new(), Vec::new());
        let (mut next_slot, mut retains_long) = (Some(0), false);
        while let Some(from_slot) = next_slot {
            let page = fetch(from_slot)?;
            for (record, part) in page.members {
                let total = members.entry(record).or_default();
                total.pid = part.pid;
                total.bytes = total.bytes.saturating_add(part.bytes);
                total.objects = total.objects.saturating_add(part.objects);
                total.sole_bytes = total.sole_bytes.saturating_add(part.sole_bytes);
            }
            objects.extend(page.objects);
            retains_long = page.retains_long;
            next_slot = page.next_slot.filter(|next| *next > from_slot);
        }
        let mut members: Vec<_> = members.into_values().collect();
        members.sort_by_key(|member| Reverse(member.bytes));
        objects.sort_by_key(|object| Reverse(object.bytes.max(object.frees_bytes)));
        objects.truncate(largest.min(Self::MAX_OBJECTS));
        Ok(Self { members, objects, retains_long })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::{Reply, encode};
    use crate::table::{MAX_MEMBERS, MAX_SLOTS};

    #[test]
    fn the_fullest_page_fits_a_message() {
        let (bytes, objects) = (u64::MAX, MAX_SLOTS.into());
        let member = ListedMember { pid: u32::MAX, bytes, objects, sole_bytes: bytes >> 16 };
        let object = ListedObject {
            id: ObjectId(u64::MAX),
            name: Some("x".repeat(Inventory::MAX_NAME_BYTES)),
            is_name_cut: true,
            has_name: true,
            bytes,
            is_spilled: true,
            frees_bytes: bytes,
            age: Duration::MAX,
            creator_pid: u32::MAX,
            holder_pids: vec![u32::MAX; Inventory::MAX_HOLDERS],
            has_more_holders: true,
            origin: Some("x".repeat(Inventory::MAX_ORIGIN_BYTES)),
        };
        let page = InventoryPage {
            members: (0..).take(MAX_MEMBERS).map(|record| (record, member)).collect(),
            objects: vec![object; Inventory::MAX_OBJECTS],
            next_slot: Some(u32::MAX),
            retains_long: true,
        };
        assert!(encode(&Reply::Inventory(page)).is_ok());
    }
}

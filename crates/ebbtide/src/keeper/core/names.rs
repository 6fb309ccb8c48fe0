//! Names, each of which holds an object until it is deleted, replaced or expired.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use super::{Host, Keeper, Millis};
use crate::protocol::{Limit, MAX_MESSAGE_BYTES, NamedObject, Refusal, Shortage, check_name};
use crate::table::{MAX_SLOTS, ObjectId};

const MAX_NAMES: usize = MAX_SLOTS as usize;
/// The most that an entry of a listing takes besides its name.
const ENTRY_BYTES: usize = 64;
/// About what the keeper spends on a name besides its text.
const OVERHEAD_BYTES: u64 = 256;

#[derive(Debug)]
struct Entry {
    object: ObjectId,
    named_at: Millis,
    expires_at: Option<Millis>,
}

#[derive(Debug, Default)]
pub(super) struct Names {
    entries: BTreeMap<Arc<str>, Entry>,
    expiries: BTreeSet<(Millis, Arc<str>)>,
    by_object: BTreeSet<(ObjectId, Arc<str>)>,
    bytes: u64,
}

impl Names {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Their number, with a long one counting as several.
    pub(super) fn weight(&self) -> u64 {
        self.bytes / OVERHEAD_BYTES
    }

    pub(super) fn lookup(&self, name: &str) -> Option<ObjectId> {
        self.entries.get(name).map(|entry| entry.object)
    }

    pub(super) fn first_of(&self, object: ObjectId) -> Option<&str> {
        let (named, name) = self.by_object.range((object, Arc::from(""))..).next()?;
        (*named == object).then_some(name)
    }
}

fn cost_bytes(name: &str) -> u64 {
    name.len() as u64 + OVERHEAD_BYTES
}

impl<H: Host> Keeper<'_, H> {
    pub(super) fn set_name(
        &mut self,
        name: &str,
        object: ObjectId,
        ttl_ms: Option<u64>,
    ) -> Result<(), Refusal> {
        check_name(name).map_err(|error| Refusal::Protocol(error.to_string()))?;
        let (is_new, bytes) = (self.names.lookup(name).is_none(), cost_bytes(name));
        if is_new && self.names.len() >= MAX_NAMES {
            return Err(Refusal::Full(Shortage::of(Limit::Names { count: MAX_SLOTS }, 0)));
        }
        if is_new && self.names.bytes + bytes > self.bounds.name_bytes {
            let limit = Limit::NameBytes { bytes: self.bounds.name_bytes };
            return Err(Refusal::Full(Shortage::of(limit, 0)));
        }
        self.hold(object)?;
        self.delete_name(name);
        self.names.bytes += bytes;
        let name = Arc::<str>::from(name);
        let expires_at = ttl_ms.map(|ttl_ms| self.now.saturating_add(ttl_ms));
        self.names.expiries.extend(expires_at.map(|time| (time, name.clone())));
        self.names.by_object.insert((object, name.clone()));
        self.names.entries.insert(name, Entry { object, named_at: self.now, expires_at });
        Ok(())
    }

    pub(super) fn delete_name(&mut self, name: &str) -> bool {
        let Some((name, entry)) = self.names.entries.remove_entry(name) else { return false };
        self.names.bytes -= cost_bytes(&name);
        self.names.by_object.remove(&(entry.object, name.clone()));
        if let Some(time) = entry.expires_at {
            self.names.expiries.remove(&(time, name));
        }
        self.custody.release(self.table, entry.object);
        true
    }

    pub(super) fn delete_all_names(&mut self) {
        for entry in std::mem::take(&mut self.names).entries.into_values() {
            self.custody.release(self.table, entry.object);
        }
    }

    pub(super) fn expire_names(&mut self) {
        while let Some((_, name)) = self.names.expiries.first().filter(|(at, _)| *at <= self.now) {
            self.delete_name(&name.clone());
        }
    }

    pub(super) fn list_names(&self, after: &str) -> Vec<NamedObject> {
        let mut page_bytes = ENTRY_BYTES;
        let following =
            self.names.entries.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let page = following.take_while(|(name, _)| {
            page_bytes += name.len() + ENTRY_BYTES;
            page_bytes <= MAX_MESSAGE_BYTES
        });
        page.map(|(name, entry)| NamedObject {
            name: name.to_string(),
            bytes: self.object_bytes_in(entry.object.slot()),
            age: Duration::from_millis(self.now - entry.named_at),
            expires_in: entry
                .expires_at
                .map(|at| Duration::from_millis(at.saturating_sub(self.now))),
        })
        .collect()
    }
}

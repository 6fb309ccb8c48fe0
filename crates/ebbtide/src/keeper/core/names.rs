//! Names, each of which holds an object until it is deleted, replaced or expired.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;
use std::sync::Arc;
use std::time::Duration;

use super::custody::Custody;
use super::host::{Host, Millis};
use super::memory::Memory;
use crate::protocol::{Limit, MAX_MESSAGE_BYTES, NamedObject, Refusal, Shortage, check_name};
use crate::table::{MAX_SLOTS, ObjectId, Table};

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
    /// A tenant's bound on what its names may cost the keeper.
    pub max_bytes: Option<u64>,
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

    pub(super) fn set(
        &mut self,
        memory: &Memory<'_, impl Host>,
        custody: &mut Custody,
        name: &str,
        object: ObjectId,
        ttl_ms: Option<u64>,
    ) -> Result<(), Refusal> {
        check_name(name).map_err(|error| Refusal::Protocol(error.to_string()))?;
        let (is_new, bytes) = (self.lookup(name).is_none(), cost_bytes(name));
        if is_new && self.len() >= MAX_NAMES {
            return Err(Refusal::Full(Shortage::of(Limit::Names { count: MAX_SLOTS }, 0)));
        }
        if let Some(most) = self.max_bytes.filter(|most| is_new && self.bytes + bytes > *most) {
            return Err(Refusal::Full(Shortage::of(Limit::NameBytes { bytes: most }, 0)));
        }
        custody.hold(memory, object)?;
        self.delete(memory.table, custody, name);
        self.bytes += bytes;
        let name = Arc::<str>::from(name);
        let expires_at = ttl_ms.map(|ttl_ms| memory.now.saturating_add(ttl_ms));
        self.expiries.extend(expires_at.map(|time| (time, name.clone())));
        self.by_object.insert((object, name.clone()));
        self.entries.insert(name, Entry { object, named_at: memory.now, expires_at });
        Ok(())
    }

    pub(super) fn delete(&mut self, table: Table<'_>, custody: &mut Custody, name: &str) -> bool {
        let Some((name, entry)) = self.entries.remove_entry(name) else { return false };
        self.bytes -= cost_bytes(&name);
        self.by_object.remove(&(entry.object, name.clone()));
        if let Some(time) = entry.expires_at {
            self.expiries.remove(&(time, name));
        }
        custody.release(table, entry.object);
        true
    }

    pub(super) fn delete_all(&mut self, table: Table<'_>, custody: &mut Custody) {
        for entry in std::mem::take(self).entries.into_values() {
            custody.release(table, entry.object);
        }
    }

    pub(super) fn expire(&mut self, table: Table<'_>, custody: &mut Custody, now: Millis) {
        while let Some((_, name)) = self.expiries.first().filter(|(at, _)| *at <= now) {
            self.delete(table, custody, &name.clone());
        }
    }

    pub(super) fn list(
        &self,
        now: Millis,
        after: &str,
        bytes_in: impl Fn(u32) -> u64,
    ) -> Vec<NamedObject> {
        let mut page_bytes = ENTRY_BYTES;
        let following = self.entries.range::<str, _>((Bound::Excluded(after), Bound::Unbounded));
        let page = following.take_while(|(name, _)| {
            page_bytes += name.len() + ENTRY_BYTES;
            page_bytes <= MAX_MESSAGE_BYTES
        });
        page.map(|(name, entry)| NamedObject {
            name: name.to_string(),
            bytes: bytes_in(entry.object.slot()),
            age: Duration::from_millis(now - entry.named_at),
            expires_in: entry.expires_at.map(|at| Duration::from_millis(at.saturating_sub(now))),
        })
        .collect()
    }
}

fn cost_bytes(name: &str) -> u64 {
    name.len() as u64 + OVERHEAD_BYTES
}

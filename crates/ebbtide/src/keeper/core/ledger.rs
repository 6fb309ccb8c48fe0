//! The keeper's own record of each granted slot, out of any member's reach.
//!
//! Slots are handed out lowest first, so that the table stays compact and its pages can go back.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use super::host::Millis;
use crate::guards::Guard;
use crate::protocol::Payer;
use crate::table::{GROUP_SLOTS, MAX_GENERATION, MemberId, ObjectId};

#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub offset: u64,
    /// Zero for a scope, and for an object that is on disk.
    pub bytes: u64,
    pub is_scope: bool,
    /// It is a cache's, or was.
    pub is_chunk: bool,
    pub producer: MemberId,
    pub producer_pid: u32,
    pub payer: Payer,
    /// The latest generation that was seen held, and since when.
    pub seen: (u64, Millis),
    /// Nobody will recycle it, so there is no reason to wait before taking it back.
    pub orphaned: bool,
    /// The generation that is waiting in the idle list, and since when.
    pub idle: Option<(u64, Millis)>,
    /// The generation that is waiting to have its slack cut off.
    pub oversized: u64,
    /// Its place among those that could be spilled, or zero.
    pub spill_rank: u64,
}

impl Block {
    pub(super) fn new(offset: u64, bytes: u64, producer: MemberId, payer: Payer) -> Self {
        Self {
            offset,
            bytes,
            producer,
            producer_pid: 0,
            payer,
            seen: (0, 0),
            orphaned: bytes == 0,
            idle: None,
            oversized: 0,
            spill_rank: 0,
            is_scope: bytes == 0,
            is_chunk: false,
        }
    }

    pub(super) fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.bytes
    }

    /// Leaves the slot with no memory.
    pub(super) fn take_range(&mut self) -> Range<u64> {
        self.offset..self.offset + std::mem::take(&mut self.bytes)
    }
}

#[derive(Debug, Default)]
struct Group {
    /// The highest generation that any slot here has had. It outlives the punching of the
    /// group's page, so that generations never repeat.
    generation: u64,
    /// Empty while no slot is granted.
    blocks: Vec<Option<Block>>,
    granted: u32,
}

#[derive(Debug)]
pub(super) struct Ledger {
    groups: Vec<Group>,
    max_groups: usize,
    /// Groups with a vacant slot, unless they are being punched.
    open: BTreeSet<u32>,
    /// Empty groups whose pages are still backed, and since when.
    emptied: BTreeMap<u32, Millis>,
    granted: usize,
}

fn place(slot: u32) -> (usize, usize) {
    ((slot / GROUP_SLOTS) as usize, (slot % GROUP_SLOTS) as usize)
}

/// No table has more groups than it has slots.
fn group_number(index: usize) -> u32 {
    index.try_into().unwrap_or(u32::MAX)
}

impl Ledger {
    pub(super) fn new(slots: u32) -> Self {
        let max_groups = (slots / GROUP_SLOTS) as usize;
        Self {
            groups: Vec::new(),
            max_groups,
            open: BTreeSet::new(),
            emptied: BTreeMap::new(),
            granted: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.granted
    }

    pub(super) fn group_count(&self) -> usize {
        self.groups.len()
    }

    /// No slot from here on has ever been granted.
    pub(super) fn reach(&self) -> u32 {
        group_number(self.groups.len()) * GROUP_SLOTS
    }

    pub(super) fn capacity(&self) -> u32 {
        group_number(self.max_groups.max(self.groups.len())) * GROUP_SLOTS
    }

    /// Slots that have been in use stay available.
    pub(super) fn set_capacity(&mut self, slots: u32) {
        self.max_groups = (slots / GROUP_SLOTS) as usize;
    }

    pub(super) fn has_vacancy(&self) -> bool {
        !self.open.is_empty() || self.groups.len() < self.max_groups
    }

    /// Whether the next `count` slots lie in a page of the table that is backed already.
    pub(super) fn can_grant_in_place(&self, count: u64) -> bool {
        self.open.first().is_some_and(|number| {
            let granted = self.groups[*number as usize].granted;
            let is_backed = granted > 0 || self.emptied.contains_key(number);
            is_backed && count <= u64::from(GROUP_SLOTS - granted)
        })
    }

    /// The next slot, if it is the first of a group that is empty.
    pub(super) fn next_opening(&self) -> Option<u32> {
        match self.open.first() {
            Some(number) => {
                (self.groups[*number as usize].granted == 0).then_some(number * GROUP_SLOTS)
            }
            None => self.has_vacancy().then(|| self.reach()),
        }
    }

    pub(super) fn get(&self, slot: u32) -> Option<&Block> {
        let (group, position) = place(slot);
        self.groups.get(group)?.blocks.get(position)?.as_ref()
    }

    pub(super) fn get_mut(&mut self, slot: u32) -> Option<&mut Block> {
        let (group, position) = place(slot);
        self.groups.get_mut(group)?.blocks.get_mut(position)?.as_mut()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u32, &Block)> {
        (0..).step_by(GROUP_SLOTS as usize).zip(&self.groups).flat_map(|(first, group)| {
            (first..).zip(&group.blocks).filter_map(|(slot, block)| Some((slot, block.as_ref()?)))
        })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u32, &mut Block)> {
        (0..).step_by(GROUP_SLOTS as usize).zip(&mut self.groups).flat_map(|(first, group)| {
            (first..)
                .zip(&mut group.blocks)
                .filter_map(|(slot, block)| Some((slot, block.as_mut()?)))
        })
    }

    pub(super) fn grant(&mut self, block: Block) -> Option<ObjectId> {
        if self.open.is_empty() && self.groups.len() < self.max_groups {
            self.open.insert(group_number(self.groups.len()));
            self.groups.push(Group::default());
        }
        let number = *self.open.first()?;
        let group = &mut self.groups[number as usize];
        group.blocks.resize(GROUP_SLOTS as usize, None);
        let (position, vacancy) =
            (0..).zip(&mut group.blocks).find(|(_, block)| block.is_none())?;
        *vacancy = Some(block);
        group.granted += 1;
        self.granted += 1;
        group.generation += 1;
        let id = ObjectId::new(number * GROUP_SLOTS + position, group.generation);
        self.emptied.remove(&number);
        self.reconsider(number);
        Some(id)
    }

    pub(super) fn vacate(&mut self, now: Millis, last: ObjectId) -> Option<Block> {
        let (number, position) = place(last.slot());
        let group = self.groups.get_mut(number)?;
        let block = group.blocks.get_mut(position)?.take()?;
        if Guard::Generations.is_on() {
            group.generation = group.generation.max(last.generation());
        }
        group.granted -= 1;
        self.granted -= 1;
        if group.granted == 0 {
            group.blocks = Vec::new();
            self.emptied.insert(last.slot() / GROUP_SLOTS, now);
        }
        self.reconsider(last.slot() / GROUP_SLOTS);
        Some(block)
    }

    /// A group that has used up its generations is never opened again.
    fn reconsider(&mut self, number: u32) {
        let group = &self.groups[number as usize];
        if group.granted < GROUP_SLOTS && group.generation < MAX_GENERATION - 1 {
            self.open.insert(number);
        } else {
            self.open.remove(&number);
        }
    }

    pub(super) fn has_pages_to_return(&self) -> bool {
        !self.emptied.is_empty()
    }

    /// Counts every empty group as backed, for when a stale id has touched punched pages.
    pub(super) fn suspect_all_empty(&mut self) {
        let empty = self.open.iter().filter(|number| self.groups[**number as usize].granted == 0);
        self.emptied.extend(empty.map(|number| (*number, 0)));
    }

    /// Sets aside for punching the groups that emptied by `time`, as ranges of slots. Each takes
    /// in its punched neighbours, with which it shares pages of hold words.
    pub(super) fn fence_emptied(&mut self, time: Millis) -> Vec<Range<u32>> {
        let due: Vec<u32> =
            self.emptied.iter().filter(|(_, at)| **at <= time).map(|(n, _)| *n).collect();
        let mut fenced = Vec::new();
        for number in due {
            if self.emptied.remove(&number).is_none() {
                continue;
            }
            self.open.remove(&number);
            let mut join = |number: &u32| {
                let is_empty = self.groups.get(*number as usize).is_some_and(|g| g.granted == 0);
                let is_due = self.emptied.get(number).is_none_or(|at| *at <= time);
                let joins = is_empty && is_due && self.open.remove(number);
                if joins {
                    self.emptied.remove(number);
                }
                joins
            };
            let first = (0..number).rev().take_while(&mut join).last().unwrap_or(number);
            let last = (number + 1..).take_while(&mut join).last().unwrap_or(number);
            fenced.push(first * GROUP_SLOTS..(last + 1) * GROUP_SLOTS);
        }
        fenced
    }

    pub(super) fn punched(&mut self, slots: Range<u32>) {
        (slots.start / GROUP_SLOTS..slots.end / GROUP_SLOTS)
            .for_each(|number| self.reconsider(number));
    }
}

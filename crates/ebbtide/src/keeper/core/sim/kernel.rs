//! A kernel that tracks which pages are backed, and whose bytes are in them.
//!
//! A call that fails gives what the driver makes of that failure.

use std::cell::Cell;
use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::rc::Rc;

use rangemap::{RangeMap, RangeSet};

use super::faults::{Call, Faults};
use super::{HEADER_BYTES, PAGE, SLOTS};
use crate::keeper::core::runs::{inner, size};
use crate::keeper::core::{Host, Punch, Transfer, Transferred};
use crate::protocol::{DiskFault, Payer};
use crate::sys::HUGE_PAGE_BYTES;
use crate::sys::process::ProcessId;
use crate::table::{GROUP_SLOTS, MemberId, ObjectId, Shared, Table, Word};
use crate::units::{GIB, to_usize};

/// Stands for bytes that are no object's.
const GARBAGE: ObjectId = ObjectId(0);

pub(in super::super) struct Kernel<'t> {
    words: &'t [Word],
    pub faults: Rc<Faults>,
    pub backed: RangeSet<u64>,
    /// Pages that a punch does not free.
    pub pinned: RangeSet<u64>,
    /// Pages that the last punch left, and that no writer has backed since.
    pub stuck: RangeSet<u64>,
    /// Allocated and never touched, which a search for pages does not find.
    pub hidden_bytes: u64,
    pub punches: VecDeque<Punch>,
    pub transfers: VecDeque<Transfer>,
    /// Whose bytes are in the arena, and in the spill file.
    pub contents: RangeMap<u64, ObjectId>,
    pub file: RangeMap<u64, ObjectId>,
    pub written_bytes: u64,
    /// What all transfers fail with.
    pub disk_fault: Option<DiskFault>,
    pub refuses_table_pages: bool,
    pub present: BTreeSet<MemberId>,
    pub running: BTreeSet<u32>,
    /// What the cgroup allows the arena, once the processes' own heaps are taken off.
    pub capacity_bytes: u64,
    pub headroom_reads: Cell<u64>,
}

impl<'t> Kernel<'t> {
    pub(super) fn new(words: &'t [Word]) -> Self {
        Self {
            words,
            faults: Rc::default(),
            backed: RangeSet::new(),
            pinned: RangeSet::new(),
            stuck: RangeSet::new(),
            hidden_bytes: 0,
            punches: VecDeque::new(),
            transfers: VecDeque::new(),
            contents: RangeMap::new(),
            file: RangeMap::new(),
            written_bytes: 0,
            disk_fault: None,
            refuses_table_pages: false,
            present: BTreeSet::new(),
            running: BTreeSet::new(),
            capacity_bytes: 8 * GIB,
            headroom_reads: Cell::new(0),
        }
    }

    pub fn arena_bytes(&self) -> u64 {
        self.backed.iter().map(size).sum::<u64>() + self.hidden_bytes
    }

    /// A group's first slot is granted first, and keeps its generation until it is punched.
    pub fn table_bytes(&self) -> u64 {
        let table = Table::new(self.words, SLOTS);
        let firsts = (0..SLOTS).step_by(GROUP_SLOTS as usize).filter_map(|i| table.slot(i));
        HEADER_BYTES + PAGE * firsts.filter(|slot| slot.state().generation() != 0).count() as u64
    }

    pub fn back(&mut self, pages: Range<u64>) {
        self.stuck.remove(pages.clone());
        self.backed.insert(pages);
    }

    pub(super) fn punch(&mut self, punch: &mut Punch) {
        for hole in &punch.arena {
            let whole = inner(hole, HUGE_PAGE_BYTES);
            let freed = if self.faults.fails(Call::PunchArena) {
                punch.has_failed = true;
                0..0
            } else if whole != *hole && self.faults.fails(Call::Split) {
                whole
            } else {
                hole.clone()
            };
            if !freed.is_empty() {
                self.pinned.gaps(&freed).for_each(|pages| self.backed.remove(pages));
            }
            self.stuck.insert(hole.clone());
            self.backed.gaps(hole).for_each(|pages| self.stuck.remove(pages));
            self.contents.remove(hole.clone());
        }
        for hole in &punch.table {
            if self.faults.fails(Call::PunchTable) {
                punch.has_failed = true;
            } else {
                let words = &self.words[to_usize(hole.start) / 8..to_usize(hole.end) / 8];
                words.iter().for_each(|word| word.write(0));
            }
        }
    }

    /// An object's id stands for its bytes, and for their checksum.
    pub(super) fn transfer(&mut self, transfer: &Transfer) -> Result<Transferred, DiskFault> {
        let id = match transfer {
            Transfer::Write { memory, file_offset, known, .. } => {
                let id = owner(&self.contents, memory);
                if *known != Some(id.0) {
                    let extent = *file_offset..file_offset + size(memory);
                    self.written_bytes += size(memory);
                    self.file.insert(extent.clone(), GARBAGE);
                    self.use_disk(Call::Write)?;
                    self.file.insert(extent, id);
                }
                id
            }
            Transfer::Read { memory, file_offset, .. } => {
                self.contents.insert(memory.clone(), GARBAGE);
                let id = self.read(&(*file_offset..file_offset + size(memory)))?;
                self.contents.insert(memory.clone(), id);
                id
            }
            Transfer::Peek { file, .. } => {
                self.use_disk(Call::Read)?;
                owner(&self.file, file)
            }
            Transfer::Punch(holes) => {
                for hole in holes {
                    self.use_disk(Call::PunchDisk)?;
                    self.file.remove(hole.clone());
                }
                GARBAGE
            }
        };
        Ok(Transferred { checksum: id.0, bytes: id.0.to_le_bytes().into() })
    }

    fn read(&self, extent: &Range<u64>) -> Result<ObjectId, DiskFault> {
        self.use_disk(Call::Read)?;
        Ok(if self.faults.fails(Call::Integrity) { GARBAGE } else { owner(&self.file, extent) })
    }

    fn use_disk(&self, call: Call) -> Result<(), DiskFault> {
        let injected = self.faults.fails(call).then_some(DiskFault::Errno(libc::EIO));
        self.disk_fault.or(injected).map_or(Ok(()), Err)
    }
}

/// The object whose bytes fill `range`.
pub(in super::super) fn owner(bytes: &RangeMap<u64, ObjectId>, range: &Range<u64>) -> ObjectId {
    let found = bytes.get_key_value(&range.start).filter(|(run, _)| run.end >= range.end);
    found.map_or(GARBAGE, |(_, id)| *id)
}

impl Host for Kernel<'_> {
    fn is_present(&self, member: MemberId) -> bool {
        self.faults.fails(Call::Presence) || self.present.contains(&member)
    }

    fn can_watch(&self, process: ProcessId) -> bool {
        self.is_running(process)
    }

    fn is_running(&self, process: ProcessId) -> bool {
        self.faults.fails(Call::Process) || self.running.contains(&process.pid)
    }

    fn arena_backed_bytes(&self) -> u64 {
        if self.faults.fails(Call::Measure) { 0 } else { self.arena_bytes() }
    }

    fn table_backed_bytes(&self) -> u64 {
        if self.faults.fails(Call::Measure) { 0 } else { self.table_bytes() }
    }

    fn has_pages_in(&self, range: &Range<u64>) -> bool {
        !self.faults.fails(Call::Seek) && self.backed.overlaps(range)
    }

    fn headroom_bytes(&self) -> u64 {
        self.headroom_reads.set(self.headroom_reads.get() + 1);
        let free_bytes = self.capacity_bytes.saturating_sub(self.arena_bytes());
        if self.faults.fails(Call::Headroom) { 1024 * GIB } else { free_bytes }
    }

    fn headroom_bytes_of(&self, _: Payer, _: u32) -> Option<u64> {
        let free_bytes = self.capacity_bytes.checked_sub(self.arena_bytes());
        free_bytes.filter(|_| !self.faults.fails(Call::Headroom))
    }

    fn machine_headroom_bytes(&self) -> u64 {
        self.headroom_bytes()
    }

    fn pid(&self) -> u32 {
        1
    }

    fn back(&self, _: &Word) -> bool {
        !self.refuses_table_pages
    }

    fn trim_heap(&mut self) {}

    fn start_punch(&mut self, punch: Punch) {
        for hole in &punch.arena {
            assert!(hole.start % PAGE == 0 && hole.end % PAGE == 0, "{hole:?} splits a page");
        }
        self.punches.push_back(punch);
    }

    fn start_transfer(&mut self, transfer: Transfer) {
        self.transfers.push_back(transfer);
    }
}

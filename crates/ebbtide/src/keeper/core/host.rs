//! All that the keeper needs from the clock and the kernel.

use std::ops::Range;

use crate::protocol::Payer;
use crate::sys::process::ProcessId;
use crate::table::{MemberId, Word};

/// Milliseconds since the keeper started.
pub(crate) type Millis = u64;

pub(crate) trait Host {
    fn is_present(&self, member: MemberId) -> bool;
    fn can_watch(&self, process: ProcessId) -> bool;
    fn is_running(&self, process: ProcessId) -> bool;
    fn arena_backed_bytes(&self) -> u64;
    fn table_backed_bytes(&self) -> u64;
    /// Whether any page of this part of the arena is backed.
    fn has_pages_in(&self, range: &Range<u64>) -> bool;
    /// Of the keeper's own cgroup and the machine.
    fn headroom_bytes(&self) -> u64;
    /// Of the cgroup `payer`, if the keeper or the process `pid` is in it, or an earlier one was.
    fn headroom_bytes_of(&self, payer: Payer, pid: u32) -> Option<u64>;
    fn machine_headroom_bytes(&self) -> u64;
    fn pid(&self) -> u32;
    /// Backs the page of a word of the table, unless the kernel refuses.
    fn back(&self, word: &Word) -> bool;
    /// Gives the keeper's own free memory back.
    fn trim_heap(&mut self);
    /// Must not block. Punches are handed back in the order that they were started.
    fn start_punch(&mut self, punch: Punch);
    /// Must not block either. Transfers are handed back in any order.
    fn start_transfer(&mut self, transfer: Transfer);
}

/// Holes for the host to punch. Nothing in them is granted until it reports back.
#[derive(Clone, Debug, Default)]
pub(crate) struct Punch {
    pub arena: Vec<Range<u64>>,
    pub table: Vec<Range<u64>>,
    /// Set by the host.
    pub has_failed: bool,
    pub(super) slots: Vec<Range<u32>>,
}

/// Work on the spill file.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Transfer {
    /// Writes nothing if the memory still has the `known` checksum of what the file has there.
    Write {
        slot: u32,
        memory: Range<u64>,
        file_offset: u64,
        known: Option<u64>,
    },
    Read {
        slot: u32,
        memory: Range<u64>,
        file_offset: u64,
    },
    Peek {
        serial: u64,
        file: Range<u64>,
    },
    Punch(Vec<Range<u64>>),
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Transferred {
    /// Of what was written or read.
    pub checksum: u64,
    /// What was peeked at.
    pub bytes: Vec<u8>,
}

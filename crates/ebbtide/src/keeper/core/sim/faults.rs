//! Which calls of the simulated kernel fail.

use std::cell::Cell;

/// Each way in which the keeper, or a writer, depends on the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in super::super) enum Call {
    /// Looking at a member's lock.
    Presence,
    /// Looking for a job's first process.
    Process,
    /// Asking how much of a file is backed.
    Measure,
    /// Searching the arena for pages.
    Seek,
    Headroom,
    PunchArena,
    /// Freeing part of a huge page, without which a punch succeeds and leaves that part.
    Split,
    PunchTable,
    PunchDisk,
    Write,
    Read,
    /// Reading back what was written, rather than other bytes.
    Integrity,
    /// A writer's backing of its pages.
    Back,
}

impl Call {
    pub const ALL: [Self; 13] = {
        use Call::*;
        [
            Presence, Process, Measure, Seek, Headroom, PunchArena, Split, PunchTable, PunchDisk,
            Write, Read, Integrity, Back,
        ]
    };
}

/// Shared by all the kernels of a node, so that their calls have one order.
#[derive(Debug, Default)]
pub(in super::super) struct Faults {
    /// The number of the one call that fails, from zero.
    pub nth: Cell<Option<u64>>,
    /// All calls of this kind fail.
    pub outage: Cell<Option<Call>>,
    pub calls: Cell<u64>,
    failures: [Cell<u64>; Call::ALL.len()],
    /// Calls neither count nor fail, so that a check gets true answers.
    pub are_suspended: Cell<bool>,
}

impl Faults {
    pub fn fails(&self, call: Call) -> bool {
        if self.are_suspended.get() {
            return false;
        }
        let number = self.calls.replace(self.calls.get() + 1);
        let fails = self.nth.get() == Some(number) || self.outage.get() == Some(call);
        self.failures[call as usize].set(self.failures(call) + u64::from(fails));
        fails
    }

    pub fn failures(&self, call: Call) -> u64 {
        self.failures[call as usize].get()
    }
}

//! The precautions that `make soak-guards` does without, one at a time, to show that the soak
//! notices. Only a build with the feature `soak-guards` can: elsewhere this compiles to nothing.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

/// Each is named where it is taken. One that nothing names any more fails the lints.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Guard {
    MarkBeforeScan,
    ConfirmHold,
    TakeBeforeDrop,
    HoldDraft,
    ExtentUnderView,
    CountHolds,
    Generations,
    ForkSharesHolds,
    ForkPrivatePages,
    ForkConnections,
    TicketsHold,
    TicketsEnd,
    NestedRefsHold,
    Reaping,
    SpillFlag,
    SpillSparesViews,
    SpillChecksum,
    Admission,
    Returning,
}

impl Guard {
    #[inline(always)]
    pub(crate) fn is_on(self) -> bool {
        !self.is_off()
    }

    #[inline(always)]
    pub(crate) fn is_off(self) -> bool {
        cfg!(feature = "soak-guards") && self.is_named_by_the_soak()
    }

    fn is_named_by_the_soak(self) -> bool {
        // No lock, since a process may fork at any time.
        static KNOWN: AtomicU32 = AtomicU32::new(0);
        static NAMED: AtomicU32 = AtomicU32::new(0);
        let bit = 1 << self as u32;
        if KNOWN.load(SeqCst) & bit == 0 {
            if std::env::var("SOAK_WITHOUT").is_ok_and(|name| name == format!("{self:?}")) {
                NAMED.fetch_or(bit, SeqCst);
            }
            KNOWN.fetch_or(bit, SeqCst);
        }
        NAMED.load(SeqCst) & bit != 0
    }
}

/// Sleeps now and then, since a race of a few instructions is otherwise all but never lost.
#[inline(always)]
pub(crate) fn widen_race() {
    static DICE: AtomicU64 = AtomicU64::new(0);
    if cfg!(all(feature = "soak-guards", not(loom))) {
        let luck = DICE.fetch_add(0x9E37_79B9_7F4A_7C15, SeqCst);
        if luck >> 57 == 0 {
            std::thread::sleep(std::time::Duration::from_micros(luck % 1000));
        }
    }
}

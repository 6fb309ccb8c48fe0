//! What a sheet counts. Times are in nanoseconds, and moments are of [`crate::now`].

use std::ops::{Index, IndexMut};

/// One counter of a sheet.
#[derive(Clone, Copy)]
pub enum Figure {
    /// Sent, made or taken.
    Batches,
    /// Of payload.
    Bytes,

    // Of the loop that reads a loader.
    /// Iterators that the program asked for.
    Passes,
    /// From the start of each pass to its end.
    LoopTime,
    /// The part of that inside the loader.
    WaitTime,
    /// The waits for a pass to start, for its first batch, and for its end.
    EdgeTime,
    /// Zero between waits.
    WaitingSince,
    /// When the sheet was opened.
    FirstAt,
    /// When the last wait ended.
    LastAt,

    // Of whoever makes the batches.
    /// In all batches.
    Samples,
    /// Getting samples.
    LoadTime,
    /// Making batches of them.
    CollateTime,
    /// Pickling batches, and copying them into the store.
    SendTime,
    /// But for the first, which may pay for opening things.
    SlowestBatchTime,
    /// Loading and collating the batches that took several times as long as those before them.
    OutlierTime,
    /// One once a worker has exited of its own accord.
    IsClosed,

    // The kernel's figures for the process, which cover `ObservedTime`.
    /// Between the first and the last reading, within passes.
    ObservedTime,
    /// Of all its threads.
    CpuTime,
    /// Ready to run, but with no core.
    QueuedTime,
    /// Threads that do a fair part of the work.
    BusyThreads,

    // Of anonymous memory.
    /// What it has of its own, as opposed to what it still shares with its parent.
    PrivateBytes,
    /// Inherited, and since copied.
    CopiedBytes,
    /// All that it had when `PrivateBytes` was written.
    ResidentBytes,
    /// What it has gained since it warmed up.
    GrownBytes,
    /// The part of that which came with the later batches.
    LateGrownBytes,
    /// The most that it has gained at once, as for one huge sample.
    JumpBytes,
    /// The size of the data set's attribute that the sheet names.
    SuspectBytes,
}

pub(crate) const FIGURE_COUNT: usize = Figure::SuspectBytes as usize + 1;

/// A sheet's figures at one moment, or a sum of those.
#[derive(Clone, Copy, Debug, Default)]
pub struct Figures(pub(crate) [u64; FIGURE_COUNT]);

impl Figures {
    /// A time, in seconds.
    pub fn seconds(&self, figure: Figure) -> f64 {
        self[figure] as f64 / 1e9
    }

    /// The sum of each figure.
    pub fn plus(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_add(other.0[at])))
    }

    /// The larger of each figure.
    pub fn most(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].max(other.0[at])))
    }
}

impl Index<Figure> for Figures {
    type Output = u64;

    fn index(&self, figure: Figure) -> &u64 {
        &self.0[figure as usize]
    }
}

impl IndexMut<Figure> for Figures {
    fn index_mut(&mut self, figure: Figure) -> &mut u64 {
        &mut self.0[figure as usize]
    }
}

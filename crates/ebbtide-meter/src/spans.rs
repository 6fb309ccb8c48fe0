//! The ring of what a process did when, for `run --trace`.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const CAPACITY: usize = 1 << 15;

/// What a span was spent on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// Getting an iterator, or starting a worker.
    Start,
    /// Waiting for a batch.
    Wait,
    /// The program's own work on a batch.
    Step,
    /// Waiting for a pass to end.
    Stop,
    /// Getting samples.
    Load,
    /// Making a batch of them.
    Collate,
    /// Handing it over.
    Send,
}

impl Activity {
    const ALL: [Self; 7] =
        [Self::Start, Self::Wait, Self::Step, Self::Stop, Self::Load, Self::Collate, Self::Send];
}

/// A stretch of time.
pub struct Span {
    /// What it was spent on.
    pub activity: Activity,
    /// How many batches the sheet had counted before.
    pub batch: u64,
    /// Its start.
    pub from: u64,
    /// Its end.
    pub to: u64,
}

/// Has one writer and one reader. Its pages cost nothing until spans are written.
#[repr(C)]
pub(crate) struct Ring {
    written: AtomicU64,
    read: AtomicU64,
    dropped: AtomicU64,
    slots: [[AtomicU64; 3]; CAPACITY],
}

impl Ring {
    fn slot(&self, number: u64) -> &[AtomicU64; 3] {
        &self.slots[usize::try_from(number % CAPACITY as u64).unwrap_or(0)]
    }

    pub(crate) fn push(&self, span: &Span) {
        let written = self.written.load(Relaxed);
        if written.wrapping_sub(self.read.load(Acquire)) >= CAPACITY as u64 {
            self.dropped.fetch_add(1, Relaxed);
            return;
        }
        let words = [span.batch << 8 | span.activity as u64, span.from, span.to];
        self.slot(written).iter().zip(words).for_each(|(word, value)| word.store(value, Relaxed));
        self.written.store(written.wrapping_add(1), Release);
    }

    /// The spans since the last call, and how many found no room.
    pub(crate) fn drain(&self) -> (Vec<Span>, u64) {
        let (read, written) = (self.read.load(Relaxed), self.written.load(Acquire));
        let spans = (read..written).take(self.slots.len()).filter_map(|number| {
            let [head, from, to] = self.slot(number).each_ref().map(|word| word.load(Relaxed));
            let activity = *Activity::ALL.get((head & 0xff) as usize)?;
            Some(Span { activity, batch: head >> 8, from, to })
        });
        let spans = spans.collect();
        self.read.store(written, Release);
        (spans, self.dropped.swap(0, Relaxed))
    }
}
